"""Finds the answer's schema in a response format, wherever the client has put it."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from app.chat.tools.schemas import Schema
from app.errors import ApiError, required

WrappedSchema = Annotated[
    dict[str, Any],
    Meta(
        description="An object with the schema under `schema`, or else the schema itself.",
        extra_json_schema={"properties": {"schema": {"type": ["object", "null"]}}},
    ),
]
WRAPPER_KEYS = {"name", "description", "strict", "schema"}


class ResponseFormat(Struct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: WrappedSchema | None = None
    schema: dict[str, Any] | None = None  # llama-server's spelling


def schema_of(wanted: ResponseFormat | None) -> Schema | None:
    if not wanted or wanted.type == "text":
        return None
    if wanted.type == "json_schema" and wanted.json_schema is None and wanted.schema is None:
        raise required("response_format.json_schema")
    return answer_schema(wanted.schema, wanted.json_schema, "response_format")


def answer_schema(schema: Schema | None, wrapped: dict[str, Any] | None, param: str) -> Schema:
    """With no schema at all, the answer is any JSON object."""
    inner = unwrap(wrapped or {}, f"{param}.json_schema.schema")
    if schema and inner and schema != inner:
        raise ApiError(f"'{param}' holds two different schemas. Send one.", param=param, code="invalid_value")
    return schema or inner or {"type": "object"}


def unwrap(wrapped: dict[str, Any], param: str) -> Schema:
    schema = wrapped.get("schema")
    if schema is None:
        return {key: value for key, value in wrapped.items() if key not in WRAPPER_KEYS}
    if not isinstance(schema, dict):
        raise ApiError(f"'{param}' is not valid: it must be an object.", param=param, code="invalid_value")
    return schema
