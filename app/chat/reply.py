"""Parses one choice's outputs into reasoning, content, audio and tool calls, for any protocol's writer."""

from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

from app.chat.tools.parse.calls import Arguments, CallParser, CallStart, Text
from app.chat.tools.toolbox import ToolPlan
from app.ids import new_id
from engine import Logprob, Output

FinishReason = Literal["stop", "length", "tool_calls"]


class Reasoning(Struct, frozen=True):
    text: str


class Content(Struct, frozen=True):
    text: str
    logprobs: Sequence[Logprob]


class AudioFrame(Struct, frozen=True):
    codes: Sequence[int]


class Call(Struct, frozen=True):
    number: int  # within the reply
    id: str
    name: str


class MoreArguments(Struct, frozen=True):
    number: int
    text: str


Part = Reasoning | Content | AudioFrame | Call | MoreArguments


class ReplyParser:
    def __init__(self, tools: ToolPlan, is_constrained: bool, hides_reasoning: bool) -> None:
        self.finish_reason: FinishReason | None = None
        self._call_parser = CallParser(tools.syntax, tools.toolbox.tools) if tools.toolbox.tools else None
        self.has_tools = self._call_parser is not None
        self._allows_text = not tools.toolbox.required
        self._is_constrained = is_constrained
        self._hides_reasoning = hides_reasoning
        self._calls = 0
        self._held_logprobs: list[Logprob] = []  # of text that the call parser holds back

    def parse(self, output: Output) -> list[Part]:
        parts: list[Part] = (
            [Reasoning(output.reasoning)] if output.reasoning and not self._hides_reasoning else []
        )
        if self._call_parser:
            parts += self._text_and_calls(self._call_parser, output)
        elif output.text:
            parts.append(Content(output.text, output.logprobs))
        if output.codes:
            parts.append(AudioFrame(output.codes))
        if output.finish_reason:
            self.finish_reason = self._finish_reason(output)
        return parts

    def _text_and_calls(self, parser: CallParser, output: Output) -> list[Part]:
        pieces = parser.push(output.text)
        if output.finish_reason:
            pieces += parser.finish()
        self._held_logprobs += output.logprobs
        parts: list[Part] = []
        for piece in pieces:
            logprobs, self._held_logprobs = self._held_logprobs, []
            match piece:
                case Text(text) if self._allows_text:
                    parts.append(Content(text, logprobs))
                case CallStart(name):
                    parts.append(Call(self._calls, new_id("call"), name))
                    self._calls += 1
                case Arguments(text):
                    parts.append(MoreArguments(self._calls - 1, text))
        if parser.in_call:
            self._held_logprobs = []
        return parts

    def _finish_reason(self, last: Output) -> FinishReason:
        """Clients take `stop` to mean that the JSON is whole, so a reply that was cut short gets `length`."""
        cut_by_stop_string = self._is_constrained and last.met_stop
        cut_in_arguments = self._call_parser is not None and self._call_parser.in_arguments
        if last.finish_reason == "length" or cut_by_stop_string or cut_in_arguments:
            return "length"
        return "tool_calls" if self._calls else "stop"
