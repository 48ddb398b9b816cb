"""Compiles the grammar for a request's tools and answer, and caches the recent ones."""

import re
from functools import lru_cache

import msgspec
from msgspec import Struct

from app import limits
from app.chat.reasoning import Block, ReplyMarkers
from app.chat.tools.grammar.frame import (
    Rules,
    constrained_call_rules,
    constrained_start_rules,
    free_start_rules,
    optional_call_rules,
)
from app.chat.tools.grammar.value_rules import Owner, ValueRules
from app.chat.tools.schemas import Schema
from app.chat.tools.syntax import HERMES, CallSyntax
from app.chat.tools.toolbox import Toolbox
from app.errors import InvalidInput, Subject
from engine import BadGrammar, Grammar, GrammarCompiler

CACHED_GRAMMARS = 32
# llguidance reads ahead through all the text that a grammar forces, and bounds that only within one lexeme.
# A client's own rules can force gigabytes, so under them it does not read ahead.
NO_READING_AHEAD = '%llguidance {"no_forcing": true}\n'
ONE_LEXEME = re.compile(r"start: /(?:[^/\\]|\\.)*+/")


class GrammarSpec(Struct, frozen=True):
    """All that a grammar depends on, beside the model."""

    toolbox: Toolbox = Toolbox()
    syntax: CallSyntax = HERMES
    schema: Schema | None = None  # of the answer
    thinking: Block = "none"
    drops_space: bool = False
    markers: ReplyMarkers = ReplyMarkers()
    lark: str | None = None  # the answer's grammar, if it has no schema

    @property
    def constrains_answer(self) -> bool:
        return self.schema is not None or self.lark is not None

    @property
    def has_clients_rules(self) -> bool:
        larks = (self.lark, *(tool.input_grammar for tool in self.toolbox.tools))
        return any(lark and not ONE_LEXEME.fullmatch(lark) for lark in larks)

    @property
    def subject(self) -> Subject:
        """What to blame when the grammar as a whole is at fault."""
        return Subject.TOOLS if self.toolbox.tools else Subject.SCHEMA


class GrammarCache:
    def __init__(self, compiler: GrammarCompiler) -> None:
        self._compiler = compiler
        self._cached = lru_cache(CACHED_GRAMMARS)(self._compile)

    def get(self, spec: GrammarSpec) -> Grammar | None:
        if not spec.toolbox.tools and not spec.constrains_answer:
            return None
        if len(msgspec.json.encode([spec.toolbox.tools, spec.schema, spec.lark])) > limits.SCHEMA_BYTES:
            message = f"The tools and schemas are larger than {limits.SCHEMA_BYTES >> 10} KiB. Send fewer."
            raise InvalidInput(message, spec.subject)
        # A schema is a dict, which cannot be a cache key.
        return self._cached(msgspec.json.encode(spec))

    def _compile(self, encoded_spec: bytes) -> Grammar:
        spec = msgspec.json.decode(encoded_spec, type=GrammarSpec)
        lark = "\n".join(f"{name}: {body}" for name, body in rules_for(spec).items())
        try:
            return self._compiler.compile(NO_READING_AHEAD + lark if spec.has_clients_rules else lark)
        except BadGrammar as error:
            raise Owner("The schema of the request", spec.subject).refusal(str(error)) from None


def rules_for(spec: GrammarSpec) -> Rules:
    toolbox = spec.toolbox
    values = ValueRules(spec.syntax.arguments)
    for number, tool in enumerate(toolbox.tools):
        values.add_tool(f"arguments{number}", tool)
    if not toolbox.required:
        values.add_answer("answer", spec.schema, spec.lark)
    rules = values.compiled()

    allows_text = not toolbox.required and not spec.constrains_answer
    if allows_text:
        rules |= optional_call_rules(spec.syntax, toolbox)
    elif toolbox.tools:
        rules |= constrained_call_rules(spec.syntax.alternative or spec.syntax, toolbox)
    answers: list[str] = [name for name in ("calls", "alternative", "text", "answer") if name in rules]
    if allows_text:
        return rules | free_start_rules(answers, spec.thinking, spec.markers)
    return rules | constrained_start_rules(answers, spec.thinking, spec.markers, spec.drops_space)
