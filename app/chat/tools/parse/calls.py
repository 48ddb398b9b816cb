"""Finds the tool calls in an answer as it streams. The result does not depend on how the text is cut."""

import json
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

import regex

from app.chat.tools.parse.arguments import read_arguments
from app.chat.tools.parse.cursor import Cursor, Malformed, Pattern, Reading
from app.chat.tools.syntax import CallSyntax, Notation, pattern
from app.chat.tools.toolbox import Tool


class Text(NamedTuple):
    text: str


class CallStart(NamedTuple):
    name: str


class Arguments(NamedTuple):
    text: str  # more of the newest call's, as JSON


Piece = Text | CallStart | Arguments


class Patterns(NamedTuple):
    first: Pattern
    later: Pattern
    tail: Pattern
    end: Pattern
    arguments: Notation


@lru_cache(32)
def compiled(syntax: CallSyntax, names: tuple[str, ...]) -> Patterns:
    shapes = (syntax.first, syntax.later or "(?!)", syntax.tail, syntax.end)
    first, later, tail, end = (regex.compile(pattern(shape, names)) for shape in shapes)
    return Patterns(first, later, tail, end, syntax.arguments)


def call_start(syntax: CallSyntax, tools: Sequence[Tool]) -> Pattern:
    """Matches a call up to its arguments."""
    return compiled(syntax, tuple(tool.name for tool in tools)).first


class CallParser:
    """A call begins once its marker, a known name and what opens its arguments have all come.

    Anything less is text. Whitespace next to a call is dropped.
    """

    def __init__(self, syntax: CallSyntax, tools: Sequence[Tool]) -> None:
        self.in_call = False
        self.in_arguments = False
        self._parameters = {tool.name: tool.parameters or {} for tool in tools}
        names = tuple(self._parameters)
        self._amid_text = compiled(syntax, names) if syntax.amid_text else None
        self._at_start = compiled(syntax.alternative or syntax, names)
        self._cursor = Cursor()
        self._pieces: list[Piece] = []
        self._reading = self._answer()

    def push(self, text: str) -> list[Piece]:
        self._cursor.unread += text
        self._pieces = []
        with suppress(Malformed):  # the arguments stay open, so the reply is reported as cut short
            next(self._reading, None)
        return self._pieces

    def finish(self) -> list[Piece]:
        """What was held back because it might have become a call is text after all."""
        unread = self._cursor.unread
        return [Text(unread)] if unread and not self.in_call else []

    def _answer(self) -> Reading[None]:
        cursor = self._cursor
        while (head := self._at_start.first.match(cursor.unread.lstrip(), partial=True)) and head.partial:
            yield
        if head:
            yield from self._calls(self._at_start, head)
        while True:
            head = self._pass_on_text()
            if head and self._amid_text:
                yield from self._calls(self._amid_text, head)
            else:
                yield

    def _pass_on_text(self) -> regex.Match[str] | None:
        """Emit the text that can be no part of a call. Returns a call's head, if a whole one has come."""
        text = self._cursor.unread
        head = self._amid_text.first.search(text, partial=True) if self._amid_text else None
        before_call = text[: head.start()] if head else text
        if certain := before_call.rstrip():
            self._pieces.append(Text(self._cursor.advance(len(certain))))
        return head if head and not head.partial else None

    def _calls(self, patterns: Patterns, first_head: regex.Match[str]) -> Reading[None]:
        cursor = self._cursor
        cursor.unread = first_head.string[first_head.end() :]
        self.in_call = True
        head: regex.Match[str] | None = first_head
        while head:
            name = json.loads(f'"{head[1]}"')
            self._pieces.append(CallStart(name))
            self.in_arguments = True
            yield from read_arguments(cursor, self._add_arguments, patterns.arguments, self._parameters[name])
            self.in_arguments = False
            yield from cursor.accept(patterns.tail)
            head = yield from cursor.accept(patterns.later)
        yield from cursor.accept(patterns.end)
        yield from cursor.skip_whitespace()
        self.in_call = False

    def _add_arguments(self, text: str) -> None:
        if self._pieces and isinstance(self._pieces[-1], Arguments):
            text = self._pieces.pop()[0] + text
        self._pieces.append(Arguments(text))
