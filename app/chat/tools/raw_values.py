"""Tells what a raw value is from its schema: `12` is a number or a string, and `None` null or a word."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from app.chat.tools.branches import Branch, Flattener, type_of
from app.chat.tools.schemas import Schema

INTEGER = "-?(?:0|[1-9][0-9]*)"
# What a value of each type looks like, as a regular expression that Python and llguidance read alike.
LOOKS = {
    "null": "null|None",
    "boolean": "[Tt]rue|[Ff]alse",
    "integer": INTEGER,
    "number": rf"{INTEGER}(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?",
    "array": r"\[(?s:.*)",
    "object": r"\{(?s:.*)",
}
# A value's type is looked up on the event loop, so the work is bounded.
FUEL = 2000


class RawType(NamedTuple):
    types: frozenset[str]
    strings: frozenset[str]  # that an enum lists, so they are strings whatever they look like

    @classmethod
    def of(cls, branches: Iterable[Branch]) -> "RawType":
        types: set[str] = set()
        strings: set[str] = set()
        for branch in branches:
            if listed := branch.listed_values():
                types.update(map(type_of, listed))
                strings.update(value for value in listed if isinstance(value, str))
            else:
                types.update([branch.type] if branch.type else ["string", *LOOKS])
        return cls(frozenset(types), frozenset(strings))

    @property
    def other_looks(self) -> str:
        """A regular expression for the texts that are read as something other than a string. May be empty."""
        return "|".join(look for kind, look in LOOKS.items() if kind in self.types)


def raw_type(parameters: Schema, key: str) -> RawType:
    flattener = Flattener(parameters, FUEL)
    objects = flattener.branches([{"type": "object"}, parameters])
    schemas = [listed for branch in objects if (listed := branch.schemas_by_key("properties").get(key))]
    schemas = schemas or [unlisted for branch in objects for unlisted in schemas_for_unlisted_keys(branch)]
    return RawType.of(option for each in schemas or [[]] for option in flattener.branches(each))


def schemas_for_unlisted_keys(branch: Branch) -> list[list[Any]]:
    by_pattern = branch.schemas_by_key("patternProperties")
    return list(by_pattern.values()) or [branch.values_of("additionalProperties")]
