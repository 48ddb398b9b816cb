"""Reads one call's arguments in the model's notation, and streams them out as a JSON object."""

import json
from functools import lru_cache

import regex

from app.chat.tools.parse.cursor import Cursor, Emit, Pattern, Reading
from app.chat.tools.parse.literals import LiteralReader, inside_json_string, literal_as_json
from app.chat.tools.raw_values import RawType, raw_type
from app.chat.tools.schemas import Schema
from app.chat.tools.syntax import Json, Literals, Notation, Tags, ValueTag, escaped, pattern

JSON_BREAK = regex.compile('[{}"]')
JSON_STRING_BREAK = regex.compile(r'(?s)"|\\.')
DEPTH_CHANGES = {"{": 1, "}": -1, '"': 0}


@lru_cache(256)
def compiled(shape: str) -> Pattern:
    return regex.compile(pattern(shape))


def read_arguments(cursor: Cursor, emit: Emit, notation: Notation, parameters: Schema) -> Reading[None]:
    if isinstance(notation, Json):
        yield from copy_json_object(cursor, emit)
        return
    emit("{")
    if not (yield from cursor.accept(compiled(notation.empty))):
        yield from cursor.expect(compiled(notation.first_key))
        while True:
            if isinstance(notation, Tags):
                yield from read_tagged_pair(cursor, emit, notation, parameters)
            else:
                yield from read_literal_pair(cursor, emit, notation)
            if (yield from cursor.accept(compiled(notation.closing))):
                break
            yield from cursor.expect(compiled(notation.next_key))
            emit(", ")
    emit("}")


def copy_json_object(cursor: Cursor, emit: Emit) -> Reading[None]:
    yield from cursor.skip_whitespace()
    depth = 0
    while True:
        mark = (yield from cursor.pass_on_until(JSON_BREAK, emit))[0]
        emit(mark)
        depth += DEPTH_CHANGES[mark]
        in_string = mark == '"'
        while in_string:
            mark = (yield from cursor.pass_on_until(JSON_STRING_BREAK, emit))[0]
            emit(mark)
            in_string = mark != '"'
        if depth <= 0:
            return


def read_literal_pair(cursor: Cursor, emit: Emit, notation: Literals) -> Reading[None]:
    quote = escaped(notation.raw_quote)
    reader = LiteralReader(cursor, emit, notation.marker_quote)
    yield from cursor.skip_whitespace()
    is_quoted = yield from reader.string()
    key, _ = yield from cursor.read_until(compiled(escaped(notation.assign)))
    emit(": " if is_quoted else json_key(key.rstrip()))
    yield from cursor.skip_whitespace()
    if notation.after_closing and (yield from cursor.accept(compiled(quote))):
        yield from reader.raw_string(compiled(f"{quote}(?={notation.after_raw_quote})"))
    else:
        yield from reader.value()


def read_tagged_pair(cursor: Cursor, emit: Emit, notation: Tags, parameters: Schema) -> Reading[None]:
    key, opening = yield from cursor.read_until(
        compiled(f"({notation.string.opening})|{notation.other.opening}")
    )
    emit(json_key(key))
    if notation.string == notation.other:
        tag, wanted = notation.string, raw_type(parameters, key)
        is_string = "string" in wanted.types
    else:
        is_string = opening[1] is not None
        tag, wanted = notation.string if is_string else notation.other, RawType.of([])

    if not is_string:
        yield from LiteralReader(cursor, emit).value()
        yield from cursor.expect(compiled(f" {escaped(tag.closing)}"))
        return
    yield from cursor.accept(compiled(escaped(tag.padding)))
    value = RawValue(emit, wanted)
    yield from cursor.pass_on_until(end_of(tag), value.push)
    value.finish()


def end_of(tag: ValueTag) -> Pattern:
    return compiled(f"(?:{escaped(tag.padding)})?{escaped(tag.closing)}")


def json_key(key: str) -> str:
    return json.dumps(key, ensure_ascii=False) + ": "


class RawValue:
    """A value that may be a string. It is held back only while it may be something else too."""

    def __init__(self, emit: Emit, wanted: RawType) -> None:
        self._emit = emit
        self._strings = wanted.strings
        self._other_looks = compiled(wanted.other_looks or "(?!)")
        self._held: list[str] | None = []

    def push(self, text: str) -> None:
        if self._held is None:
            self._emit(inside_json_string(text))
            return
        self._held.append(text)
        # An array or an object can be judged only when it is whole.
        is_container = len(self._held) > 1 and self._held[0][0] in "[{"
        if not is_container and not self._other_looks.fullmatch("".join(self._held), partial=True):
            self._begin_string(self._held)

    def finish(self) -> None:
        if self._held is not None:
            text = "".join(self._held)
            is_other = self._other_looks.fullmatch(text) and text not in self._strings
            if is_other and (value := literal_as_json(text)):
                self._emit(value)
                return
            self._begin_string(self._held)
        self._emit('"')

    def _begin_string(self, held: list[str]) -> None:
        self._emit('"' + inside_json_string("".join(held)))
        self._held = None
