"""The grammar of punctuation, keys and single values, in JSON and in literals like it."""

import json
import re
from collections.abc import Callable

from app.chat.tools.branches import KEYWORDS, Branch, type_of
from app.chat.tools.grammar.input_grammar import json_escaped
from app.chat.tools.grammar.strings import Quoting, text_without
from app.chat.tools.grammar.values import SharedRules
from app.chat.tools.raw_values import RawType
from app.chat.tools.schemas import FORMATS, Schema
from app.chat.tools.syntax import escaped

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
