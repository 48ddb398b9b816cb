"""Writes the grammar for the arguments of tools that are not strict.

llguidance's own schema compiler fixes the order of keys, and takes a schema whole or not at all. So objects
and arrays are written here, with keys in any order. Only single values are left to llguidance, and a
constraint that it cannot enforce is then passed over for that one value.
"""

import json
from collections import deque
from itertools import combinations, count, islice
from typing import Any

from app.chat.tools.branches import KEYWORDS, Branch, Flattener, as_list
from app.chat.tools.lark import Rules
from app.chat.tools.schemas import FORMATS, OPTIONS, WHITESPACE, Schema
from app.chat.tools.syntax import escaped

# The parameter of an llguidance rule has this many bits, and each key that has been seen takes one.
TRACKED_KEYS = 64
# llguidance compiles rules recursively, so a tool's further objects and arrays are held only to their type.
MAX_CONTAINERS = 400
MAX_REPEATS = 10_000
MAX_CANDIDATES = 16
SPACE = f"/{WHITESPACE}/?"
ANY_KEY = r'/"(?:[^"\\\x00-\x1f]|\\["\\bfnrt])*"/'


class ArgumentRules:
    """Gathers the rules for all of a request's tools, which share those of their single values."""

    def __init__(self) -> None:
        self.rules: Rules = {
            "open_object": f'"{{" {SPACE}',
            "close_object": f'{SPACE} "}}"',
            "open_array": f'"[" {SPACE}',
            "close_array": f'{SPACE} "]"',
            "comma": f'{SPACE} "," {SPACE}',
            "colon": f'{SPACE} ":" {SPACE}',
        }
        # The rules of single values. Each has schemas to try in order, and the last always compiles.
        self.values: dict[str, list[Schema]] = {}
        self._value_names: dict[str, str] = {}
        self._numbers = count()

    def new_name(self, kind: str) -> str:
        return f"{kind}{next(self._numbers)}"

    def add_tool(self, parameters: Schema) -> str:
        """Returns the body of the rule for a tool's arguments."""
        return ToolRules(self, parameters).write()

    def value(self, kind: str | None, constraints: list[Schema]) -> str:
        """The rule for a value of this type, with as many of the constraints as can be enforced."""
        key = json.dumps([kind, constraints])
        if key not in self._value_names:
            typed: Schema = {"x-guidance": OPTIONS} | ({"type": kind} if kind else {})
            sizes = range(len(constraints), 0, -1)
            subsets = (subset for size in sizes for subset in combinations(constraints, size))
            name = self._value_names[key] = self.new_name("value")
            self.values[name] = [typed | {"allOf": each} for each in islice(subsets, MAX_CANDIDATES)] + [
                typed
            ]
        return self._value_names[key]


