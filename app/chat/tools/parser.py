"""Finds the tool calls in an answer as it streams. The result does not depend on how the text is cut."""

import json
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple

import regex

from app.chat.tools.syntax import CallSyntax, pattern


class Text(NamedTuple):
    text: str


class CallStart(NamedTuple):
    name: str


class Arguments(NamedTuple):
    text: str  # more of the newest call's


Piece = Text | CallStart | Arguments


class Patterns(NamedTuple):
    """A syntax, compiled with `regex`, because `re` cannot tell that a text may yet become a match."""

    first: regex.Pattern[str]
    later: regex.Pattern[str]
    tail: regex.Pattern[str]
    end: regex.Pattern[str]


@lru_cache(32)
def compiled(syntax: CallSyntax, names: tuple[str, ...]) -> Patterns:
    shapes = (syntax.first, syntax.later, syntax.tail, syntax.end)
    return Patterns(*(regex.compile(pattern(shape, names)) for shape in shapes))


class ObjectScanner:
    """Finds where a JSON object ends."""

    def __init__(self) -> None:
        self.has_begun = False
        self._depth = 0
        self._in_string = False
        self._escaped = False

    def end_in(self, text: str) -> int | None:
        """Scan more text. Returns the index just past the closing brace, if it is there."""
        if text:
            self.has_begun = True
        for index, character in enumerate(text):
            if self._escaped:
                self._escaped = False
            elif character == '"':
                self._in_string = not self._in_string
            elif self._in_string:
                self._escaped = character == "\\"
            elif character == "{":
                self._depth += 1
            elif character == "}":
                self._depth -= 1
                if self._depth <= 0:
                    return index + 1
        return None


class CallParser:
    """A call begins once its marker, a known name and the key of its arguments have all come.

    Anything less is text. Whitespace next to a call is dropped.
    Each state is a method. It consumes what it can, and returns whether the next state should run at once.
    """

    def __init__(self, syntax: CallSyntax, names: Sequence[str]) -> None:
        self._patterns = compiled(syntax, tuple(names))
        self._amid_text = syntax.amid_text
        # A call without markers counts only at the start of the answer.
        self._start_patterns = compiled(syntax.alternative or syntax, tuple(names))
        self._state: Callable[[], bool] = self._start
        self._unread = ""
        self._pieces: list[Piece] = []
        self._scanner = ObjectScanner()
        self._follows_call = False

    @property
    def in_call(self) -> bool:
        return self._state not in (self._start, self._text)

    @property
    def in_arguments(self) -> bool:
        return self._state == self._arguments

    def push(self, text: str) -> list[Piece]:
        self._unread += text
        self._pieces = []
        while self._state():
            pass
        return self._pieces

    def finish(self) -> list[Piece]:
        """What was held back because it might have become a call is text after all."""
        return [Text(self._unread)] if self._unread and not self.in_call else []

    def _start(self) -> bool:
        found = self._start_patterns.first.match(self._unread.lstrip(), partial=True)
        if not found:
            self._state = self._text
            return True
        if found.partial:
            return False
        self._patterns = self._start_patterns
        return self._begin_call(found)

    def _text(self) -> bool:
        text = self._unread.lstrip() if self._follows_call else self._unread
        found = self._patterns.first.search(text, partial=True) if self._amid_text else None
        before_call = text[: found.start()] if found else text
        certain = before_call.rstrip()
        if certain:
            self._pieces.append(Text(certain))
            self._follows_call = False
        self._unread = text[len(certain) :]
        if not found or found.partial:
            return False
        return self._begin_call(found)

    def _begin_call(self, found: regex.Match[str]) -> bool:
        self._pieces.append(CallStart(json.loads(found[1])))
        self._unread = found.string[found.end() :]
        self._scanner = ObjectScanner()
        self._state = self._arguments
        return True

    def _arguments(self) -> bool:
        text = self._unread if self._scanner.has_begun else self._unread.lstrip()
        end = self._scanner.end_in(text)
        arguments = text[:end]
        if arguments:
            self._pieces.append(Arguments(arguments))
        self._unread = text[len(arguments) :]
        if end is None:
            return False
        self._state = self._tail
        return True

    def _tail(self) -> bool:
        if tail := self._patterns.tail.match(self._unread, partial=True):
            if tail.partial:
                return False
            self._unread = self._unread[tail.end() :]
        self._state = self._between_calls
        return True

    def _between_calls(self) -> bool:
        if later := self._patterns.later.match(self._unread, partial=True):
            return False if later.partial else self._begin_call(later)
        if end := self._patterns.end.match(self._unread):
            self._unread = self._unread[end.end() :]
        self._follows_call = True
        self._state = self._text
        return True
