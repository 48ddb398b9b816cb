"""Writes calls as a model would: through its template, or in a known syntax if the template writes none."""

import json
import re
from collections.abc import Callable
from functools import cached_property
from typing import Any

from app.chat.dialect.trials import ANSWER, CALL_IDS, NAMES, AdaptedTemplate, arguments_text, assistant
from app.chat.dialect.words import MARKER, common_end, common_start, markers_in
from app.chat.messages import tool_call
from app.chat.reasoning import ReplyMarkers
from engine import any_of

Call = dict[str, Any]  # an entry of a message's `tool_calls`
CallWriter = Callable[[list[Call]], str]
EXAMPLE_CALL = tool_call("a1b2c3d4e", "NAME", {"KEY": "VALUE"})


def trial_calls(*arguments: dict[str, Any]) -> list[Call]:
    return list(map(tool_call, CALL_IDS, NAMES, arguments))


class TemplateWriter:
    """Renders a turn of nothing but calls, and cuts away what the model would not write as part of them."""

    def __init__(self, template: AdaptedTemplate, markers: ReplyMarkers) -> None:
        self._template = template
        self._markers = markers
        self._before_answer, _, after_answer = template.after_question(assistant(ANSWER)).partition(ANSWER)
        self._plain_end = after_answer.strip().removeprefix(markers.answer_close)
        opening, closing = any_of([markers.open, *markers.answer_opens]), re.escape(markers.close)
        # A template may write empty reasoning, or an empty answer, before the calls.
        self._empty_start = re.compile(rf"\s*(?:(?:{opening})?\s*{closing})?\s*")

    def __call__(self, calls: list[Call]) -> str:
        turn = self._turn(calls)
        if ends := markers_in(self._plain_end):
            # A template may go on to open the next turn.
            turn = re.sub(rf"{re.escape(ends[0])}(?:\s*(?:{MARKER}))+$", lambda _: self._plain_end, turn)
        return turn.removesuffix(common_end(turn, self._plain_end) or self.own_end).rstrip()

    @cached_property
    def own_end(self) -> str:
        """The marker that ends a turn of calls, if it is not the one that ends other turns."""
        one, two = self._turn(trial_calls({})), self._turn(trial_calls({}, {}))
        last = next(reversed(markers_in(one)), "")
        belongs_to_call = two.count(last) > one.count(last) or last.replace("/", "") in one[: -len(last)]
        ends_turn = markers_in(self._plain_end) and one.endswith(last) and not belongs_to_call
        return last if ends_turn and not common_end(one, self._plain_end) else ""

    def _turn(self, calls: list[Call]) -> str:
        text = self._template.after_question(assistant(tool_calls=calls))
        if self._markers.answer_opens:
            header = self._template.after_question()
        else:
            header = common_start(self._before_answer, text)
        text = text.removeprefix(header)
        return self._empty_start.sub("", text, count=1).rstrip()


def json_call(call: Call) -> str:
    name = json.dumps(call["function"]["name"], ensure_ascii=False)
    return f'{{"name": {name}, "arguments": {arguments_text(call["function"]["arguments"])}}}'


def python_call(call: Call) -> str:
    function = call["function"]
    pairs = (f"{key}={python_value(value)}" for key, value in function["arguments"].items())
    return f"{function['name']}({', '.join(pairs)})"


def python_value(value: Any) -> str:
    return repr(value) if value is None or isinstance(value, bool) else json.dumps(value, ensure_ascii=False)


def write_hermes(calls: list[Call]) -> str:
    return "\n".join(f"<tool_call>\n{json_call(call)}\n</tool_call>" for call in calls)


def write_granite3(calls: list[Call]) -> str:
    return f"<|tool_call|>[{', '.join(map(json_call, calls))}]"


def write_lfm2(calls: list[Call]) -> str:
    return f"<|tool_call_start|>[{', '.join(map(python_call, calls))}]<|tool_call_end|>"


# Some templates list tools but write no calls. The marker is then in their prompt, or in the vocabulary.
KNOWN_WRITERS: dict[str, CallWriter] = {
    "<|tool_call_start|>": write_lfm2,
    "<|tool_call|>": write_granite3,
    "<tool_call>": write_hermes,
}
