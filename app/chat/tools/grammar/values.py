"""The rules of single values, which a request's tools share. Strings outside JSON become Lark terminals."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import combinations, count, islice
from typing import Any, NamedTuple

from app.chat.tools.grammar.exact_schemas import OPTIONS, WHITESPACE
from app.chat.tools.grammar.frame import ANYTHING, Rules
from app.chat.tools.schemas import Schema
from app.chat.tools.syntax import escaped

MONTH_AND_DAY = (
    "(?:0[13578]|1[02])-(?:0[1-9]|[12][0-9]|3[01])|(?:0[469]|11)-(?:0[1-9]|[12][0-9]|30)"
    "|02-(?:0[1-9]|1[0-9]|2[0-8])"
)
MULTIPLE_OF_FOUR = "(?:0[48]|[2468][048]|[13579][26])"
DATE = f"(?:[1-9][0-9]{{3}}-(?:{MONTH_AND_DAY})|(?:[1-9][0-9]{MULTIPLE_OF_FOUR}|{MULTIPLE_OF_FOUR}00)-02-29)"
HOUR_AND_MINUTE = "(?:[01][0-9]|2[0-3]):[0-5][0-9]"
TIME = rf"{HOUR_AND_MINUTE}:[0-5][0-9](?:\.[0-9]+)?(?:Z|[+-]{HOUR_AND_MINUTE})"
CLOCK_DURATION = "T(?:[0-9]+H(?:[0-9]+M(?:[0-9]+S)?)?|[0-9]+M(?:[0-9]+S)?|[0-9]+S)"
CALENDAR_DURATION = "(?:[0-9]+Y(?:[0-9]+M(?:[0-9]+D)?)?|[0-9]+M(?:[0-9]+D)?|[0-9]+D)"
LABEL = "[0-9A-Za-z](?:[0-9A-Za-z-]{0,61}[0-9A-Za-z])?"
HOSTNAME = rf"{LABEL}(?:\.{LABEL})*"
MAILBOX = "[0-9A-Za-z!#$%&'*+=?^_`{|}~-]+"
BYTE = "(?:25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
HEX = "[0-9A-Fa-f]"
URI_PART = f"(?:[0-9A-Za-z._~!$&'()*+,;=:@/?-]|%{HEX}{{2}})*"

MAX_CANDIDATES = 16
SPACE = f"/{WHITESPACE}/?"


def ipv6() -> str:
    def groups(fewest: int, most: int) -> str:
        some = f"{HEX}{{1,4}}(?::{HEX}{{1,4}}){{{max(fewest - 1, 0)},{most - 1}}}"
        return some if fewest else f"(?:{some})?"

    shortened = [f"{groups(left, left)}::{groups(0, 7 - left)}" for left in range(1, 7)]
    return "|".join([groups(8, 8), f"::{groups(0, 7)}", f"{groups(7, 7)}::", *shortened])


FORMAT_PATTERNS = {
    "date-time": f"{DATE}T{TIME}",
    "time": TIME,
    "date": DATE,
    "duration": f"P(?:{CALENDAR_DURATION}(?:{CLOCK_DURATION})?|{CLOCK_DURATION}|[0-9]+W)",
    "email": rf"{MAILBOX}(?:\.{MAILBOX})*@{HOSTNAME}",
    "hostname": HOSTNAME,
    "ipv4": rf"{BYTE}(?:\.{BYTE}){{3}}",
    "ipv6": ipv6(),
    "uuid": f"{HEX}{{8}}(?:-{HEX}{{4}}){{3}}-{HEX}{{12}}",
    "uri": f"[A-Za-z][0-9A-Za-z+.-]*:{URI_PART}(?:#{URI_PART})?",
}
PATTERN_PART = re.compile(r"\\.|\[\^?(?:\\.|[^\]\\])*\]|.", re.DOTALL)
DEPTH_CHANGES = {"(": 1, ")": -1}
LARK_ESCAPES = {"/": r"\/", "\n": r"\n"}


class Quoting(NamedTuple):
    """How a string is written. `opening`, `closing` and `character` are regular expressions."""

    opening: str
    closing: str
    body: str  # a terminal for all that may stand between them
    character: str = "(?s:.)"
    # Where there are escapes: how a text is spelt, and a terminal for the texts that need none.
    spell: Callable[[str], str] = str
    unescaped: str = ""


def quoted_terminal(quoting: Quoting, constraints: list[Schema]) -> str:
    conditions = [quoting.body]
    for constraint in constraints:
        [(keyword, value)] = constraint.items()
        conditions += conditions_for(keyword, value, quoting)
    return f"/(?:{quoting.opening})/ ({' & '.join(conditions)}) /(?:{quoting.closing})/"


def conditions_for(keyword: str, value: Any, quoting: Quoting) -> Iterator[str]:
    """The terminals that enforce one keyword. There are none if its value has the wrong type."""
    match keyword, value:
        case "enum", list():
            yield f"/(?:{'|'.join(escaped(quoting.spell(text)) for text in value)})/"
        case "minLength", int():
            yield f"/{quoting.character}{{{value:d},}}/"
        case "maxLength", int():
            yield f"/{quoting.character}{{0,{value:d}}}/"
        case "format" | "pattern", str():
            yield regex_literal(FORMAT_PATTERNS[value] if keyword == "format" else matching_whole(value))
            if quoting.unescaped:
                yield quoting.unescaped  # the pattern knows nothing of escapes


def matching_whole(pattern: str) -> str:
    """A schema's pattern may match anywhere in the text, unless it is anchored."""
    alternatives: list[list[str]] = [[]]
    depth = 0
    for part in PATTERN_PART.findall(pattern):
        depth += DEPTH_CHANGES.get(part, 0)
        if part == "|" and depth == 0:
            alternatives.append([])
        else:
            alternatives[-1].append(part)
    return "|".join(map(padded, alternatives))


