"""Between the items that clients send, those that are stored, and the messages that templates read."""

from collections.abc import Callable, Sequence

from app.api.chat_completions.messages import ROLES, plain_call, text_of, texts_of
from app.api.openai.structs import new_id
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
from app.chat.prompt.template import Message
from app.errors import required, unsupported


def items_of(given: Sequence[InputItem], param: str, look_up: Callable[[str], Item]) -> list[Item]:
    """Each gets an id of its own, whatever the client called it."""
    return [item_of(each, f"{param}[{index}]", look_up) for index, each in enumerate(given)]


def item_of(given: InputItem, param: str, look_up: Callable[[str], Item]) -> Item:
    match given.type or ("item_reference" if given.id and not given.role else "message"):
        case "message":
            if not given.role or given.content is None:
                raise required(f"{param}.content" if given.role else f"{param}.role")
            kind = OutputText if given.role == "assistant" else InputText
            return MessageItem(
                new_id("msg"),
                given.role,
                [kind(text) for text in texts_of(given.content, f"{param}.content")],
            )
        case "function_call":
            if not given.name or not given.call_id:
                raise required(f"{param}.call_id" if given.name else f"{param}.name")
            return FunctionCall(new_id("fc"), given.call_id, given.name, given.arguments or "")
        case "function_call_output":
            if not given.call_id:
                raise required(f"{param}.call_id")
            return FunctionOutput(
                new_id("fco"), given.call_id, text_of(given.output or "", f"{param}.output")
            )
        case "reasoning":
            texts = texts_of(given.content or given.summary or [], f"{param}.content")
            return ReasoningItem(new_id("rs"), [ReasoningText(text) for text in texts])
        case "item_reference":
            item = look_up(given.id or "")
            item.id = new_id(item.id.partition("_")[0])
            return item
        case other:
            raise unsupported(
                f"{param}.type",
                f"Items of the type {other[:40]!r} are not supported. Send text or function calls.",
            )


def messages_of(items: Sequence[Item]) -> list[Message]:
    """The thinking, text and calls of one reply are separate items, but one message."""
    messages: list[Message] = []

    def reply(without: tuple[str, ...] = ()) -> Message:
        if not messages or messages[-1]["role"] != "assistant" or any(map(messages[-1].get, without)):
            messages.append({"role": "assistant", "content": ""})
        return messages[-1]

    for item in items:
        match item:
            case MessageItem(role="assistant"):
                reply(without=("content",))["content"] = text_in(item)
            case MessageItem():
                messages.append({"role": ROLES.get(item.role, item.role), "content": text_in(item)})
            case ReasoningItem() if item.content:
                reply(without=("content", "tool_calls", "reasoning_content"))["reasoning_content"] = text_in(
                    item
                )
            case FunctionCall():
                reply().setdefault("tool_calls", []).append(
                    plain_call(item.call_id, item.name, item.arguments)
                )
            case FunctionOutput():
                messages.append({"role": "tool", "content": item.output, "tool_call_id": item.call_id})
    return messages


def text_in(item: MessageItem | ReasoningItem) -> str:
    return "\n".join(part.text for part in item.content)
