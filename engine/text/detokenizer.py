"""Turns a reply's tokens into text that is safe to send: whole characters, and no part of a stop."""

import codecs
from collections import deque
from collections.abc import Sequence

from engine.request import Logprob
from engine.text.stops import StopMatcher
from engine.text.tokenizer import Tokenizer


class Detokenizer:
    """A token's logprob is released with the first of its text, so the two always agree."""

    def __init__(self, tokenizer: Tokenizer, stops: Sequence[str] = (), drops_space: bool = False) -> None:
        self._tokenizer = tokenizer
        self._characters = codecs.getincrementaldecoder("utf-8")("replace")
        self._stops = StopMatcher(stops)
        self._drop_space = drops_space
        self._decoded = self._released = 0  # in characters
        self._logprobs: deque[tuple[int, Logprob]] = deque()  # each with where its text starts

    @property
    def stopped(self) -> bool:
        return self._stops.stopped

    def push(self, token: int, logprob: Logprob | None = None) -> tuple[str, list[Logprob]]:
        if token in self._tokenizer.special:
            return "", []
        spelt = self._tokenizer.token_bytes(token)
        if self._drop_space:
            spelt, self._drop_space = spelt.removeprefix(b" "), False
        if logprob:
            self._logprobs.append((self._decoded, logprob))
        return self._release(self._match(self._characters.decode(spelt)))

    def interrupt(self) -> tuple[str, list[Logprob]]:
        """Something other than text comes next, so what was held back cannot become a stop."""
        return self._release(self._stops.flush())

    def finish(self) -> tuple[str, list[Logprob]]:
        """Release what was held back. An unfinished character becomes U+FFFD."""
        if self.stopped:
            return "", []
        return self._release(self._match(self._characters.decode(b"", final=True)) + self._stops.flush())

    def _match(self, text: str) -> str:
        self._decoded += len(text)
        return self._stops.push(text)

    def _release(self, text: str) -> tuple[str, list[Logprob]]:
        self._released += len(text)
        logprobs = []
        while self._logprobs and self._logprobs[0][0] < self._released:
            logprobs.append(self._logprobs.popleft()[1])
        return text, logprobs
