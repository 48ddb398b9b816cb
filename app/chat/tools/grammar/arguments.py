"""Writes the grammar for a tool's arguments, with keys in any order and in any notation.

llguidance's own schema compiler knows only JSON, fixes the order of keys, and takes a schema whole or not at
all. So objects and arrays are written here. Only single values are left to llguidance, and a constraint that
it cannot enforce is then passed over for that one value.
"""

import json
from collections import deque
from typing import Any

from app.chat.tools.grammar.spellings import JsonSpelling, either, spellings
from app.chat.tools.grammar.values import SharedRules
from app.chat.tools.schemas import KEYWORDS, Branch, Flattener, Schema, as_list, type_of
from app.chat.tools.syntax import Json, Notation

# The parameter of an llguidance rule has this many bits, and each key that has been seen takes one.
TRACKED_KEYS = 64
# llguidance compiles rules recursively, so a tool's further objects and arrays are held only to their type.
MAX_CONTAINERS = 400
MAX_REPEATS = 10_000
ANY_TYPE = [Branch(kind) for kind in KEYWORDS if kind != "integer"]


class ArgumentRules:
    """The rules of one tool. They are added to the shared ones."""

    def __init__(self, shared: SharedRules, root: Schema, notation: Notation, is_strict: bool) -> None:
        self.passed_over: str | None = None  # something in the schema that the rules do not enforce
        self._shared = shared
        self._rules = shared.rules
        self._root = root
        self._is_json = isinstance(notation, Json)
        self._outer, self._inner = spellings(shared, notation, is_strict)
        self._flattener = Flattener(root, fuel=1000 + len(json.dumps(root)))
        self._names: dict[tuple[object, ...], str] = {}  # of containers, so that a recursive schema ends
        self._unwritten: deque[tuple[str, Branch]] = deque()

    def write(self) -> str:
        """Returns the body of the rule for the arguments."""
        objects = self._branches([{"type": "object"}, self._root]) or [Branch("object")]
        if self._is_json:
            body = self._any_of(objects)
        else:
            if any(branch.is_listed for branch in objects):
                self.passed_over = "an enum of whole arguments"
            names = [self._shared.new_name("object") for _ in objects[:MAX_CONTAINERS]]
            for name, branch in zip(names, objects, strict=False):
                self._rules[name] = self._object(name, branch, self._outer)
            body = either(names)
        while self._unwritten:
            name, branch = self._unwritten.popleft()
            is_object = branch.type == "object"
            self._rules[name] = self._object(name, branch, self._inner) if is_object else self._array(branch)
        return body

    def write_text_input(self, lark: str) -> str:
        """The body for a tool whose only argument, `input`, follows a grammar."""
        outer = self._outer
        return f"{outer.opening} /{outer.key('input')}/ {outer.text_after_key(lark)} {outer.closing}"

    def _branches(self, schemas: list[Any]) -> list[Branch]:
        branches = self._flattener.branches(schemas)
        if any(branch.is_loose for branch in branches):
            self.passed_over = "a combination of references that is too complex"
        if self._is_json:
            return branches
        # Outside JSON, each type is spelt in its own way.
        typed = [each for branch in branches for each in by_type(branch)]
        return typed or [Branch(branch.type or "string") for branch in branches]

    def _any_of(self, branches: list[Branch]) -> str:
        return either([self._rule_for(branch) for branch in branches])

    def _value(self, schemas: list[Any]) -> str | None:
        """An expression for a value that fits all of these schemas, or None if no value does."""
        branches = self._branches(schemas)
        return self._any_of(branches) if branches else None

    def _after_key(self, schemas: list[Any], spelling: JsonSpelling) -> str | None:
        branches = self._branches(schemas)
        return spelling.after_key(branches, self._any_of) if branches else None

    def _rule_for(self, branch: Branch) -> str:
        if branch.is_listed or branch.type not in ("object", "array"):
            return self._inner.scalar(branch)
        key = (branch.type, frozenset(map(id, branch.parts)))
        if key not in self._names:
            if len(self._names) >= MAX_CONTAINERS:
                self.passed_over = f"more than {MAX_CONTAINERS} objects and arrays"
                return self._shared.json_value(branch.type, [])
            self._names[key] = self._shared.new_name(branch.type)
            self._unwritten.append((self._names[key], branch))
        return self._names[key]

    def _object(self, name: str, branch: Branch, spelling: JsonSpelling) -> str:
        required = dict.fromkeys(str(key) for keys in branch.values_of("required") for key in as_list(keys))
        listed = branch.schemas_by_key("properties")
        for key in required:
            listed.setdefault(key, branch.values_of("additionalProperties"))
        self.passed_over = unenforced_in_object(branch, listed) or self.passed_over
        # Required keys come first, so that they take the low bits.
        values = {key: self._after_key(listed[key], spelling) for key in required | listed}
        pairs = {key: f"/{spelling.key(key)}/ {value}" for key, value in values.items() if value}
        unlisted = self._unlisted_pair(branch, list(listed), spelling)
        fewest, most = bounds(branch, "minProperties", "maxProperties")
        options = [] if fewest or any(key in required for key in pairs) else [spelling.empty]
        if pairs:
            self._add_member_rules(name, pairs, [key for key in pairs if key in required], unlisted, spelling)
            options.append(f"{self._shared.add('part', spelling.opening)} {name}_member::0x0")
        elif unlisted and most != 0:
            members = repeated(unlisted, spelling.comma, max(fewest, 1), most)
            options.append(f"{spelling.opening} {members} {spelling.closing}")
        return " | ".join(options or [spelling.empty])

    def _add_member_rules(
        self,
        name: str,
        pairs: dict[str, str],
        needed: list[str],
        unlisted: str | None,
        spelling: JsonSpelling,
    ) -> None:
        """The rules' parameter has a bit for each key that has been seen."""

        def named(body: str) -> str:
            # A rule with a parameter may hold only plain names.
            return self._shared.add("part", body)

        tracked, untracked = list(pairs)[:TRACKED_KEYS], list(pairs)[TRACKED_KEYS:]
        members = []
        for bit, key in enumerate(tracked):
            members.append(f"{named(pairs[key])} {name}_rest::set_bit({bit}) %if bit_clear({bit})")
        # Past the tracked keys, optional ones may repeat, and required ones come last, in their listed order.
        repeatable = [pairs[key] for key in untracked[max(len(needed) - TRACKED_KEYS, 0) :]]
        if unlisted:
            repeatable.append(unlisted)
        members += [f"{named(pair)} {name}_rest::_" for pair in repeatable]
        last_pairs = "".join(f"{spelling.comma} {pairs[key]} " for key in needed[TRACKED_KEYS:])
        comma, closing = named(spelling.comma), named(last_pairs + spelling.closing)

        may_go_on = "" if repeatable else f" %if bit_count_lt(_, {len(tracked)})"
        may_close = f" %if is_ones([0:{min(len(needed), TRACKED_KEYS)}])" if needed else ""
        self._rules[f"{name}_member::_"] = " | ".join(members)
        self._rules[f"{name}_rest::_"] = f"{comma} {name}_member::_{may_go_on} | {closing}{may_close}"

    def _unlisted_pair(self, branch: Branch, listed: list[str], spelling: JsonSpelling) -> str | None:
        """An expression for a key that `properties` does not list, and its value."""
        if patterns := branch.schemas_by_key("patternProperties"):
            keys = {each: spelling.key_like(Branch("string", ({"pattern": each},))) for each in patterns}
            values = {each: self._after_key(schemas, spelling) for each, schemas in patterns.items()}
            pairs = [f"{keys[each]} {value}" for each, value in values.items() if value]
            return either(pairs) if pairs else None

        additional = branch.values_of("additionalProperties")
        # A schema allows unlisted keys by default, but nobody wants them, and a small model would go on.
        value = self._after_key(additional, spelling) if additional or not listed else None
        if not value:
            return None
        if names := constraints_on_keys(branch):
            keys_like = list(map(spelling.key_like, self._branches([{"type": "string"}, *names])))
            return f"{either(keys_like)} {value}" if keys_like else None
        if not listed:
            return f"/{spelling.any_key}/ {value}"
        other_key = self._shared.add(
            "KEY", f"/{spelling.any_key}/ & ~/{'|'.join(map(spelling.key, listed))}/"
        )
        return f"{other_key} {value}"

    def _array(self, branch: Branch) -> str:
        # Before draft 2020-12, a tuple was a list under `items`, and `additionalItems` followed it.
        old_tuples = [items for items in branch.values_of("items") if isinstance(items, list)]
        tuples = branch.values_of("prefixItems") + old_tuples
        if tuples and len(branch.parts) > 1:
            self.passed_over = "a tuple in a combination of arrays"
        rest = self._value(branch.values_of("additionalItems" if old_tuples else "items"))
        fewest, most = bounds(branch, "minItems", "maxItems")
        prefix = [self._value([schema]) for schema in as_list(tuples[0])[:most]] if tuples else []
        if not prefix or None in prefix:
            return f"open_array {repeated(rest, 'comma', fewest, most)} close_array"
        elements = " comma ".join(filter(None, prefix))
        if rest:
            most_further = None if most is None else most - len(prefix)
            elements += times(f"comma {rest}", max(fewest - len(prefix), 0), most_further)
        return f"open_array {elements} close_array"


