"""Splits a reply's reasoning from its answer, as the text arrives in pieces."""

from typing import Literal

from engine.request import Grammar, Thinking
from engine.text.early_calls import EarlyCalls
from engine.text.stops import possible_start

State = Literal["undecided", "thinking", "before_answer", "answer"]


class ThinkingSplitter:
    """Only a block at the very start is reasoning. The whitespace around its text belongs to neither part."""

    def __init__(self, thinking: Thinking, grammar: Grammar | None = None) -> None:
        self.early_calls = EarlyCalls.of(thinking, grammar)  # None once the answer has begun
        self.has_thought = self.has_dropped_marker = thinking.is_open
        self.is_done = False  # all further text is the answer, as it stands
        self._markers = thinking
        self._state: State = "thinking" if thinking.is_open else "undecided"
        self._held = ""
        self._skips_whitespace = thinking.is_open  # the current part has had no text yet

    @property
    def thinking(self) -> bool:
        return self._state == "thinking"

    def push(self, piece: str, last: bool = False, is_cut_short: bool = False) -> tuple[str, str]:
        """Returns the reasoning and the answer that are now certain."""
        text, self._held = self._held + piece, ""
        reasoning = ""
        if self._state == "undecided":
            text = self._look_for_opening(text, last)
        if self._state == "thinking":
            reasoning, text = self._look_for_closing(text, last)
        if self._state == "before_answer":
            text = self._look_for_answer_opening(text, last)
        if self._state == "answer" and self._markers.answer_close_marker:
            text = self._without_answer_closing(text, last)
        answer = self._without_leading_whitespace(text)
        if calls := self.early_calls:
            reasoning = calls.push(reasoning)
            if last and not is_cut_short and not answer and calls.is_whole_answer:
                answer = calls.take().lstrip()
            if answer or last:
                reasoning += calls.take()
                self.early_calls = None
        self.is_done = self._state == "answer" and bool(answer) and not self._markers.answer_close_marker
        return reasoning, answer

    def _look_for_opening(self, text: str, last: bool) -> str:
        start = text.lstrip()
        if start.startswith(self._markers.open_marker):
            self._state = "thinking"
            self.has_thought = self.has_dropped_marker = self._skips_whitespace = True
            return start.removeprefix(self._markers.open_marker)
        if self._markers.open_marker.startswith(start) and not last:
            self._held = text
            return ""
        self._state = "before_answer"
        return text

    def _look_for_closing(self, text: str, last: bool) -> tuple[str, str]:
        reasoning, marker, rest = text.partition(self._markers.close_marker)
        if marker or last:
            reasoning = self._without_leading_whitespace(reasoning.rstrip())
            self._state = "before_answer"
            self._skips_whitespace = True
            return reasoning, rest
        # The end is held back if it may be the start of the marker, or whitespace before it.
        certain = reasoning[: possible_start(reasoning, self._markers.close_marker)].rstrip()
        self._held = reasoning[len(certain) :]
        return self._without_leading_whitespace(certain), ""

    def _look_for_answer_opening(self, text: str, last: bool) -> str:
        start = text.lstrip()
        for marker in self._markers.answer_open_markers:
            if start.startswith(marker):
                self._state = "answer"
                self.has_dropped_marker = True
                return start.removeprefix(marker)
            if marker.startswith(start) and not last:
                self._held = text
                return ""
        self._state = "answer"
        return text

    def _without_answer_closing(self, text: str, last: bool) -> str:
        """The marker is dropped only at the very end. Elsewhere it may lead to a tool call."""
        marker = self._markers.answer_close_marker
        if last:
            return text.removesuffix(marker)
        certain = text.removesuffix(marker) if text.endswith(marker) else text[: possible_start(text, marker)]
        self._held = text[len(certain) :]
        return certain

    def _without_leading_whitespace(self, text: str) -> str:
        if self._skips_whitespace:
            text = text.lstrip()
            self._skips_whitespace = not text
        return text
