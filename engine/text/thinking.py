"""Splits a reply's reasoning from its answer, as the text arrives in pieces."""

from typing import Literal

from llguidance import LLMatcher

from engine.request import Grammar, Thinking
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


class EarlyCalls:
    """Holds reasoning back from the start of a call, for as long as it would be a valid answer.

    Some models, such as Qwen3.5, write their calls before they close the reasoning.
    Only the reply's end can tell a call that is meant from one that is mulled over. So the grammar does not
    constrain it, and a copy of the matcher only checks it.
    """

    def __init__(self, thinking: Thinking, grammar: Grammar) -> None:
        assert thinking.call_start
        self.has_begun = False  # the reasoning has had a call's start, valid or not
        self._call_start = thinking.call_start
        self._grammar = grammar
        self._empty_block = ("" if thinking.is_open else thinking.open_marker) + thinking.close_marker
        self._held = ""
        self._matcher: LLMatcher | None = None  # it has read all that is held

    @staticmethod
    def of(thinking: Thinking, grammar: Grammar | None) -> "EarlyCalls | None":
        return EarlyCalls(thinking, grammar) if thinking.call_start and grammar else None

    @property
    def is_whole_answer(self) -> bool:
        return self._matcher is not None and self._matcher.is_accepting()

    def push(self, reasoning: str) -> str:
        """Returns the reasoning that can be no part of the answer."""
        released = ""
        self._held += reasoning
        if self._matcher and not self._reads(reasoning):
            released = self._give_up_call()
        while not self._matcher:
            start = self._call_start.search(self._held, partial=True)
            before = self._held[: start.start()] if start else self._held
            released += self._release(len(before.rstrip()))
            if not start or start.partial:
                break
            self.has_begun = True
            self._matcher = self._grammar.matcher.deep_copy()
            if not (self._reads(self._empty_block) and self._reads(self._held.lstrip())):
                released += self._give_up_call()
        return released

    def take(self) -> str:
        """All that is held back."""
        self._matcher = None
        return self._release(len(self._held))

    def _reads(self, text: str) -> bool:
        assert self._matcher
        tokens = self._grammar.tokens_for(text)
        return not tokens or self._matcher.try_consume_tokens(tokens) == len(tokens)

    def _give_up_call(self) -> str:
        """Release its first character, so that the search goes on to the next call."""
        self._matcher = None
        return self._release(len(self._held) - len(self._held.lstrip()) + 1)

    def _release(self, length: int) -> str:
        released, self._held = self._held[:length], self._held[length:]
        return released
