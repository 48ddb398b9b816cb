"""Reads one choice's outputs as thinking, content, codes and tool calls, for any endpoint's writer."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from app.api.openai.structs import new_id
from app.chat.tools.parser import Arguments, CallParser, CallStart, Piece, Text
from engine import Logprob, Output


class Reasoning(NamedTuple):
    text: str


class Content(NamedTuple):
    text: str
    logprobs: Sequence[Logprob]


class Frame(NamedTuple):
    codes: Sequence[int]


class Call(NamedTuple):
    number: int
    id: str
    name: str


class MoreArguments(NamedTuple):
    number: int
    text: str


Part = Reasoning | Content | Frame | Call | MoreArguments


class ReplyReader:
    def __init__(self, parser: CallParser | None, only_calls: bool, bound: bool) -> None:
        """A `bound` answer is valid only if it is whole."""
        self._parser, self._only_calls, self._bound = parser, only_calls, bound
        self._calls = 0
        self._logprobs: list[Logprob] = []  # of text that the parser holds back
        self.finish_reason: Literal["stop", "length", "tool_calls"] | None = None

    def read(self, output: Output) -> list[Part]:
        parts: list[Part] = [Reasoning(output.reasoning)] if output.reasoning else []
        self._logprobs += output.logprobs
        for piece in self._pieces(output):
            logprobs, self._logprobs = self._logprobs, []
            match piece:
                case Text(text) if not self._only_calls:
                    parts.append(Content(text, logprobs))
                case CallStart(name):
                    parts.append(Call(self._calls, new_id("call"), name))
                    self._calls += 1
                case Arguments(text):
                    parts.append(MoreArguments(self._calls - 1, text))
        if self._parser and self._parser.in_call:
            self._logprobs = []
        if output.codes:
            parts.append(Frame(output.codes))
        if output.finish_reason:
            cut_short = (self._bound and output.met_stop) or (self._parser and self._parser.in_arguments)
            whole = output.finish_reason == "stop" and not cut_short
            self.finish_reason = "length" if not whole else "tool_calls" if self._calls else "stop"
        return parts

    def _pieces(self, output: Output) -> list[Piece]:
        if not self._parser:
            return [Text(output.text)] if output.text else []
        return self._parser.push(output.text) + (self._parser.finish() if output.finish_reason else [])
