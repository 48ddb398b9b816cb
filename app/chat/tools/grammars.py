"""Compiles the grammar for a request's tools and schema, and caches the recent ones."""

import json
from functools import lru_cache
from typing import NamedTuple

import msgspec
from msgspec import Struct

from app import limits
from app.chat.reasoning import Block
from app.chat.tools.arguments import ArgumentRules
from app.chat.tools.lark import Rules, constrained_call_rules, optional_call_rules, start_rules
from app.chat.tools.schemas import Schema, candidates
from app.chat.tools.syntax import CallSyntax
from app.chat.tools.toolbox import Tool, Toolbox
from app.errors import InvalidInput, Subject
from engine import BadGrammar, Grammar, GrammarCompiler, first_that_compile

CACHED_GRAMMARS = 32
COMBINATORS = {"$ref", "allOf", "anyOf", "oneOf"}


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


class ExactValue(NamedTuple):
    """A strict tool's arguments, or the answer. Its schema is enforced in full, or else refused."""

    description: str  # as an error names it
    subject: Subject
    schema: Schema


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
    exact: dict[str, ExactValue] = {}
    lenient = ArgumentRules()
    for number, tool in enumerate(toolbox.tools):
        parameters = parameters_of(tool)
        if tool.strict:
            exact[f"arguments{number}"] = ExactValue(f"the tool {tool.name!r}", Subject.TOOLS, parameters)
        else:
            lenient.rules[f"arguments{number}"] = lenient.add_tool(parameters)
    if answer_schema is not None:
        exact["answer"] = ExactValue("the answer", Subject.SCHEMA, answer_schema)

    schemas = {name: list(candidates(value.schema)) for name, value in exact.items()} | lenient.values
    bodies = {name: [f"%json {json.dumps(schema)}" for schema in own] for name, own in schemas.items()}
    # A single value with nothing but a type always compiles.
    doubtful = [name for name in bodies if name in exact or len(bodies[name]) > 1]
    verdicts = first_that_compile([[f"start: {body}" for body in bodies[name]] for name in doubtful])
    rules = lenient.rules | {name: own[-1] for name, own in bodies.items()}
    for name, verdict in zip(doubtful, verdicts, strict=True):
        if isinstance(verdict, int):
            rules[name] = bodies[name][verdict]
        elif name in exact:
            raise refusal(exact[name].description, exact[name].subject, verdict)
    return rules


def parameters_of(tool: Tool) -> Schema:
    schema = {"type": "object", **(tool.parameters or {"properties": {}})}
    declared = schema["type"]
    if "object" not in (declared if isinstance(declared, list) else [declared]):
        raise InvalidInput(f"The parameters of the tool {tool.name!r} must be of type object.", Subject.TOOLS)
    takes_nothing = schema.get("properties") == {} and not schema.get("required")
    if takes_nothing and COMBINATORS.isdisjoint(schema):
        schema = {"additionalProperties": False} | schema
    return schema | {"type": "object"}


def refusal(description: str, subject: Subject, cause: str) -> InvalidInput:
    message = f"The schema of {description} cannot be enforced: {cause}. Correct or simplify it."
    return InvalidInput(message, subject, code="invalid_json_schema")
