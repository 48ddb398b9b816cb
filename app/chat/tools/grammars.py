"""Compiles the grammar for a request's tools and schema, and caches the recent ones."""

import json
from functools import lru_cache
from typing import NamedTuple

import msgspec
from msgspec import Struct

from app import limits
from app.chat.reasoning import Block
from app.chat.tools.lark import Rules, constrained_call_rules, optional_call_rules, start_rules
from app.chat.tools.schemas import Schema, candidates
from app.chat.tools.syntax import CallSyntax
from app.chat.tools.toolbox import Tool, Toolbox
from app.errors import InvalidInput, Subject
from engine import BadGrammar, Grammar, GrammarCompiler, first_that_compile

CACHED_GRAMMARS = 32


class GrammarSpec(Struct, frozen=True):
    """All that a grammar depends on, beside the model."""

    toolbox: Toolbox
    syntax: CallSyntax
    schema: Schema | None
    thinking: Block
    drops_space: bool

    @property
    def subject(self) -> Subject:
        """What to blame when the grammar as a whole is at fault."""
        return Subject.TOOLS if self.toolbox.tools else Subject.SCHEMA


class JsonValue(NamedTuple):
    """A JSON value in a reply: a tool's arguments, or the answer."""

    description: str  # as an error names it
    subject: Subject
    schemas: list[Schema]  # the ways to enforce it, best first


class GrammarCache:
    def __init__(self, compiler: GrammarCompiler) -> None:
        self._compiler = compiler
        self._cached = lru_cache(CACHED_GRAMMARS)(self._compile)

    def get(self, spec: GrammarSpec) -> Grammar | None:
        if not spec.toolbox.tools and spec.schema is None:
            return None
        if len(msgspec.json.encode([spec.toolbox.tools, spec.schema])) > limits.SCHEMA_BYTES:
            message = f"The tools and schemas are larger than {limits.SCHEMA_BYTES >> 10} KiB. Send fewer."
            raise InvalidInput(message, spec.subject)
        # A schema is a dict, which cannot be a cache key.
        return self._cached(msgspec.json.encode(spec))

    def _compile(self, encoded_spec: bytes) -> Grammar:
        spec = msgspec.json.decode(encoded_spec, type=GrammarSpec)
        lark = "\n".join(f"{name}: {body}" for name, body in rules_for(spec).items())
        try:
            return self._compiler.compile(lark)
        except BadGrammar as error:
            raise refusal("the request", spec.subject, str(error)) from None


def rules_for(spec: GrammarSpec) -> Rules:
    toolbox = spec.toolbox
    answer_schema = None if toolbox.required else spec.schema
    allows_text = answer_schema is None and not toolbox.required
    rules = value_rules(toolbox, answer_schema)
    if allows_text:
        rules |= optional_call_rules(spec.syntax, toolbox)
    elif toolbox.tools:
        rules |= constrained_call_rules(spec.syntax, toolbox)
    answers: list[str] = [name for name in ("calls", "alternative", "text", "answer") if name in rules]
    return rules | start_rules(answers, spec.thinking, allows_text, spec.drops_space)


def value_rules(toolbox: Toolbox, answer_schema: Schema | None) -> Rules:
    """A rule for each tool's arguments, and one for the answer."""
    values = {}
    for number, tool in enumerate(toolbox.tools):
        schemas = arguments_schemas(tool, toolbox.required)
        values[f"arguments{number}"] = JsonValue(f"the tool {tool.name!r}", Subject.TOOLS, schemas)
    if answer_schema is not None:
        values["answer"] = JsonValue(
            "the answer", Subject.SCHEMA, list(candidates(answer_schema, exact=True))
        )

    bodies = {name: [f"%json {json.dumps(each)}" for each in value.schemas] for name, value in values.items()}
    verdicts = first_that_compile([[f"start: {body}" for body in own] for own in bodies.values()])
    rules = {}
    for (name, value), verdict in zip(values.items(), verdicts, strict=True):
        if isinstance(verdict, str):
            raise refusal(value.description, value.subject, verdict)
        rules[name] = bodies[name][verdict]
    return rules


def arguments_schemas(tool: Tool, required: bool) -> list[Schema]:
    schema = {"type": "object", **(tool.parameters or {"properties": {}})}
    if schema["type"] != "object":
        raise InvalidInput(f"The parameters of the tool {tool.name!r} must be of type object.", Subject.TOOLS)
    if schema.get("properties") == {} and not schema.get("required"):
        schema = {"additionalProperties": False} | schema
    # A UI offers dozens of tools unasked, and one odd schema among them should not end the chat.
    last_resort = [] if tool.strict or required else list(candidates({"type": "object"}, exact=True))
    return [*candidates(schema, exact=tool.strict), *last_resort]


def refusal(description: str, subject: Subject, cause: str) -> InvalidInput:
    message = f"The schema of {description} cannot be enforced: {cause}. Correct or simplify it."
    return InvalidInput(message, subject, code="invalid_json_schema")
