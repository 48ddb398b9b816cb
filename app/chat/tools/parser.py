"""Finds the tool calls in an answer as it arrives. The result does not depend on where it is cut."""

import json
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple

import regex

from app.chat.tools.syntax import CALL, CALL_END, CallSyntax, pattern


class Text(NamedTuple):
    text: str


class CallStart(NamedTuple):
    name: str


class Arguments(NamedTuple):
    text: str  # more of the newest call's


Piece = Text | CallStart | Arguments


@lru_cache(32)
def compiled(syntax: CallSyntax, names: tuple[str, ...]) -> list[regex.Pattern[str]]:
    """With `regex`, since `re` cannot tell that a text may yet become a match."""
    return [
        regex.compile(pattern(shape, names))
        for shape in (syntax.first, syntax.later, syntax.tail, syntax.end, CALL, CALL_END)
    ]


class ObjectScanner:
    """Finds where a JSON object ends."""

    def __init__(self) -> None:
        self._depth, self._in_string, self._escaped = 0, False, False
        self.begun = False

    def end_in(self, text: str) -> int | None:
        self.begun = self.begun or bool(text)
        for at, character in enumerate(text):
            if self._in_string:
                self._in_string = self._escaped or character != '"'
                self._escaped = not self._escaped and character == "\\"
            elif character == '"':
                self._in_string = True
            elif character in "{}":
                self._depth += 1 if character == "{" else -1
                if self._depth <= 0:
                    return at + 1
        return None


class CallParser:
    """A call begins once its marker, a known name and the key of its arguments have all come.

    Anything less is text. Whitespace next to a call is dropped.
    """

    def __init__(self, syntax: CallSyntax, names: Sequence[str], bare: bool = False) -> None:
        """With `bare`, a call that starts the answer needs no markers."""
        self._amid_text = syntax.amid_text
        patterns = compiled(syntax, tuple(names))
        self._first, self._later, self._tail, self._end, self._bare, self._bare_tail = patterns
        # Each state takes what it can from the unread text, and says whether the next may find more.
        self._state: Callable[[], bool] = self._opening if bare else self._text
        self._unread, self._pieces = "", list[Piece]()
        self._scanner = ObjectScanner()
        self._has_text = self._after_call = False

    @property
    def in_call(self) -> bool:
        return self._state not in (self._opening, self._text)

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
        """What might have become a call is text after all."""
        return [Text(self._unread)] if self._unread and not self.in_call else []

    def _opening(self) -> bool:
        text = self._unread.lstrip()
        if not (found := self._bare.match(text, partial=True)):
            self._state = self._text
            return True
        if found.partial:
            return False
        self._tail = self._bare_tail
        return self._begin(found[1], text[found.end() :])

    def _text(self) -> bool:
        if self._after_call:
            self._unread = self._unread.lstrip()
        text = self._unread
        if self._amid_text:
            found = self._first.search(text, partial=True)
        else:
            found = (
                None
                if self._has_text
                else self._first.match(text, len(text) - len(text.lstrip()), partial=True)
            )
        if certain := text[: found.start() if found else len(text)].rstrip():
            self._pieces.append(Text(certain))
            self._has_text, self._after_call = True, False
        self._unread = text[len(certain) :]
        return bool(found and not found.partial and self._begin(found[1], text[found.end() :]))

    def _begin(self, quoted_name: str, rest: str) -> bool:
        self._pieces.append(CallStart(json.loads(quoted_name)))
        self._unread, self._scanner, self._state = rest, ObjectScanner(), self._arguments
        return True

    def _arguments(self) -> bool:
        text = self._unread if self._scanner.begun else self._unread.lstrip()
        end = self._scanner.end_in(text)
        if own := text[:end]:
            self._pieces.append(Arguments(own))
        self._unread = text[len(own) :]
        if end is not None:
            self._state = self._closing
        return end is not None

    def _closing(self) -> bool:
        if (tail := self._tail.match(self._unread, partial=True)) and tail.partial:
            return False
        self._unread, self._state = self._unread[tail.end() if tail else 0 :], self._between
        return True

    def _between(self) -> bool:
        if later := self._later.match(self._unread, partial=True):
            return not later.partial and self._begin(later[1], self._unread[later.end() :])
        end = self._end.match(self._unread)
        self._unread, self._after_call, self._state = (
            self._unread[end.end() if end else 0 :],
            True,
            self._text,
        )
        return True