def by_type(branch: Branch) -> list[Branch]:
    """The branch once for each type that it allows, which may be none."""
    if branch.is_listed:
        kinds = dict.fromkeys(branch.type or type_of(value) for value in branch.listed_values())
        return [branch._replace(type=kind) for kind in kinds]
    return [branch] if branch.type else ANY_TYPE


def constraints_on_keys(branch: Branch) -> list[Any]:
    return [schema for schema in branch.values_of("propertyNames") if schema != {"type": "string"}]


def unenforced_in_object(branch: Branch, listed: dict[str, list[Any]]) -> str | None:
    for keyword in ("minProperties", "maxProperties", "patternProperties"):
        if listed and branch.values_of(keyword):
            return f"{keyword} beside listed keys"
    for part in branch.parts:
        if "additionalProperties" in part and len(branch.parts) > 1:
            own = part.get("properties")
            if not listed.keys() <= set(own if isinstance(own, dict) else ()):
                return "additionalProperties in a combination of objects"
    return None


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


def repeated(element: str | None, comma: str, fewest: int, most: int | None) -> str:
    """Elements with commas between them."""
    if element is None or most == 0:
        return ""
    elements = element + times(f"{comma} {element}", max(fewest - 1, 0), None if most is None else most - 1)
    return elements if fewest else f"({elements})?"
