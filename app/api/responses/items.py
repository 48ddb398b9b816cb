"""Converts between the items that clients send and those that are stored."""

from collections.abc import Iterable, Mapping, Sequence

import msgspec
from msgspec import UNSET

from app.api.openai.content import DroppedImages, notes_for, text_of, texts_of
from app.api.responses.item_structs import (
    AdditionalTools,
    CustomCall,
    CustomOutput,
    FunctionCall,
    FunctionOutput,
    InputItem,
    InputText,
    Item,
    MessageItem,
    OutputText,
    ReasoningItem,
    ReasoningText,
    ResponseTool,
    ToolSearchCall,
    ToolSearchOutput,
    WebSearchCall,
)
from app.api.responses.tools import check_tools
from app.chat.messages import newest_user
from app.errors import ApiError, required, unsupported
from app.history.store import Record
from app.ids import new_id

ITEM_DECODER = msgspec.json.Decoder(Item)


def encode_items(items: Iterable[Item]) -> list[Record]:
    return [Record(item.id, msgspec.json.encode(item)) for item in items]


def decode_items(bodies: Iterable[bytes]) -> list[Item]:
    return list(map(ITEM_DECODER.decode, bodies))


def referenced_ids(given: Sequence[InputItem]) -> list[str]:
    return [each.id or "" for each in given if type_of(each) == "item_reference"]


def items_of(
    given: Sequence[InputItem], param: str, stored: Mapping[str, bytes], dropped: DroppedImages
) -> list[Item]:
    """Each item gets a new id, whatever the client called it. `stored` has those that are referred to."""
    newest = newest_user([each.role for each in given])
    return [
        item_of(each, f"{param}[{index}]", stored, None if index == newest else dropped)
        for index, each in enumerate(given)
    ]


def type_of(given: InputItem) -> str:
    if given.type:
        return given.type
    return "item_reference" if given.id and not given.role else "message"


def item_of(given: InputItem, param: str, stored: Mapping[str, bytes], dropped: DroppedImages | None) -> Item:
    match type_of(given):
        case "message":
            if not given.role:
                raise required(f"{param}.role")
            if given.content is None:
                raise required(f"{param}.content")
            part_type = OutputText if given.role == "assistant" else InputText
            texts = texts_of(given.content, f"{param}.content", dropped)
            texts += notes_for(given.images, dropped, param)
            return MessageItem(new_id("msg"), given.role, [part_type(text) for text in texts])
        case "agent_message":
            # Templates have no role for another agent, so it speaks as the user, under its name.
            texts = texts_of(given.content or [], f"{param}.content", dropped)
            heading = f"Message from {given.author or 'another agent'}:"
            return MessageItem(new_id("msg"), "user", [InputText(text) for text in (heading, *texts)])
        case "function_call" | "custom_tool_call":
            return call_of(given, param)
        case "function_call_output" | "custom_tool_call_output":
            return output_of(given, param, dropped)
        case "additional_tools":
            return AdditionalTools(new_id("at"), given.role or "developer", tools_in(given, param))
        case "web_search_call":
            return WebSearchCall(new_id("ws"), given.action or {"type": "search"})
        case "tool_search_call":
            return ToolSearchCall(
                new_id("tsc"), given.call_id, given.execution or "server", given.arguments or {}
            )
        case "tool_search_output":
            return ToolSearchOutput(
                new_id("tso"), given.call_id, given.execution or "server", tools_in(given, param)
            )
        case "reasoning":
            texts = texts_of(given.content or given.summary or [], f"{param}.content")
            return ReasoningItem(new_id("rs"), [ReasoningText(text) for text in texts])
        case "item_reference":
            item: Item = ITEM_DECODER.decode(stored[given.id or ""])
            item.id = new_id(item.id.partition("_")[0])
            return item
        case other:
            message = f"Items of the type {other[:40]!r} are not supported. Send text or tool calls."
            raise unsupported(f"{param}.type", message)


def call_of(given: InputItem, param: str) -> FunctionCall | CustomCall:
    if not given.name:
        raise required(f"{param}.name")
    if not given.call_id:
        raise required(f"{param}.call_id")
    namespace = given.namespace or UNSET
    if given.type == "custom_tool_call":
        return CustomCall(new_id("ctc"), given.call_id, given.name, given.input or "", namespace=namespace)
    if isinstance(given.arguments, dict):
        message = "A function call's arguments are a string of JSON, not an object."
        raise ApiError(message, param=f"{param}.arguments", code="invalid_value")
    return FunctionCall(new_id("fc"), given.call_id, given.name, given.arguments or "", namespace=namespace)


def output_of(given: InputItem, param: str, dropped: DroppedImages | None) -> FunctionOutput:
    if not given.call_id:
        raise required(f"{param}.call_id")
    output = text_of(given.output or "", f"{param}.output", dropped)
    if given.type == "custom_tool_call_output":
        return CustomOutput(new_id("ctco"), given.call_id, output)
    return FunctionOutput(new_id("fco"), given.call_id, output)


def tools_in(given: InputItem, param: str) -> list[ResponseTool]:
    """The tools are checked before they are stored, since a faulty one would spoil every later turn."""
    check_tools(given.tools or [], f"{param}.tools")
    return given.tools or []
