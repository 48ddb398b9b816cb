"""Writes the grammar for a request's tools and schema, in llguidance's Lark, and keeps the compiled ones."""

import json
from functools import lru_cache
from typing import Literal, NamedTuple

import msgspec
from msgspec import Struct

from app import limits
from app.chat.tools.schemas import Schema, candidates
from app.chat.tools.syntax import CALL, CALL_END, GAP, CallSyntax, from_name, lexemes, pattern, up_to_name
from app.chat.tools.toolbox import Tool, Toolbox
from app.errors import ApiError
from engine import BadGrammar, Grammar, GrammarCompiler, first_that_compile

KEPT = 32
ANYTHING = "(?s:.*)"


class Demands(Struct, frozen=True):
    """All that a grammar depends on, beside the model."""

    toolbox: Toolbox
    schema: Schema | None
    schema_param: str  # where the request has it
    thinking: Literal["none", "may_open", "open"]


class Value(NamedTuple):
    subject: str  # as an error names it
    param: str
    schemas: list[Schema]  # best first


class Grammars:
    def __init__(self, compiler: GrammarCompiler, syntax: CallSyntax, pads_reply: bool) -> None:
        self._compiler, self._syntax, self._pads_reply = compiler, syntax, pads_reply
        self._cached = lru_cache(KEPT)(self._compile)

    def grammar(self, demands: Demands) -> Grammar | None:
        if not demands.toolbox.tools and demands.schema is None:
            return None
        if len(key := msgspec.json.encode(demands)) > limits.SCHEMA_BYTES:
            message = f"The tools and schemas are larger than {limits.SCHEMA_BYTES >> 10} KiB. Send fewer."
            raise ApiError(message, param="tools" if demands.toolbox.tools else demands.schema_param)
        return self._cached(key)

    def _compile(self, key: bytes) -> Grammar:
        demands = msgspec.json.decode(key, type=Demands)
        toolbox, schema = demands.toolbox, None if demands.toolbox.required else demands.schema
        free = schema is None and not toolbox.required
        rules = value_rules(toolbox, schema, demands.schema_param) | (
            call_rules(self._syntax, toolbox, free) if toolbox.tools else {}
        )
        answers = [name for name in ("calls", "bare", "text", "answer") if name in rules]

        opening = f"{GAP}<think>" if demands.thinking == "may_open" else ""
        rules["thought[lazy]"] = rf"/{opening}{ANYTHING}<\x2fthink>/"
        # Text must not swallow the thinking, or a call that is only mulled over would begin.
        rules["TEXT"] = f"/{ANYTHING}/" + (f" & ~/{opening}{ANYTHING}/" if opening else "")
        thought = "thought" if free else f"thought /{GAP}/"
        padding = '" "?' if self._pads_reply and not free else ""
        lead = {"none": padding, "may_open": f"({thought})? {padding}", "open": thought}[demands.thinking]
        rules["start"] = f"{lead} ({' | '.join(answers)})"
        try:
            return self._compiler.compile("\n".join(f"{name}: {body}" for name, body in rules.items()))
        except BadGrammar as error:
            raise refusal(
                "the request", "tools" if toolbox.tools else demands.schema_param, str(error)
            ) from None


def call_rules(syntax: CallSyntax, toolbox: Toolbox, free: bool) -> dict[str, str]:
    """All that comes before a name is one lexeme. With one for each tool, a hundred would stall the lexer."""
    tools, tail = list(enumerate(toolbox.tools)), f"/{pattern(syntax.tail)}/"
    rules = {f"name{number}[lazy]": f"/{from_name(syntax.first, tool.name)}/" for number, tool in tools}
    rules["call"] = " | ".join(f"name{number} /{GAP}/ arguments{number}" for number, _ in tools)
    rules["later"] = f"/{up_to_name(syntax.later)}/ call {tail}"
    if free:
        # Nothing is enforced until a call has got as far as its arguments, so a head may turn out to be text.
        before, again = ("TEXT", "+") if syntax.amid_text else (r"/\s*/", "")
        rules["head[lazy]"] = f"{before} /{up_to_name(syntax.first)}/"
        rules["first"], rules["text"] = f"head{again} call {tail}", f"(head{again})? TEXT"
    else:
        shared, _, rest = syntax.first.partition("NAME")
        calls = (f"{lexemes(f'NAME{rest}', tool.name)} arguments{number}" for number, tool in tools)
        rules["first"] = f"{lexemes(shared)} ({' | '.join(calls)}) {tail}"
    if toolbox.bare:
        rules["bare_head[lazy]"] = rf"/\s*{up_to_name(CALL)}/"
        rules["bare"] = f"bare_head (call /{pattern(CALL_END)}/ | calls | text)"
    # Where each call stands by itself, text may come between calls and after them.
    separate = free and syntax.amid_text and not syntax.end
    more = "" if not toolbox.parallel else "first* text" if separate else "later*"
    return rules | {"calls": f"first {more}" + (f" /{pattern(syntax.end)}/" if syntax.end else "")}


def value_rules(toolbox: Toolbox, schema: Schema | None, param: str) -> dict[str, str]:
    """A rule for each tool's arguments, and one for the answer."""
    wanted = {
        f"arguments{number}": Value(
            f"the tool {tool.name!r}", "tools", arguments_schemas(tool, toolbox.required)
        )
        for number, tool in enumerate(toolbox.tools)
    }
    if schema is not None:
        wanted["answer"] = Value(repr(param), param, list(candidates(schema, exact=True)))
    bodies = [[f"%json {json.dumps(each)}" for each in value.schemas] for value in wanted.values()]
    verdicts = first_that_compile([[f"start: {body}" for body in own] for own in bodies])
    rules = {}
    for (name, value), own, verdict in zip(wanted.items(), bodies, verdicts, strict=True):
        if isinstance(verdict, str):
            raise refusal(value.subject, value.param, verdict)
        rules[name] = own[verdict]
    return rules


def arguments_schemas(tool: Tool, required: bool) -> list[Schema]:
    schema = {"type": "object", **(tool.parameters or {"properties": {}})}
    if schema["type"] != "object":
        raise ApiError(f"The parameters of the tool {tool.name!r} must be of type object.", param="tools")
    if schema.get("properties") == {} and not schema.get("required"):
        schema = {"additionalProperties": False} | schema
    # A UI offers dozens of tools unasked, and one odd schema among them should not end the chat.
    last_resort = [] if tool.strict or required else list(candidates({"type": "object"}, exact=True))
    return [*candidates(schema, exact=tool.strict), *last_resort]


def refusal(subject: str, param: str, cause: str) -> ApiError:
    message = f"The schema of {subject} cannot be enforced: {cause}. Correct or simplify it."
    return ApiError(message, param=param, code="invalid_json_schema")
