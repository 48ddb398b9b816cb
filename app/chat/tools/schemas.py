"""Readies JSON schemas for compiling."""

import json
from collections.abc import Callable, Iterator
from typing import Any

Schema = dict[str, Any]

# One space, or one line break and its indent. With no bound, a small model pads for ever.
OPTIONS = {"whitespace_pattern": r"\x20|\n[\x20\t]{0,16}"}
# The formats that llguidance enforces. It refuses the others, though they only annotate.
FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
HOLD_ONE = ("items", "additionalProperties", "additionalItems")
HOLD_LISTS = ("anyOf", "oneOf", "allOf", "prefixItems")
HOLD_MAPS = ("properties", "patternProperties", "$defs", "definitions")
# Beside these, an object's `properties` may not be all that it needs.
WIDENING = {"additionalProperties", "patternProperties", "minProperties", "anyOf", "$ref"}


def candidates(schema: Schema, exact: bool) -> Iterator[Schema]:
    """What to try to compile, best first. Unless `exact`, the last may allow more than the schema does."""
    plain = rewritten(schema, without_annotations)
    text = json.dumps(plain)
    # Closing a branch of these could change which branches hold.
    closed = plain if '"oneOf"' in text or '"allOf"' in text else rewritten(plain, without_extra_keys)
    yield closed | {"x-guidance": OPTIONS}
    if closed != plain:
        yield plain | {"x-guidance": OPTIONS}
    if not exact:
        yield rewritten(closed, without_patterns) | {
            "x-guidance": OPTIONS | {"lenient": True, "coerce_one_of": True}
        }


def rewritten(schema: Any, change: Callable[[Schema], Schema]) -> Any:
    if not isinstance(schema, dict):
        return schema
    own = change(schema)
    for key, value in own.items():
        if isinstance(value, list) and key in HOLD_LISTS:
            own[key] = [rewritten(each, change) for each in value]
        elif isinstance(value, dict) and key in HOLD_MAPS:
            own[key] = {name: rewritten(each, change) for name, each in value.items()}
        elif key in HOLD_ONE:
            own[key] = rewritten(value, change)
    return own


def without_annotations(schema: Schema) -> Schema:
    idle = {"uniqueItems": False, "propertyNames": {"type": "string"}}
    return {
        key: value
        for key, value in schema.items()
        if not (key == "format" and value not in FORMATS) and not (key in idle and value == idle[key])
    }


def without_extra_keys(schema: Schema) -> Schema:
    """A schema allows keys that it does not list, but nobody wants them, and a small model would go on."""
    listed, required = schema.get("properties"), schema.get("required", [])
    if (
        not listed
        or not isinstance(listed, dict)
        or not isinstance(required, list)
        or WIDENING & schema.keys()
    ):
        return dict(schema)
    return schema | ({"additionalProperties": False} if all(str(name) in listed for name in required) else {})


def without_patterns(schema: Schema) -> Schema:
    return {key: value for key, value in schema.items() if key != "pattern"}
