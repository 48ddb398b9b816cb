"""Translates a request's system prompt and turns into the messages that chat templates read."""

from itertools import groupby

from app.api.messages.content import Placed, blocks_in, lines, present, text_in, text_of
from app.api.messages.signature import thinking_in
from app.api.messages.structs import InputBlock, InputTurn, MessagesRequest
from app.api.openai.content import DroppedImages, newest_user
from app.chat.messages import Message, tool_call
from app.errors import ApiError, unsupported

# Claude Code starts its system prompt with such a line. It varies, so no prefix would ever hit the cache.
BILLING_HEADER = "x-anthropic-billing-header:"


def messages_of(body: MessagesRequest, dropped: DroppedImages) -> list[Message]:
    refuse_newest_images(body.messages)
    messages = system_messages(blocks_in(body.system, "system"), dropped)
    # In this API, neighbours of one role are one turn.
    for role, run in groupby(shown_turns(body.messages), key=lambda numbered: numbered[1].role):
        blocks = [block for index, turn in run for block in blocks_of_turn(turn, index)]
        match role:
            case "system":
                messages += system_messages(blocks, dropped)
            case "user":
                messages += user_messages(blocks, dropped)
            case "assistant":
                messages.append(assistant_message(blocks, dropped))
    # An empty prefill leaves nothing to continue.
    if messages[-1:] == [{"role": "assistant", "content": ""}]:
        messages.pop()
    if not messages:
        raise ApiError("'messages' holds no text. Add a user's message.", param="messages")
    return messages


def refuse_newest_images(turns: list[InputTurn]) -> None:
    """Read the user's newest turn with no notes allowed. A tool's result in it is not the user's doing."""
    newest = newest_user([turn.role for turn in turns])
    if newest is not None:
        text_of(without_results(blocks_of_turn(turns[newest], newest)), dropped=None)


def without_results(blocks: list[Placed]) -> list[Placed]:
    return [placed for placed in blocks if placed.block.type != "tool_result"]


def shown_turns(turns: list[InputTurn]) -> list[tuple[int, InputTurn]]:
    """The turns with their indexes, without the system messages that a later user message has cleared."""
    last_user = newest_user([turn.role for turn in turns]) or 0
    shown = []
    for index, turn in enumerate(turns):
        is_cleared = turn.role == "system" and turn.clear_at == "next_user_message" and index < last_user
        if not is_cleared:
            shown.append((index, turn))
    return shown


def blocks_of_turn(turn: InputTurn, index: int) -> list[Placed]:
    param = f"messages[{index}].content"
    # A system message may bring only an `output_config`.
    content = turn.content if turn.role == "system" else present(turn.content, param)
    images = [Placed(InputBlock("image"), f"messages[{index}].images") for _ in turn.images or ()]
    return blocks_in(content, param) + images


def system_messages(blocks: list[Placed], dropped: DroppedImages) -> list[Message]:
    text = lines(*(without_billing_header(text_in(block, param, dropped)) for block, param in blocks))
    return [{"role": "system", "content": text}] if text else []


def without_billing_header(text: str) -> str:
    return text.partition("\n")[2] if text.startswith(BILLING_HEADER) else text


def user_messages(blocks: list[Placed], dropped: DroppedImages) -> list[Message]:
    """Templates want the results right after their calls, so any text comes after them."""
    messages = [
        result_message(block, param, dropped) for block, param in blocks if block.type == "tool_result"
    ]
    text = text_of(without_results(blocks), dropped)
    if text or not messages:
        messages.append({"role": "user", "content": text})
    return messages


def result_message(block: InputBlock, param: str, dropped: DroppedImages) -> Message:
    if block.status not in (None, "completed", "failed"):
        raise unsupported(f"{param}.status", "A result must end its call. Send 'completed' or 'failed'.")
    text = text_of(blocks_in(block.content, f"{param}.content"), dropped)
    return {
        "role": "tool",
        # Templates have no flag for a failed call.
        "content": f"Error: {text}" if block.is_error or block.status == "failed" else text,
        "tool_call_id": present(block.tool_use_id, f"{param}.tool_use_id"),
    }


def assistant_message(blocks: list[Placed], dropped: DroppedImages) -> Message:
    texts = []
    thoughts = []
    calls = []
    for block, param in blocks:
        match block.type:
            case "thinking":
                thoughts.append(block.thinking or thinking_in(block.signature or ""))
            case "redacted_thinking":
                pass  # only Anthropic can decrypt it
            case "tool_use":
                call_id = present(block.id, f"{param}.id")
                calls.append(tool_call(call_id, present(block.name, f"{param}.name"), block.input))
            case _:
                texts.append(text_in(block, param, dropped))

    message: Message = {"role": "assistant", "content": lines(*texts)}
    if reasoning := lines(*thoughts):
        message["reasoning_content"] = reasoning
    if calls:
        message["tool_calls"] = calls
        message["content"] = message["content"].strip()
    return message
