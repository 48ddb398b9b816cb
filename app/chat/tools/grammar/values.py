"""Gathers the rules of a request's tools, which share those of their single values."""

import json
from collections.abc import Callable, Iterable
from itertools import combinations, count, islice

from app.chat.tools.grammar.frame import Rules
from app.chat.tools.grammar.strings import Quoting, quoted_terminal
from app.chat.tools.schemas import OPTIONS, WHITESPACE, Schema

MAX_CANDIDATES = 16
SPACE = f"/{WHITESPACE}/?"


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
        """The terminal for a string that is not JSON's, likewise."""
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
