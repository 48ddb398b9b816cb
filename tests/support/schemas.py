"""JSON schemas as libraries emit them, and as a request carries them."""

import json
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, Field


class Point(BaseModel):
    x: int
    y: int = 0


class Dot(BaseModel):
    kind: Literal["dot"]
    at: Point


class Line(BaseModel):
    kind: Literal["line"]
    ends: tuple[Point, Point]


class Fields(BaseModel):
    optional: int = 0
    nullable: bool | None
    nullish: Annotated[int, Field(ge=1, le=9)] | None = None
    union: int | bool | Literal["a", "b"]
    tagged: Annotated[Dot | Line, Field(discriminator="kind")] | None = None
    record: dict[Literal["on", "off"], bool] = {}
    child: "Fields | None" = None


# The file holds much the same fields, as zod 3.24 with zod-to-json-schema 3.25, zod 4.6 and the MCP
# TypeScript SDK 1.32 emit them.
EMITTED = json.loads((Path(__file__).parent / "emitted_schemas.json").read_text())
EMITTED["pydantic"] = Fields.model_json_schema()
DOT = {"x": 1, "y": 2}
FULL = {
    "optional": 1, "nullable": None, "nullish": 9, "undefined_or": 2, "union": "a", "list": [True],
    "tagged": {"ends": [DOT, {"y": 2, "x": 1}], "kind": "line"}, "record": {"off": True, "on": False},
    "email": "a@b.org", "fallback": 3,
}  # fmt: skip


def held_to(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}}
