"""Turns a reply's tokens into text that is safe to send: whole characters, and no part of a stop."""

import codecs
from collections import deque
from typing import NamedTuple

from engine.request import Logprob, Request
from engine.text.stops import StopMatcher
from engine.text.thinking import ThinkingSplitter
from engine.text.tokenizer import Tokenizer


class Released(NamedTuple):
    reasoning: str = ""
    text: str = ""
    logprobs: tuple[Logprob, ...] = ()

    def then(self, more: "Released") -> "Released":
        return Released(self.reasoning + more.reasoning, self.text + more.text, self.logprobs + more.logprobs)


class Detokenizer:
    """Stops and logprobs are the answer's alone. A logprob is released with the first of its token's text."""

    def __init__(self, tokenizer: Tokenizer, request: Request) -> None:
        self._tokenizer, self._spoken = tokenizer, request.spoken
        self._characters = codecs.getincrementaldecoder("utf-8")("replace")
        self._splitter = ThinkingSplitter(request.thinking.is_open) if request.thinking else None
        self._stops = StopMatcher(request.sampling.stop)
        self._drop_space = request.drops_space
        self._decoded = self._released = 0  # in characters of the answer
        self._logprobs: deque[tuple[int, Logprob]] = deque()  # each with where its text starts
        self._tokens = self.reasoning_tokens = 0

    @property
    def stopped(self) -> bool:
        return self._stops.stopped

    @property
    def thinking(self) -> bool:
        return bool(self._splitter and self._splitter.thinking)

    @property
    def in_mid_character(self) -> bool:
        return bool(self._characters.getstate()[0])

    def push(self, token: int, logprob: Logprob | None = None) -> Released:
        self._tokens += 1
        spelt = b""
        if token not in self._tokenizer.special or token in self._spoken:
            spelt = self._tokenizer.token_bytes(token)
            if self._drop_space:
                spelt, self._drop_space = spelt.removeprefix(b" "), False
            if logprob:
                self._logprobs.append((self._decoded, logprob))
        return self._read(self._characters.decode(spelt))

    def interrupt(self) -> Released:
        """Something other than text comes next, so what was held back cannot become a marker or a stop."""
        released = Released() if self.thinking else self._read("", last=True)
        return released.then(self._release(self._stops.flush()))

    def finish(self) -> Released:
        """Release what was held back. An unfinished character becomes U+FFFD."""
        if self.stopped:
            return Released()
        return self._read(self._characters.decode(b"", final=True), last=True).then(self.interrupt())

    def _read(self, text: str, last: bool = False) -> Released:
        reasoning = ""
        if self._splitter:
            was_thinking, had_thought = self._splitter.thinking, self._splitter.has_thought
            reasoning, text = self._splitter.push(text, last)
            if was_thinking or had_thought != self._splitter.has_thought:
                self.reasoning_tokens = self._tokens
            if self._splitter.has_thought and not self._decoded:
                # Of the tokens so far, only this one can have any of the answer.
                self._logprobs = deque(list(self._logprobs)[-1:] if text else [])
        self._decoded += len(text)
        return self._release(self._stops.push(text), reasoning)

    def _release(self, text: str, reasoning: str = "") -> Released:
        self._released += len(text)
        logprobs = []
        while self._logprobs and self._logprobs[0][0] < self._released:
            logprobs.append(self._logprobs.popleft()[1])
        return Released(reasoning, text, tuple(logprobs))
