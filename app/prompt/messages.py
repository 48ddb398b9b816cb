"""Brings the API's messages into the plain form that chat templates read."""

from collections.abc import Sequence

from app.errors import ApiError, unsupported
from app.prompt.template import Message
from app.wire.chat import ChatMessage, ContentPart


def plain_messages(messages: Sequence[ChatMessage]) -> list[Message]:
    return [plain_message(message, f"messages[{index}]") for index, message in enumerate(messages)]


def plain_message(message: ChatMessage, param: str) -> Message:
    if message.tool_calls or message.role in ("tool", "function"):
        raise unsupported(param, "Tool calls are not supported. Send the conversation as text.")
    if message.content is None and message.role != "assistant":
        raise ApiError(f"'{param}.content' is required.", param=f"{param}.content")
    role = "system" if message.role == "developer" else message.role
    content = text_of(message.content or message.refusal or "", f"{param}.content")
    return {"role": role, "content": content} | ({"name": message.name} if message.name else {})


def text_of(content: str | list[ContentPart], param: str) -> str:
    if isinstance(content, str):
        return content
    texts = []
    for index, part in enumerate(content):
        where = f"{param}[{index}]"
        if part.type not in ("text", "refusal"):
            message = (
                f"This model reads only text, not images, audio or files. Remove the {part.type[:40]!r} part."
            )
            raise ApiError(message, param=where, code="unsupported_content")
        text = part.text if part.type == "text" else part.refusal
        if text is None:
            raise ApiError(f"'{where}.{part.type}' is required.", param=f"{where}.{part.type}")
        texts.append(text)
    return "\n".join(texts)
