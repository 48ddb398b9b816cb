"""A Jinja chat template, sandboxed, with the helpers that templates on the hub expect."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Node
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from app.chat.messages import Message
from app.errors import StartupError


class TemplateRefusal(Exception):
    """The template cannot render these messages."""


class GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training. Here it only renders its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def raise_exception(message: str) -> NoReturn:
    raise TemplateRefusal(message)


def to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Unlike Jinja's own filter, this neither escapes HTML nor sorts keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


class Template:
    def __init__(self, source: str, named_tokens: Mapping[str, str]) -> None:
        self.source = source
        self._named_tokens = named_tokens
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, GenerationTag]
        )
        environment.filters["tojson"] = to_json
        environment.globals["raise_exception"] = raise_exception
        environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
        try:
            self._template = environment.from_string(source)
        except jinja2.TemplateSyntaxError as error:
            raise StartupError(f"Line {error.lineno} of the chat template is not valid: {error}") from None

    def render(self, messages: Sequence[Message], variables: Mapping[str, Any], opens_reply: bool) -> str:
        fixed = {**self._named_tokens, "messages": messages, "add_generation_prompt": opens_reply}
        try:
            return self._template.render({"tools": None, "documents": None, **variables, **fixed})
        except Exception as error:  # a template may do anything with what a request gives it
            raise TemplateRefusal(str(error)) from None