def padded(parts: list[str]) -> str:
    start = "".join(parts[1:]) if parts[:1] == ["^"] else ANYTHING + "".join(parts)
    return start.removesuffix("$") if parts[-1:] == ["$"] else start + ANYTHING


def regex_literal(pattern: str) -> str:
    inside = re.sub(r"\\.|[/\n]", lambda found: LARK_ESCAPES.get(found[0], found[0]), f"(?:{pattern})")
    return f"/{inside}/"


def text_without(marker: str) -> str:
    """A terminal for any text that does not hold the marker."""
    if marker[0] in marker[1:] or len(marker) == 1:
        return f"/{ANYTHING}/ & ~/{ANYTHING}{escaped(marker)}{ANYTHING}/"
    # Beside a large `maxLength`, that negation exhausts the lexer. So the marker's beginnings are spelt out.
    first, sizes = escaped(marker[0]), range(1, len(marker))
    begun = "|".join(escaped(marker[:size]) for size in sizes)
    broken_off = "|".join(f"{escaped(marker[:size])}[^{first}{escaped(marker[size])}]" for size in sizes)
    return f"/(?:[^{first}]|(?:{begun})*(?:{broken_off}))*(?:{begun})*/"


class SharedRules:
    def __init__(self) -> None:
        self.rules: Rules = {
            "open_object": f'"{{" {SPACE}',
            "close_object": f'{SPACE} "}}"',
            "open_array": f'"[" {SPACE}',
            "close_array": f'{SPACE} "]"',
            "comma": f'{SPACE} "," {SPACE}',
            "colon": f'{SPACE} ":" {SPACE}',
        }
        # The rules of single values. Each has bodies to try in order, and the last always compiles.
        self.values: dict[str, list[str]] = {}
        self.used_values: set[str] = set()  # since a caller last cleared it
        self.nested_grammars: list[str] = []
        self._value_names: dict[str, str] = {}
        self._numbers = count()

    def new_name(self, kind: str) -> str:
        return f"{kind}{next(self._numbers)}"

    def add(self, kind: str, body: str) -> str:
        name = self.new_name(kind)
        self.rules[name] = body
        return name

    def json_value(self, kind: str | None, constraints: list[Schema]) -> str:
        """The rule for a value of this type, with as many of the constraints as can be enforced."""
        typed: Schema = {"x-guidance": OPTIONS} | ({"type": kind} if kind else {})

        def body(some: list[Schema]) -> str:
            return f"%json {json.dumps(typed | {'allOf': some} if some else typed)}"

        return self._value("value", body, constraints)

    def string(self, quoting: Quoting, constraints: list[Schema]) -> str:
        """The terminal for a string outside JSON, with as many of the constraints as can be enforced."""
        return self._value("STRING", lambda some: quoted_terminal(quoting, some), constraints)

    def any_text_until(self, opening: str, closing: str) -> str:
        """A lazy rule is much cheaper than a terminal that has to exclude the closing marker."""
        body = f"/{opening}(?s:.*){closing}/"
        if body not in self._value_names:
            self._value_names[body] = self.new_name("text")
            self.rules[f"{self._value_names[body]}[lazy]"] = body
        return self._value_names[body]

    def _value(self, kind: str, body: Callable[[list[Schema]], str], constraints: list[Schema]) -> str:
        best = body(constraints)
        if best not in self._value_names:
            name = self._value_names[best] = self.new_name(kind)
            self.values[name] = [*map(body, islice(subsets(constraints), MAX_CANDIDATES)), body([])]
        self.used_values.add(self._value_names[best])
        return self._value_names[best]


def subsets(constraints: list[Schema]) -> Iterable[list[Schema]]:
    """Largest first, and without the empty one."""
    return (list(each) for size in range(len(constraints), 0, -1) for each in combinations(constraints, size))
