"""Renders one request's messages, and puts back the text that a template drops beside a call."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import regex

from app.chat.dialect.learn import Dialect
from app.chat.messages import Message
from app.chat.tools.syntax import CallSyntax, pattern, split_at_name

# Two of these around a message's number mark its first call. No request can hold a lone surrogate.
MARK = "\udc02"


class Renderer:
    def __init__(self, dialect: Dialect, tools: list[dict[str, Any]], variables: Mapping[str, Any]) -> None:
        self._template = dialect.template
        self._calls = dialect.calls
        self._variables = {**variables, "tools": tools or None} if dialect.calls else variables

    def __call__(self, messages: Sequence[Message], opens_reply: bool) -> str:
        calls = self._calls
        if not (calls and calls.drops_text and calls.syntax.amid_text and not calls.syntax.alternative):
            return self._template.render(messages, self._variables, opens_reply)
        marked = [with_marked_call(message, number) for number, message in enumerate(messages)]
        return with_texts(self._template.render(marked, self._variables, opens_reply), messages, calls.syntax)


def with_marked_call(message: Message, number: int) -> Message:
    if not (message["content"] and "tool_calls" in message):
        return message
    first, *others = message["tool_calls"]
    function = first["function"] | {"name": f"{MARK}{number}{MARK}{first['function']['name']}"}
    return message | {"content": "", "tool_calls": [first | {"function": function}, *others]}


def with_texts(rendered: str, messages: Sequence[Message], syntax: CallSyntax) -> str:
    """Each marked call gets its message's text in front, where the model wrote it."""
    shared, _ = split_at_name(syntax.first)
    call_start = regex.compile(f"(?r){pattern(shared)}")  # it is matched backwards, from the name
    *parts, last = re.split(rf"{MARK}(\d+){MARK}", rendered)
    pieces = []
    for before, number in zip(parts[::2], parts[1::2], strict=True):
        if found := call_start.match(before):
            before = before[: found.start()] + messages[int(number)]["content"] + found[0]
        pieces.append(before)
    return "".join(pieces) + last
