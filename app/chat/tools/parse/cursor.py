"""Lets a parser read a stream as if it had the whole text: it is a generator, and yields to wait for more."""

from collections.abc import Callable, Generator
from typing import TypeVar

import regex

T = TypeVar("T")
Reading = Generator[None, None, T]
Emit = Callable[[str], object]
# Patterns are compiled with `regex`, because `re` cannot tell that a text may yet become a match.
Pattern = regex.Pattern[str]
WHITESPACE = " \t\r\n"


class Malformed(Exception):
    """The text cannot go on like this."""


class Cursor:
    """No method's result depends on how the text is cut, as long as no pattern ends in an optional part."""

    def __init__(self, text: str = "") -> None:
        self.unread = text

    def peek(self) -> Reading[str]:
        while not self.unread:
            yield
        return self.unread[0]

    def advance(self, length: int = 1) -> str:
        taken, self.unread = self.unread[:length], self.unread[length:]
        return taken

    def skip_whitespace(self) -> Reading[str]:
        """Returns the character that follows it."""
        while (yield from self.peek()) in WHITESPACE:
            self.unread = self.unread.lstrip(WHITESPACE)
        return self.unread[0]

    def accept(self, pattern: Pattern) -> Reading[regex.Match[str] | None]:
        """Consume a match, if one comes next."""
        while (found := pattern.match(self.unread, partial=True)) and found.partial:
            yield
        if found:
            self.advance(found.end())
        return found

    def expect(self, pattern: Pattern) -> Reading[regex.Match[str]]:
        found = yield from self.accept(pattern)
        if not found:
            raise Malformed
        return found

    def pass_on_until(self, end: Pattern, emit: Emit) -> Reading[regex.Match[str]]:
        """Emit text as soon as it cannot be part of `end`, and then consume that."""
        while True:
            found = end.search(self.unread, partial=True)
            if certain := self.advance(found.start() if found else len(self.unread)):
                emit(certain)
            if found and not found.partial:
                self.advance(len(found[0]))
                return found
            yield

    def read_until(self, end: Pattern) -> Reading[tuple[str, regex.Match[str]]]:
        pieces: list[str] = []
        found = yield from self.pass_on_until(end, pieces.append)
        return "".join(pieces), found
