"""The text of a request's blocks. Each comes with its place in the request, for errors to name."""

from typing import NamedTuple, TypeVar

from app.api.messages.structs import DocumentSource, InputBlock
from app.api.openai.content import DroppedImages, image_note, unreadable
from app.errors import required

T = TypeVar("T")


class Placed(NamedTuple):
    block: InputBlock
    param: str


def blocks_in(content: str | list[InputBlock] | None, param: str) -> list[Placed]:
    if isinstance(content, str):
        return [Placed(InputBlock("text", content), param)]
    return [Placed(block, f"{param}[{index}]") for index, block in enumerate(content or ())]


def present(value: T | None, param: str) -> T:
    if value is None:
        raise required(param)
    return value


def text_of(blocks: list[Placed], dropped: DroppedImages | None) -> str:
    return lines(*(text_in(block, param, dropped) for block, param in blocks))


def lines(*texts: str | None) -> str:
    return "\n".join(text for text in texts if text)


def text_in(block: InputBlock, param: str, dropped: DroppedImages | None) -> str:
    match block.type:
        case "text":
            return present(block.text, f"{param}.text")
        case "document":
            return lines(block.title, block.context, document_text(block, param, dropped))
        case "search_result":
            source = block.source if isinstance(block.source, str) else None
            return lines(block.title, source, text_of(blocks_in(block.content, f"{param}.content"), dropped))
        case "tool_reference":
            return f"The tool {present(block.tool_name, f'{param}.tool_name')} is available."
        case "image":
            return image_note(dropped, param)
    raise unreadable(f"A block of type {block.type[:40]!r} cannot be read in this place. Remove it.", param)


def document_text(block: InputBlock, param: str, dropped: DroppedImages | None) -> str:
    match present(block.source, f"{param}.source"):
        case DocumentSource(type="text", data=data):
            return present(data, f"{param}.source.data")
        case DocumentSource(type="content", content=content):
            place = f"{param}.source.content"
            return text_of(blocks_in(present(content, place), place), dropped)
    raise unreadable("This model reads only text, not PDFs or files. Send the document as plain text.", param)
