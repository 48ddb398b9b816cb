"""Brings the API's messages into the plain form that chat templates read."""

from collections.abc import Sequence
from typing import Any

import msgspec

from app.api.chat_completions.structs import ChatMessage
from app.api.chat_completions.tool_structs import EarlierCall
from app.api.openai.structs import ContentPart
from app.chat.prompt.template import Message
from app.errors import ApiError, required
from app.http.body import check_nesting

TEXT_PARTS = ("text", "refusal", "input_text", "output_text", "reasoning_text", "summary_text")
ROLES = {"developer": "system", "function": "tool"}


def plain_messages(messages: Sequence[ChatMessage]) -> list[Message]:
    return [plain_message(message, f"messages[{index}]") for index, message in enumerate(messages)]


def plain_message(message: ChatMessage, param: str) -> Message:
    role = ROLES.get(message.role, message.role)
    if message.content is None and role not in ("assistant", "tool"):
        raise required(f"{param}.content")
    plain: Message = {
        "role": role,
        "content": text_of(message.content or message.refusal or "", f"{param}.content"),
    }
    if message.name:
        plain["name"] = message.name
    if role == "tool":
        plain["tool_call_id"] = message.tool_call_id or ""
    if role != "assistant":
        return plain
    if isinstance(reasoning := message.reasoning_content or message.reasoning, str) and reasoning:
        plain["reasoning_content"] = reasoning
    if calls := message.tool_calls or ([EarlierCall(message.function_call)] if message.function_call else []):
        plain["tool_calls"] = [
            plain_call(call.id, call.function.name, call.function.arguments) for call in calls
        ]
        plain["content"] = plain["content"].strip()
    return plain


def plain_call(call_id: str | None, name: str, arguments: str | dict[str, Any] | None) -> dict[str, Any]:
    """Templates want arguments as an object. Those that are not one stay the text that they were."""
    if arguments and isinstance(arguments, str):
        try:
            check_nesting(parsed := msgspec.json.decode(arguments, type=dict))
            arguments = parsed
        except (ValueError, RecursionError, ApiError):
            pass
    return {"id": call_id or "", "type": "function", "function": {"name": name, "arguments": arguments or {}}}


def text_of(content: str | list[ContentPart], param: str) -> str:
    return "\n".join(texts_of(content, param))


def texts_of(content: str | list[ContentPart], param: str) -> list[str]:
    if isinstance(content, str):
        return [content]
    texts = []
    for index, part in enumerate(content):
        where = f"{param}[{index}]"
        if part.type not in TEXT_PARTS:
            message = (
                f"This model reads only text, not images, audio or files. Remove the {part.type[:40]!r} part."
            )
            raise ApiError(message, param=where, code="unsupported_content")
        field = "refusal" if part.type == "refusal" else "text"
        if (text := getattr(part, field)) is None:
            raise required(f"{where}.{field}")
        texts.append(text)
    return texts
