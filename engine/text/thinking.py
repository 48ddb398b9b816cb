"""Parts a reply's thinking from its answer, as the text arrives in pieces."""

from typing import Literal

from engine.text.stops import possible_start

THINK_OPEN, THINK_CLOSE = "<think>", "</think>"


class ThinkingSplitter:
    """Only a block at the very start is thinking. The whitespace around its text belongs to neither."""

    def __init__(self, is_open: bool) -> None:
        self._state: Literal["undecided", "thinking", "answer"] = "thinking" if is_open else "undecided"
        self._held = ""
        self._trims_start = is_open
        self.has_thought = is_open

    @property
    def thinking(self) -> bool:
        return self._state == "thinking"

    def push(self, piece: str, last: bool = False) -> tuple[str, str]:
        """Return the thinking and the answer that are now certain."""
        text, self._held, thought = self._held + piece, "", ""
        if self._state == "undecided":
            if text.lstrip().startswith(THINK_OPEN):
                text = text.lstrip().removeprefix(THINK_OPEN)
                self._state, self._trims_start, self.has_thought = "thinking", True, True
            elif THINK_OPEN.startswith(text.lstrip()) and not last:
                self._held = text
                return "", ""
            else:
                self._state = "answer"
        if self._state == "thinking":
            thought, closed, text = self._trimmed(text).partition(THINK_CLOSE)
            if not closed and not last:
                certain = len(thought[: possible_start(thought, THINK_CLOSE)].rstrip())
                self._held, self._trims_start = thought[certain:], self._trims_start and not certain
                return thought[:certain], ""
            self._state, self._trims_start = "answer", True
        text = self._trimmed(text)
        self._trims_start = self._trims_start and not text
        return thought.rstrip(), text

    def _trimmed(self, text: str) -> str:
        return text.lstrip() if self._trims_start else text
