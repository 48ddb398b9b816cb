"""Readies a JSON schema that must be enforced exactly, for llguidance's own schema compiler."""

import json
from collections.abc import Callable, Iterator
from typing import Any

from app.chat.tools.schemas import Schema, allows_nothing, as_list

# One space, or one line break and its indent. With no bound, a small model pads for ever.
WHITESPACE = r"\x20|\n[\x20\t]{0,16}"
# Without general escapes, a model that starts to write é as \u00e9 is forced into a control character.
OPTIONS = {"whitespace_pattern": WHITESPACE, "json_allow_general_unicode_escapes": True}
# The formats that llguidance enforces. It refuses any other.
FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
ENCODED = "%[0-9A-Fa-f]{2}"
PATH_CHARACTER = f"(?:[0-9A-Za-z._~!$&'()*+,;=:@-]|{ENCODED})"
SEGMENTS = f"(?:/{PATH_CHARACTER}*)*"
AUTHORITY_OR_ROOT = f"(?://[0-9A-Za-z._~-]+(?::[0-9]+)?{SEGMENTS}|/(?:{PATH_CHARACTER}+{SEGMENTS})?)"
URI_REFERENCE = (
    f"(?:[A-Za-z][0-9A-Za-z+.-]*:(?:{AUTHORITY_OR_ROOT}|{PATH_CHARACTER}+{SEGMENTS})"
    f"|{AUTHORITY_OR_ROOT}|(?:(?:[0-9A-Za-z._~-]|{ENCODED})+{SEGMENTS})?)"
    f"(?:[?](?:{PATH_CHARACTER}|[/?])*)?(?:#(?:{PATH_CHARACTER}|[/?])*)?"
)
VARIABLE = "[0-9A-Za-z_]+[*]?"
URI_TEMPLATE = f"(?:[0-9A-Za-z._~!$&()*+,;=:@/?#-]|{ENCODED}|[{{][+#./;?&]?{VARIABLE}(?:,{VARIABLE})*[}}])*"
JSON_POINTER = "(?:/(?:[^~/]|~[01])*)*"
# The standard's other formats, each as a constraint that allows no more than it does.
STAND_INS: dict[str, Schema] = {
    "idn-email": {"format": "email"},
    "idn-hostname": {"format": "hostname"},
    "iri": {"format": "uri"},
    "uri-reference": {"pattern": f"^{URI_REFERENCE}$"},
    "iri-reference": {"pattern": f"^{URI_REFERENCE}$"},
    "uri-template": {"pattern": f"^{URI_TEMPLATE}$"},
    "json-pointer": {"pattern": f"^{JSON_POINTER}$"},
    "relative-json-pointer": {"pattern": f"^(?:0|[1-9][0-9]*)(?:#|{JSON_POINTER})$"},
}
# No grammar can hold a text to `regex`, so that is refused. A format that is not here only annotates.
STANDARD_FORMATS = (*FORMATS, *STAND_INS, "regex")
HOLD_ONE = ("items", "additionalProperties", "additionalItems")
HOLD_LISTS = ("anyOf", "oneOf", "allOf", "prefixItems")
HOLD_MAPS = ("properties", "patternProperties", "$defs", "definitions")
# Beside these, an object's `properties` may not be all that it needs.
WIDENING = {"additionalProperties", "patternProperties", "minProperties", "anyOf", "$ref"}


def candidates(schema: Schema) -> Iterator[Schema]:
    """What to try to compile, best first. None of them allows more than the schema does."""
    plain = rewritten(schema, without_annotations)
    text = json.dumps(plain)
    # Closing a branch of these could change which branches hold.
    closed = plain if '"oneOf"' in text or '"allOf"' in text else rewritten(plain, without_extra_keys)
    yield with_enforceable_formats(closed) | {"x-guidance": OPTIONS}
    if closed != plain:
        yield with_enforceable_formats(plain) | {"x-guidance": OPTIONS}


def with_enforceable_formats(schema: Schema) -> Schema:
    return rewritten(schema, with_format_replaced)


def with_format_replaced(schema: Schema) -> Schema:
    name = schema.get("format")
    if not isinstance(name, str) or name not in STAND_INS:
        return dict(schema)
    others = {key: value for key, value in schema.items() if key != "format"}
    stand_in = STAND_INS[name]
    if others.keys().isdisjoint(stand_in):
        return others | stand_in
    return others | {"allOf": [*as_list(others.get("allOf")), stand_in]}


def rewritten(schema: Schema, change: Callable[[Schema], Schema]) -> Schema:
    """A copy of a schema, with `change` applied to it and to all the schemas within it."""

    def inner(value: Any) -> Any:
        if allows_nothing(value):
            return False
        return rewritten(value, change) if isinstance(value, dict) else value

    own = change(schema)
    for key, value in own.items():
        if isinstance(value, list) and key in HOLD_LISTS:
            own[key] = [inner(each) for each in value]
        elif isinstance(value, dict) and key in HOLD_MAPS:
            own[key] = {name: inner(each) for name, each in value.items()}
        elif key in HOLD_ONE:
            own[key] = inner(value)
    return own


def without_annotations(schema: Schema) -> Schema:
    idle = {"uniqueItems": False, "propertyNames": {"type": "string"}}
    return {
        key: value
        for key, value in schema.items()
        if not (key == "format" and value not in STANDARD_FORMATS)
        and not (key in idle and value == idle[key])
    }


def without_extra_keys(schema: Schema) -> Schema:
    """A schema allows keys that it does not list, but nobody wants them, and a small model would go on."""
    listed, required = schema.get("properties", {}), schema.get("required", [])
    is_plain_object = listed and isinstance(listed, dict) and isinstance(required, list)
    if is_plain_object and WIDENING.isdisjoint(schema) and all(str(name) in listed for name in required):
        return schema | {"additionalProperties": False}
    return dict(schema)
