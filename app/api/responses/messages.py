"""Turns items into a template's messages."""

from collections.abc import Sequence
from typing import Any

from app.api.openai import custom_tools
from app.api.openai.content import ROLES
from app.api.responses.item_structs import (
    CustomCall,
    FunctionCall,
    FunctionOutput,
    Item,
    MessageItem,
    ReasoningItem,
)
from app.api.responses.tool_names import FlatNames, QualifiedName
from app.chat.messages import Message, tool_call


def messages_of(items: Sequence[Item], names: FlatNames) -> list[Message]:
    """The reasoning, the text and the calls of one reply are separate items, but make one message."""
    messages: list[Message] = []

    def open_reply(*closed_by: str) -> Message:
        """The last message, or a new one if that is not the assistant's or has one of these fields set."""
        if not messages or messages[-1]["role"] != "assistant" or any(map(messages[-1].get, closed_by)):
            messages.append({"role": "assistant", "content": ""})
        return messages[-1]

    for item in items:
        match item:
            case MessageItem(role="assistant"):
                open_reply("content")["content"] = text_in(item)
            case MessageItem():
                messages.append({"role": ROLES.get(item.role, item.role), "content": text_in(item)})
            case ReasoningItem() if item.content:
                reply = open_reply("content", "tool_calls", "reasoning_content")
                reply["reasoning_content"] = text_in(item)
            case FunctionCall() | CustomCall():
                open_reply().setdefault("tool_calls", []).append(call_in(item, names))
            case FunctionOutput():
                messages.append({"role": "tool", "content": item.output, "tool_call_id": item.call_id})
    return messages


def call_in(item: FunctionCall | CustomCall, names: FlatNames) -> dict[str, Any]:
    name = names.flat(QualifiedName(item.namespace or None, item.name))
    if isinstance(item, CustomCall):
        return tool_call(item.call_id, name, {custom_tools.PARAMETER: item.input})
    return tool_call(item.call_id, name, item.arguments)


def text_in(item: MessageItem | ReasoningItem) -> str:
    return "\n".join(part.text for part in item.content)
