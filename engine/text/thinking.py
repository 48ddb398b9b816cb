"""Splits a reply's reasoning from its answer, as the text arrives in pieces."""

from typing import Literal

from engine.text.stops import possible_start

THINK_OPEN, THINK_CLOSE = "<think>", "</think>"


class ThinkingSplitter:
    """Only a block at the very start is reasoning. The whitespace around its text belongs to neither part."""

    def __init__(self, is_open: bool) -> None:
        self.has_thought = is_open
        self._state: Literal["undecided", "thinking", "answer"] = "thinking" if is_open else "undecided"
        self._held = ""
        self._skips_whitespace = is_open  # the current part has had no text yet

    @property
    def thinking(self) -> bool:
        return self._state == "thinking"

    def push(self, piece: str, last: bool = False) -> tuple[str, str]:
        """Returns the reasoning and the answer that are now certain."""
        text, self._held = self._held + piece, ""
        reasoning = ""
        if self._state == "undecided":
            text = self._look_for_opening(text, last)
        if self._state == "thinking":
            reasoning, text = self._look_for_closing(text, last)
        return reasoning, self._without_leading_whitespace(text)

    def _look_for_opening(self, text: str, last: bool) -> str:
        start = text.lstrip()
        if start.startswith(THINK_OPEN):
            self._state = "thinking"
            self.has_thought = self._skips_whitespace = True
            return start.removeprefix(THINK_OPEN)
        if THINK_OPEN.startswith(start) and not last:
            self._held = text
            return ""
        self._state = "answer"
        return text

    def _look_for_closing(self, text: str, last: bool) -> tuple[str, str]:
        reasoning, marker, rest = text.partition(THINK_CLOSE)
        if marker or last:
            reasoning = self._without_leading_whitespace(reasoning.rstrip())
            self._state = "answer"
            self._skips_whitespace = True
            return reasoning, rest
        # The end is held back if it may be the start of the marker, or whitespace before it.
        certain = reasoning[: possible_start(reasoning, THINK_CLOSE)].rstrip()
        self._held = reasoning[len(certain) :]
        return self._without_leading_whitespace(certain), ""

    def _without_leading_whitespace(self, text: str) -> str:
        if self._skips_whitespace:
            text = text.lstrip()
            self._skips_whitespace = not text
        return text
