"""Decides whether a model reasons before it answers, and for how long."""

from collections.abc import Mapping
from typing import Any, Literal

from msgspec import Struct

from app.chat.messages import Message
from engine import THINK_CLOSE, THINK_OPEN, Model

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
# After this many tokens of reasoning, the block is closed for the model. Other efforts have no limit.
BUDGETS: dict[Effort | None, int] = {"minimal": 64, "low": 512, "medium": 2048, "high": 8192}
# Whether the reply starts with reasoning: never, if the model chooses to, or because the prompt does.
Block = Literal["none", "may_open", "open"]
# A marker at the end of a prompt lies within this many tokens, even if it is spelt a byte at a time.
PROMPT_TAIL_TOKENS = 64


class ReplyMarkers(Struct, frozen=True):
    """What a model writes around its reasoning, and around its answer."""

    open: str = THINK_OPEN
    close: str = THINK_CLOSE
    # In some formats a reply is a series of messages, and the answer has a header like any other.
    answer_opens: tuple[str, ...] = ()  # the usual one first
    answer_close: str = ""


def template_variables(effort: Effort | None, given: Mapping[str, Any]) -> dict[str, Any]:
    """An effort sets `enable_thinking`, unless the request sets that itself."""
    implied = {"enable_thinking": effort != "none"} if effort else {}
    return {**implied, **given}


def budget_for(effort: Effort | None, variables: Mapping[str, Any]) -> int | None:
    # A template may ignore `enable_thinking`, so a budget of 0 enforces it.
    return 0 if variables.get("enable_thinking") is False else BUDGETS.get(effort)


def block_after_prompt(prompt: list[int], model: Model, markers: ReplyMarkers, may_reason: bool) -> Block:
    tail = b"".join(map(model.tokenizer.token_bytes, prompt[-PROMPT_TAIL_TOKENS:]))
    ending = tail.decode(errors="replace").rstrip()
    if ending.endswith(markers.open):
        return "open"
    # Where messages have headers, reasoning ends as every prompt does.
    is_closed = ending.endswith(markers.close) and not markers.answer_opens
    return "may_open" if may_reason and not is_closed else "none"


def block_in_continued(message: Message, markers: ReplyMarkers) -> Block:
    text = message["content"].lstrip()
    return "open" if text.startswith(markers.open) and markers.close not in text else "none"


def with_reasoning_apart(message: Message, own: ReplyMarkers) -> Message:
    """Some clients send earlier reasoning back inside the content, where the template would not find it."""
    for markers in (own, ReplyMarkers()):
        reasoning, closed, answer = message["content"].lstrip().partition(markers.close)
        if message["role"] == "assistant" and closed and reasoning.startswith(markers.open):
            thought = reasoning.removeprefix(markers.open).strip()
            return message | {"content": answer.lstrip(), "reasoning_content": thought}
    return message
