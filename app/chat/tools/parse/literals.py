"""Reads a value that is written as in JSON, in Python or with bare keys, and streams it out as JSON."""

import json
from contextlib import suppress

import msgspec
import regex

from app.chat.tools.parse.cursor import Cursor, Emit, Malformed, Pattern, Reading

CONSTANTS = {"True": "true", "False": "false", "None": "null"}
BRACKETS = {"[": "]", "{": "}"}
SEPARATORS = {",": ", ", ":": ": "}
WORD_END = regex.compile(r"(?=[^\w.+-])")
KEY_END = regex.compile("(?=:)")
STRING_BREAKS = {quote: regex.compile(rf"[{quote}\\]") for quote in "\"'"}
ESCAPE = regex.compile(r"u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2}|['\"\\/bfnrt]")


def inside_json_string(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]


class LiteralReader:
    """It follows the brackets but checks little else, since the grammar has done that."""

    def __init__(self, cursor: Cursor, emit: Emit, marker_quote: str = "") -> None:
        self._cursor = cursor
        self._emit = emit
        self._marker_quote = regex.compile(regex.escape(marker_quote)) if marker_quote else None

    def value(self) -> Reading[None]:
        closers: list[str] = []
        expects_key = False
        while True:
            character = yield from self._cursor.skip_whitespace()
            if character in BRACKETS:
                closers.append(BRACKETS[character])
                self._emit(self._cursor.advance())
            elif closers and character == closers[-1]:
                closers.pop()
                self._emit(self._cursor.advance())
            elif closers and character in SEPARATORS:
                self._emit(SEPARATORS[self._cursor.advance()])
            elif not (yield from self.string()):
                yield from self._bare_key() if expects_key else self._word()
            if not closers:
                return
            expects_key = closers[-1] == "}" and character in "{,"

    def string(self) -> Reading[bool]:
        """Read a string, if one comes next."""
        if self._marker_quote and (yield from self._cursor.accept(self._marker_quote)):
            yield from self.raw_string(self._marker_quote)
        elif (yield from self._cursor.peek()) in STRING_BREAKS:
            yield from self._escaped_string(quote=self._cursor.advance())
        else:
            return False
        return True

    def raw_string(self, end: Pattern) -> Reading[None]:
        self._emit('"')
        yield from self._cursor.pass_on_until(end, self._emit_text)
        self._emit('"')

    def _escaped_string(self, quote: str) -> Reading[None]:
        self._emit('"')
        while (yield from self._cursor.pass_on_until(STRING_BREAKS[quote], self._emit_text))[0] != quote:
            escape = (yield from self._cursor.expect(ESCAPE))[0]
            # JSON has all of Python's other escapes.
            self._emit("'" if escape == "'" else "\\" + escape.replace("x", "u00"))
        self._emit('"')

    def _bare_key(self) -> Reading[None]:
        key, _ = yield from self._cursor.read_until(KEY_END)
        self._emit(json.dumps(key.rstrip(), ensure_ascii=False))

    def _word(self) -> Reading[None]:
        word, _ = yield from self._cursor.read_until(WORD_END)
        if not word:
            raise Malformed
        self._emit(CONSTANTS.get(word, word))

    def _emit_text(self, text: str) -> None:
        self._emit(inside_json_string(text))


def literal_as_json(text: str) -> str | None:
    """The JSON of a whole text that is one value, or else None."""
    pieces: list[str] = []
    cursor = Cursor(f"{text} ")  # a word ends only before something else
    with suppress(Malformed, ValueError, RecursionError):
        for _ in LiteralReader(cursor, pieces.append).value():
            return None  # it waits for more text
        if not cursor.unread.strip():
            msgspec.json.decode("".join(pieces))
            return "".join(pieces)
    return None
