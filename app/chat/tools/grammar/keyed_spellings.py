"""The grammar of arguments that have no JSON object around them: assignments and tags."""

import re

from app.chat.tools.branches import Branch
from app.chat.tools.grammar.frame import ANYTHING
from app.chat.tools.grammar.spellings import (
    BARE_KEY,
    SINGLE_QUOTES,
    Inner,
    JsonSpelling,
    LiteralSpelling,
    either,
    string_constraints,
)
from app.chat.tools.grammar.strings import Quoting, text_without
from app.chat.tools.grammar.values import SPACE, SharedRules
from app.chat.tools.raw_values import RawType
from app.chat.tools.syntax import GAP, Json, Keyed, Literals, Notation, Tags, ValueTag, escaped, lexeme


class KeyedSpelling(LiteralSpelling):
    """The arguments themselves, in a notation that has no JSON object around them."""

    def __init__(self, shared: SharedRules, notation: Keyed, marker_quote: str = "") -> None:
        super().__init__(shared, marker_quote, has_bare_keys=True)
        self.opening = lexeme(notation.first_key)
        self.comma = lexeme(notation.next_key)
        self.closing = lexeme(notation.closing)
        self.empty = lexeme(notation.empty)

    def key_like(self, branch: Branch) -> str:
        return self._string(Quoting("", "", f"/{BARE_KEY}/"), branch)


class AssignmentSpelling(KeyedSpelling):
    def __init__(self, shared: SharedRules, notation: Literals) -> None:
        super().__init__(shared, notation, notation.marker_quote)
        self.opening += f" {SPACE}"
        self.comma += f" {SPACE}"
        self._assign = f"{lexeme(escaped(notation.assign))} {SPACE}"

    def after_key(self, branches: list[Branch], inner: Inner) -> str:
        return f"{self._assign} {inner(branches)}"

    def text_after_key(self, lark: str) -> str:
        if self._marker_quote:
            return f"{self._assign} /{self._marker_quote}/ {self._nested(lark)} /{self._marker_quote}/"
        return self._assign + super().text_after_key(lark).removeprefix("colon")


class UnescapedSpelling(AssignmentSpelling):
    """For templates that put a string between plain quotes without escaping it: `code='print('a')'`."""

    def __init__(self, shared: SharedRules, notation: Literals) -> None:
        super().__init__(shared, notation)
        self._notation = notation
        self._quote = quote = escaped(notation.raw_quote)
        comma, closing = notation.next_key.strip(), notation.closing.strip()
        self.comma, self.closing = rf"/{comma}\x20?/", lexeme(closing)
        # The lexer cannot look ahead, so a string is cut at each quote that may end it.
        self._piece = f"/(?:[^{quote}]|{quote}+[^{quote}{comma}{closing}])*{quote}*/"
        further = f"/[{comma}{closing}]/ {self._piece} /{quote}/"
        self._further_piece = shared.add(
            "PIECE", f"({further}) & ~/(?:{notation.after_raw_quote}){ANYTHING}/"
        )

    def key(self, key: str) -> str:
        return escaped(key) if re.fullmatch(BARE_KEY, key) else super().key(key)

    def after_key(self, branches: list[Branch], inner: Inner) -> str:
        strings, others = split_strings(branches)
        options = [inner(others)] if others else []
        for branch in strings:
            raw = self._string(Quoting(self._quote, self._quote, self._piece), branch)
            options.append(raw if string_constraints(branch) else f"{raw} {self._further_piece}*")
            # A string in the other kind of quotes has its escapes.
            is_json = self._notation.raw_quote == "'"
            options.append(
                JsonSpelling.scalar(self, branch) if is_json else self._string(SINGLE_QUOTES, branch)
            )
        return f"{self._assign} {either(options)}"

    def text_after_key(self, lark: str) -> str:
        if self._notation.raw_quote == "'":
            return super().text_after_key(lark)
        return f"{self._assign} /{self._quote}/ {self._nested(lark)} /{self._quote}/"


class TagSpelling(KeyedSpelling):
    def __init__(self, shared: SharedRules, notation: Tags, is_strict: bool) -> None:
        super().__init__(shared, notation)
        self.any_key = BARE_KEY
        self._notation = notation
        self._is_strict = is_strict

    def key(self, key: str) -> str:
        return escaped(key) or r"[^\s\S]"

    def after_key(self, branches: list[Branch], inner: Inner) -> str:
        string_tag, other_tag = self._notation.string, self._notation.other
        strings, others = split_strings(branches)
        # These texts would be read as values of the other types.
        looks = RawType.of(others).other_looks if string_tag == other_tag else ""
        is_free = not all(map(string_constraints, strings)) and not (looks and self._is_strict)
        if is_free:
            options = [
                f"{lexeme(string_tag.opening)} {self._shared.any_text_until('', escaped(string_tag.closing))}"
            ]
        else:
            options = [self._tagged_string(branch, looks) for branch in strings]
        if others and not (is_free and looks):
            start, end = f"{lexeme(other_tag.opening)} /{GAP}/", f"/{GAP}{escaped(other_tag.closing)}/"
            if strings:
                # With any more whitespace, the value would be read as a string.
                start, end = exact_opening(other_tag), exact_closing(other_tag)
            options.append(f"{start} {inner(others)} {end}")
        return either(options)

    def text_after_key(self, lark: str) -> str:
        tag = self._notation.string
        return f"{exact_opening(tag)} {self._nested(lark)} {exact_closing(tag)}"

    def _tagged_string(self, branch: Branch, other_looks: str) -> str:
        tag = self._notation.string
        body = text_without(tag.closing)
        if other_looks and not branch.is_listed:
            # The lexer could not leave a string that goes on where the other value's closing tag begins.
            body += rf" & ~/(?:{other_looks})(?:[\s{escaped(tag.closing[0])}]{ANYTHING})?/"
        quoting = Quoting("", escaped(tag.padding + tag.closing), body)
        return f"{exact_opening(tag)} {self._string(quoting, branch)}"


def spellings(shared: SharedRules, notation: Notation, is_strict: bool) -> tuple[JsonSpelling, JsonSpelling]:
    """How the arguments are spelt, and how the values inside them are."""
    match notation:
        case Json():
            return (spelling := JsonSpelling(shared)), spelling
        case Literals():
            inner = LiteralSpelling(shared, notation.marker_quote, notation.bare_inner_keys)
            outer = UnescapedSpelling if notation.after_closing else AssignmentSpelling
            return outer(shared, notation), inner
        case Tags():
            return TagSpelling(shared, notation, is_strict), LiteralSpelling(shared)


def exact_opening(tag: ValueTag) -> str:
    return lexeme(tag.opening + escaped(tag.padding))


def exact_closing(tag: ValueTag) -> str:
    return lexeme(escaped(tag.padding + tag.closing))


def split_strings(branches: list[Branch]) -> tuple[list[Branch], list[Branch]]:
    """Every branch must have a type."""
    strings = [branch for branch in branches if branch.type == "string"]
    return strings, [branch for branch in branches if branch.type != "string"]
