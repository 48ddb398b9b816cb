"""The grammar of punctuation, keys and single values in each notation: JSON, literals and tags."""

import json
import re
from collections.abc import Callable

from app.chat.tools.grammar.exact_schemas import FORMATS
from app.chat.tools.grammar.frame import ANYTHING
from app.chat.tools.grammar.input_grammar import json_escaped
from app.chat.tools.grammar.values import SPACE, Quoting, SharedRules, text_without
from app.chat.tools.schemas import KEYWORDS, Branch, RawType, Schema, type_of
from app.chat.tools.syntax import GAP, Json, Keyed, Literals, Notation, Tags, ValueTag, escaped, lexeme

# Writes an expression for a value that fits any of these branches, as it is spelt inside another value.
Inner = Callable[[list[Branch]], str]
JSON_KEY = r'"(?:[^"\\\x00-\x1f]|\\["\\bfnrt])*"'
BARE_WORD = r"""[^\s:=,{}()\[\]<>"']+"""
BARE_KEY = rf"{BARE_WORD}(?:\x20{BARE_WORD})*"
PYTHON_CONSTANTS = (None, True, False)
PYTHON_CHARACTER = (
    r"""(?:[^'\\]|\\['"\\\x2fbfnrt]|\\x[0-9a-f]{2}|\\u(?:[0-9a-cef][0-9a-f]|d[0-7])[0-9a-f]{2})"""
)
SINGLE_QUOTES = Quoting(
    opening="'",
    closing="'",
    body=f"/{PYTHON_CHARACTER}*/",
    character=PYTHON_CHARACTER,
    spell=lambda text: repr(f'"{text}')[2:-1],  # with a double quote inside, Python picks single ones
    unescaped=r"/[^'\\]*/",
)


class JsonSpelling:
    opening = "open_object"
    comma = "comma"
    closing = "close_object"
    empty = "open_object close_object"
    any_key = JSON_KEY

    def __init__(self, shared: SharedRules) -> None:
        self._shared = shared

    def key(self, key: str) -> str:
        """A regular expression, as `any_key` is."""
        return escaped(json.dumps(key, ensure_ascii=False))

    def key_like(self, branch: Branch) -> str:
        return self.scalar(branch)

    def after_key(self, branches: list[Branch], inner: Inner) -> str:
        return f"colon {inner(branches)}"

    def text_after_key(self, lark: str) -> str:
        """For a string whose text follows a grammar. Raises `ValueError` if this notation cannot hold it."""
        return rf'colon "\"" {self._nested(json_escaped(lark))} "\""'

    def scalar(self, branch: Branch) -> str:
        listed = [{keyword: value} for keyword in ("const", "enum") for value in branch.values_of(keyword)]
        return self._shared.json_value(branch.type, listed + scalar_constraints(branch))

    def _nested(self, lark: str) -> str:
        self._shared.nested_grammars.append(nested(lark))
        return self._shared.add("input", nested(lark))


class LiteralSpelling(JsonSpelling):
    """The values inside arguments that are not JSON. Models mix JSON's ways with Python's, so both count."""

    def __init__(self, shared: SharedRules, marker_quote: str = "", has_bare_keys: bool = False) -> None:
        super().__init__(shared)
        self._raw_quote = marker_quote
        self._marker_quote = escaped(marker_quote)
        self._has_bare_keys = has_bare_keys
        self.any_key = "|".join([JSON_KEY, BARE_KEY if has_bare_keys else f"'{PYTHON_CHARACTER}*'"])

    def key(self, key: str) -> str:
        spellings = [super().key(key)]
        if not self._has_bare_keys:
            spellings.append(escaped(f"'{SINGLE_QUOTES.spell(key)}'"))
        elif re.fullmatch(BARE_KEY, key):
            spellings.append(escaped(key))
        return "|".join(spellings)

    def key_like(self, branch: Branch) -> str:
        bare = [self._string(Quoting("", "", f"/{BARE_KEY}/"), branch)] if self._has_bare_keys else []
        return either([self.scalar(branch), *bare])

    def scalar(self, branch: Branch) -> str:
        values = branch.listed_values() if branch.is_listed else PYTHON_CONSTANTS
        constants = [each for each in values if type_of(each) in ("null", "boolean")]
        options = [f'"{each}"' for each in constants if branch.type in (None, type_of(each))]
        if "string" in RawType.of([branch]).types:
            options += self._strings(branch)
        return either([super().scalar(branch), *options])

    def _strings(self, branch: Branch) -> list[str]:
        """The ways to write a string, beside JSON's."""
        quote = self._marker_quote
        if not quote:
            return [self._string(SINGLE_QUOTES, branch)]
        if not string_constraints(branch):
            return [self._shared.any_text_until(quote, quote)]
        return [self._string(Quoting(quote, quote, text_without(self._raw_quote)), branch)]

    def _string(self, quoting: Quoting, branch: Branch) -> str:
        return self._shared.string(quoting, string_constraints(branch))


def scalar_constraints(branch: Branch) -> list[Schema]:
    if branch.type in (None, "object", "array"):
        return []
    pairs = [(keyword, value) for keyword in KEYWORDS[branch.type] for value in branch.values_of(keyword)]
    return [{keyword: value} for keyword, value in pairs if keyword != "format" or value in FORMATS]


def string_constraints(branch: Branch) -> list[Schema]:
    listed = branch.listed_values()
    return ([{"enum": listed}] if listed else []) + scalar_constraints(branch)


def nested(lark: str) -> str:
    return f"%lark {{\n{lark}\n}}"


def either(options: list[str]) -> str:
    return f"({' | '.join(dict.fromkeys(options))})"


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
