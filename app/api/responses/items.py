"""Converts between the items that clients send, those that are stored, and a template's messages."""

from collections.abc import Iterable, Mapping, Sequence

import msgspec

from app.api.openai.content import ROLES, text_of, texts_of
from app.api.responses.item_structs import (
    FunctionCall,
    FunctionOutput,
    InputItem,
    InputText,
    Item,
    MessageItem,
    OutputText,
    ReasoningItem,
    ReasoningText,
)
from app.chat.messages import Message, tool_call
from app.errors import required, unsupported
from app.history.store import Record
from app.ids import new_id

ITEM_DECODER = msgspec.json.Decoder(Item)


def encode_items(items: Iterable[Item]) -> list[Record]:
    return [Record(item.id, msgspec.json.encode(item)) for item in items]


def decode_items(bodies: Iterable[bytes]) -> list[Item]:
    return list(map(ITEM_DECODER.decode, bodies))


def referenced_ids(given: Sequence[InputItem]) -> list[str]:
    return [each.id or "" for each in given if type_of(each) == "item_reference"]


def items_of(given: Sequence[InputItem], param: str, stored: Mapping[str, bytes]) -> list[Item]:
    """Each item gets a new id, whatever the client called it. `stored` has those that are referred to."""
    return [item_of(each, f"{param}[{index}]", stored) for index, each in enumerate(given)]


def type_of(given: InputItem) -> str:
    if given.type:
        return given.type
    return "item_reference" if given.id and not given.role else "message"


def item_of(given: InputItem, param: str, stored: Mapping[str, bytes]) -> Item:
    match type_of(given):
        case "message":
            if not given.role:
                raise required(f"{param}.role")
            if given.content is None:
                raise required(f"{param}.content")
            part_type = OutputText if given.role == "assistant" else InputText
            texts = texts_of(given.content, f"{param}.content")
            return MessageItem(new_id("msg"), given.role, [part_type(text) for text in texts])
        case "function_call":
            if not given.name:
                raise required(f"{param}.name")
            if not given.call_id:
                raise required(f"{param}.call_id")
            return FunctionCall(new_id("fc"), given.call_id, given.name, given.arguments or "")
        case "function_call_output":
            if not given.call_id:
                raise required(f"{param}.call_id")
            output = text_of(given.output or "", f"{param}.output")
            return FunctionOutput(new_id("fco"), given.call_id, output)
        case "reasoning":
            texts = texts_of(given.content or given.summary or [], f"{param}.content")
            return ReasoningItem(new_id("rs"), [ReasoningText(text) for text in texts])
        case "item_reference":
            item: Item = ITEM_DECODER.decode(stored[given.id or ""])
            item.id = new_id(item.id.partition("_")[0])
            return item
        case other:
            message = f"Items of the type {other[:40]!r} are not supported. Send text or function calls."
            raise unsupported(f"{param}.type", message)


def messages_of(items: Sequence[Item]) -> list[Message]:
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
            case FunctionCall():
                calls = open_reply().setdefault("tool_calls", [])
                calls.append(tool_call(item.call_id, item.name, item.arguments))
            case FunctionOutput():
                messages.append({"role": "tool", "content": item.output, "tool_call_id": item.call_id})
    return messages


def text_in(item: MessageItem | ReasoningItem) -> str:
    return "\n".join(part.text for part in item.content)
