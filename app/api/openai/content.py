"""A message's content, which is a string or a list of parts."""

from msgspec import Struct

from app.errors import ApiError, required

TEXT_PARTS = ("text", "refusal", "input_text", "output_text", "reasoning_text", "summary_text")
# The roles that chat templates know by another name.
ROLES = {"developer": "system", "function": "tool"}


class ContentPart(Struct):
    type: str = "text"
    text: str | None = None
    refusal: str | None = None


def text_of(content: str | list[ContentPart], param: str) -> str:
    return "\n".join(texts_of(content, param))


def texts_of(content: str | list[ContentPart], param: str) -> list[str]:
    if isinstance(content, str):
        return [content]
    return [text_in_part(part, f"{param}[{index}]") for index, part in enumerate(content)]


def text_in_part(part: ContentPart, param: str) -> str:
    if part.type not in TEXT_PARTS:
        message = (
            f"This model reads only text, not images, audio or files. Remove the {part.type[:40]!r} part."
        )
        raise ApiError(message, param=param, code="unsupported_content")
    field = "refusal" if part.type == "refusal" else "text"
    text: str | None = getattr(part, field)
    if text is None:
        raise required(f"{param}.{field}")
    return text
