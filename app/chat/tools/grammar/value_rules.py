"""Writes the rules for each tool's arguments and for the answer, and finds which of them can be enforced."""

import json
from typing import NamedTuple

from app.chat.tools.grammar.arguments import ArgumentRules
from app.chat.tools.grammar.frame import Rules
from app.chat.tools.grammar.spellings import nested
from app.chat.tools.grammar.values import SharedRules
from app.chat.tools.schemas import Schema, candidates, with_enforceable_formats
from app.chat.tools.syntax import Json, Notation
from app.chat.tools.toolbox import Tool
from app.errors import InvalidInput, Subject
from engine import first_that_compile

COMBINATORS = {"$ref", "allOf", "anyOf", "oneOf"}


class Owner(NamedTuple):
    """A part of the request that is enforced in full, or else refused."""

    description: str  # as an error names it
    subject: Subject
    code: str = "invalid_json_schema"

    def refusal(self, cause: str) -> InvalidInput:
        message = f"{self.description} cannot be enforced: {cause}. Correct or simplify it."
        return InvalidInput(message, self.subject, self.code)


class Trial(NamedTuple):
    """Grammars that come from the client, best first. This process must not compile them untried."""

    grammars: list[str]
    owner: Owner | None  # if None, the last is known to compile
    # If the first grammar that compiles decides a rule: its name, and its body for each grammar.
    name: str = ""
    bodies: tuple[str, ...] = ()


class ValueRules:
    def __init__(self, notation: Notation) -> None:
        self._notation = notation
        self._shared = SharedRules()
        self._trials: list[Trial] = []
        self._strict_values: dict[str, Owner] = {}

    def add_tool(self, name: str, tool: Tool) -> None:
        parameters = parameters_of(tool)
        root = with_enforceable_formats(parameters) if tool.strict else parameters
        writer = ArgumentRules(self._shared, root, self._notation, tool.strict)
        if tool.input_grammar is not None:
            self._add_text_input(name, tool.name, tool.input_grammar, writer)
        elif not tool.strict:
            self._shared.rules[name] = writer.write()
        else:
            self._add_strict_tool(
                name, Owner(f"The schema of the tool {tool.name!r}", Subject.TOOLS), parameters, writer
            )

    def add_answer(self, name: str, schema: Schema | None, lark: str | None) -> None:
        if schema is not None:
            self._trials.append(
                rule_trial(name, json_bodies(schema), Owner("The schema of the answer", Subject.SCHEMA))
            )
        elif lark is not None:
            owner = Owner("The grammar of the answer", Subject.SCHEMA, "invalid_grammar")
            # One that compiles by itself has no stray brace, so it stays inside its own rule.
            self._trials += [Trial([lark], owner), rule_trial(name, [nested(lark)], owner)]

    def compiled(self) -> Rules:
        rules = self._shared.rules
        trials = self._trials.copy()
        for name, bodies in self._shared.values.items():
            rules[name] = bodies[-1]
            if len(bodies) > 1:  # a value with nothing but a type always compiles
                owner = self._strict_values.get(name)
                trials.append(rule_trial(name, bodies[:1] if owner else bodies, owner))
        for trial, verdict in zip(
            trials, first_that_compile([each.grammars for each in trials]), strict=True
        ):
            if isinstance(verdict, str) and trial.owner:
                raise trial.owner.refusal(verdict)
            if isinstance(verdict, int) and trial.name:
                rules[trial.name] = trial.bodies[verdict]
        return rules

    def _add_strict_tool(self, name: str, owner: Owner, parameters: Schema, writer: ArgumentRules) -> None:
        as_json = rule_trial(name, json_bodies(parameters), owner)
        if isinstance(self._notation, Json):
            self._trials.append(as_json)
            return
        # llguidance still judges the schema, so that what the writer does not know of is refused.
        self._trials.append(Trial(as_json.grammars, owner))
        self._shared.used_values.clear()
        self._shared.rules[name] = writer.write()
        self._strict_values |= dict.fromkeys(self._shared.used_values, owner)
        if writer.passed_over:
            raise owner.refusal(f"this model's syntax for calls cannot hold {writer.passed_over}")

    def _add_text_input(self, name: str, tool_name: str, lark: str, writer: ArgumentRules) -> None:
        owner = Owner(f"The grammar of the tool {tool_name!r}", Subject.TOOLS, "invalid_grammar")
        try:
            self._shared.rules[name] = writer.write_text_input(lark)
        except ValueError as error:
            raise owner.refusal(str(error)) from None
        nested_grammar = self._shared.nested_grammars.pop()
        self._trials += [Trial([lark], owner), Trial([f"start: {nested_grammar}"], owner)]


def rule_trial(name: str, bodies: list[str], owner: Owner | None) -> Trial:
    return Trial([f"start: {name}\n{name}: {body}" for body in bodies], owner, name, tuple(bodies))


def json_bodies(schema: Schema) -> list[str]:
    return [f"%json {json.dumps(candidate)}" for candidate in candidates(schema)]


def parameters_of(tool: Tool) -> Schema:
    schema = {"type": "object", **(tool.parameters or {"properties": {}})}
    declared = schema["type"]
    if "object" not in (declared if isinstance(declared, list) else [declared]):
        raise InvalidInput(f"The parameters of the tool {tool.name!r} must be of type object.", Subject.TOOLS)
    takes_nothing = schema.get("properties") == {} and not schema.get("required")
    if takes_nothing and COMBINATORS.isdisjoint(schema):
        schema = {"additionalProperties": False} | schema
    return schema | {"type": "object"}