class ToolRules:
    def __init__(self, shared: ArgumentRules, root: Schema) -> None:
        self._shared = shared
        self._rules = shared.rules
        self._root = root
        self._flattener = Flattener(root, fuel=1000 + len(json.dumps(root)))
        self._names: dict[tuple[object, ...], str] = {}  # of containers, so that a recursive schema ends
        self._unwritten: deque[tuple[str, Branch]] = deque()

    def write(self) -> str:
        body = self._alternatives([{"type": "object"}, self._root]) or self._shared.value("object", [])
        while self._unwritten:
            name, branch = self._unwritten.popleft()
            self._rules[name] = self._object(name, branch) if branch.type == "object" else self._array(branch)
        return body

    def _alternatives(self, schemas: list[Any]) -> str | None:
        """An expression for a value that fits all of these schemas, or None if no value does."""
        names = dict.fromkeys(map(self._rule_for, self._flattener.branches(schemas)))
        return f"({' | '.join(names)})" if names else None

    def _rule_for(self, branch: Branch) -> str:
        listed = [{keyword: value} for keyword in ("const", "enum") for value in branch.values_of(keyword)]
        if listed or branch.type not in ("object", "array"):
            return self._shared.value(branch.type, listed + scalar_constraints(branch))
        key = (branch.type, frozenset(map(id, branch.parts)))
        if key not in self._names:
            if len(self._names) >= MAX_CONTAINERS:
                return self._shared.value(branch.type, [])
            self._names[key] = self._shared.new_name(branch.type)
            self._unwritten.append((self._names[key], branch))
        return self._names[key]

    def _object(self, name: str, branch: Branch) -> str:
        required = dict.fromkeys(str(key) for keys in branch.values_of("required") for key in as_list(keys))
        listed = schemas_by_key(branch, "properties")
        for key in required:
            listed.setdefault(key, branch.values_of("additionalProperties"))
        # Required keys come first, so that they take the low bits.
        values = {key: self._alternatives(listed[key]) for key in required | listed}
        pairs = {key: f"/{key_pattern(key)}/ colon {value}" for key, value in values.items() if value}
        unlisted = self._unlisted_pair(branch, list(listed))
        fewest, most = bounds(branch, "minProperties", "maxProperties")
        if not pairs:
            return f"open_object {repeated(unlisted, fewest, most)} close_object"

        needed = [key for key in pairs if key in required]
        tracked = list(pairs)[:TRACKED_KEYS]
        members = []
        for bit, key in enumerate(tracked):
            members.append(f"{self._named(pairs[key])} {name}_rest::set_bit({bit}) %if bit_clear({bit})")
        # Past the tracked keys, optional ones may repeat, and required ones come last, in their listed order.
        untracked = [pairs[key] for key in list(pairs)[TRACKED_KEYS:] if key not in required]
        repeatable = [*untracked, unlisted] if unlisted else untracked
        members += [f"{self._named(pair)} {name}_rest::_" for pair in repeatable]
        closing = self._named(
            "".join(f"comma {pairs[key]} " for key in needed[TRACKED_KEYS:]) + "close_object"
        )

        may_go_on = "" if repeatable else f" %if bit_count_lt(_, {len(tracked)})"
        may_close = f" %if is_ones([0:{min(len(needed), TRACKED_KEYS)}])" if needed else ""
        self._rules[f"{name}_member::_"] = " | ".join(members)
        self._rules[f"{name}_rest::_"] = f"comma {name}_member::_{may_go_on} | {closing}{may_close}"
        empty = "" if needed or fewest else " | open_object close_object"
        return f"open_object {name}_member::0x0{empty}"

    def _unlisted_pair(self, branch: Branch, listed: list[str]) -> str | None:
        """An expression for a key that `properties` does not list, and its value."""
        if patterns := schemas_by_key(branch, "patternProperties"):
            keys = {pattern: self._shared.value("string", [{"pattern": pattern}]) for pattern in patterns}
            values = {pattern: self._alternatives(schemas) for pattern, schemas in patterns.items()}
            pairs = [f"{keys[pattern]} colon {value}" for pattern, value in values.items() if value]
            return f"({' | '.join(pairs)})" if pairs else None

        additional = branch.values_of("additionalProperties")
        # A schema allows unlisted keys by default, but nobody wants them, and a small model would go on.
        value = self._alternatives(additional) if additional or not listed else None
        if not value:
            return None
        if names := [schema for schema in branch.values_of("propertyNames") if schema != {"type": "string"}]:
            key = self._alternatives([{"type": "string"}, *names])
            return f"{key} colon {value}" if key else None
        if not listed:
            return f"{ANY_KEY} colon {value}"
        terminal = self._shared.new_name("KEY")
        self._rules[terminal] = f"{ANY_KEY} & ~/{'|'.join(map(key_pattern, listed))}/"
        return f"{terminal} colon {value}"

    def _array(self, branch: Branch) -> str:
        # Before draft 2020-12, a tuple was a list under `items`, and `additionalItems` followed it.
        old_tuples = [items for items in branch.values_of("items") if isinstance(items, list)]
        tuples = branch.values_of("prefixItems") + old_tuples
        rest = self._alternatives(branch.values_of("additionalItems" if old_tuples else "items"))
        fewest, most = bounds(branch, "minItems", "maxItems")
        prefix = [self._alternatives([schema]) for schema in as_list(tuples[0])[:most]] if tuples else []
        if not prefix or None in prefix:
            return f"open_array {repeated(rest, fewest, most)} close_array"
        elements = " comma ".join(filter(None, prefix))
        if rest:
            most_further = None if most is None else most - len(prefix)
            elements += times(f"comma {rest}", max(fewest - len(prefix), 0), most_further)
        return f"open_array {elements} close_array"

    def _named(self, body: str) -> str:
        """A rule with a parameter may hold only plain names, so anything else gets a rule of its own."""
        name = self._shared.new_name("part")
        self._rules[name] = body
        return name


def scalar_constraints(branch: Branch) -> list[Schema]:
    if branch.type in (None, "object", "array"):
        return []
    pairs = [(keyword, value) for keyword in KEYWORDS[branch.type] for value in branch.values_of(keyword)]
    return [{keyword: value} for keyword, value in pairs if keyword != "format" or value in FORMATS]


def schemas_by_key(branch: Branch, keyword: str) -> dict[str, list[Any]]:
    by_key: dict[str, list[Any]] = {}
    for mapping in branch.values_of(keyword):
        if isinstance(mapping, dict):
            for key, schema in mapping.items():
                by_key.setdefault(key, []).append(schema)
    return by_key


def key_pattern(key: str) -> str:
    return escaped(json.dumps(key, ensure_ascii=False))


def bounds(branch: Branch, lower: str, upper: str) -> tuple[int, int | None]:
    def counts(keyword: str) -> list[int]:
        numbers = [each for each in branch.values_of(keyword) if isinstance(each, int | float)]
        return [int(number) for number in numbers if 0 <= number <= MAX_REPEATS]

    fewest = max(counts(lower), default=0)
    return fewest, min((most for most in counts(upper) if most >= fewest), default=None)


def times(expression: str, fewest: int, most: int | None) -> str:
    if most == 0:
        return ""
    return f" ({expression}){{{fewest},{'' if most is None else most}}}"


def repeated(element: str | None, fewest: int, most: int | None) -> str:
    """Elements with commas between them."""
    if element is None or most == 0:
        return ""
    elements = element + times(f"comma {element}", max(fewest - 1, 0), None if most is None else most - 1)
    return elements if fewest else f"({elements})?"
