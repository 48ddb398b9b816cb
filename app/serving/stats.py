"""Counts and times one request's tokens, for its usage, its timings and the metrics alike."""

import time
from dataclasses import dataclass

from app.api.openai.structs import CompletionTokensDetails, PromptTokensDetails, Timings, Usage
from app.serving.metrics import Metrics
from engine import Output, Started


@dataclass
class ChoiceTally:
    first: float
    last: float
    tokens: int = 1


class Tally:
    def __init__(self, metrics: Metrics, arrived: float, prompt_tokens: int) -> None:
        self._metrics = metrics
        self._arrived = arrived
        self._queued = self._started = self._first = self._last = time.perf_counter()
        self._choices: dict[int, ChoiceTally] = {}
        self._reasoning: dict[int, int] = {}  # tokens, by choice
        self.prompt_tokens = prompt_tokens
        self.cached_tokens = self.generated_tokens = self._accepted = self._rejected = 0

    def start(self, event: Started) -> None:
        if self._started == self._queued:  # the first of its prompts
            self._started = event.time
            self._metrics.queue.observe(event.time - self._queued)
        self.cached_tokens += event.cached_tokens
        self._metrics.prompt_tokens.inc(event.prompt_tokens)
        self._metrics.cached_tokens.inc(event.cached_tokens)

    def count(self, output: Output) -> None:
        if output.token is None:
            self._first = self._last = output.time
            return
        if not self._choices:
            self._first = output.time
            self._metrics.first_token.observe(output.time - self._arrived)
        self._last = output.time
        self.generated_tokens += 1
        self._reasoning[output.choice] = output.reasoning_tokens
        self._metrics.generated_tokens.inc()
        if output.accepted or output.rejected:
            self._accepted += output.accepted
            self._rejected += output.rejected
            self._metrics.accepted_tokens.inc(output.accepted)
            self._metrics.rejected_tokens.inc(output.rejected)

        if not (choice := self._choices.get(output.choice)):
            self._choices[output.choice] = ChoiceTally(output.time, output.time)
            return
        self._metrics.inter_token.observe(output.time - choice.last)
        choice.last, choice.tokens = output.time, choice.tokens + 1
        if output.finish_reason and choice.last > choice.first:
            self._metrics.speed.observe((choice.tokens - 1) / (choice.last - choice.first))

    def usage(self) -> Usage:
        total = self.prompt_tokens + self.generated_tokens
        return Usage(
            self.prompt_tokens,
            self.generated_tokens,
            total,
            PromptTokensDetails(self.cached_tokens),
            CompletionTokensDetails(sum(self._reasoning.values()), self._accepted, self._rejected),
        )

    def timings(self) -> Timings:
        decoding = self._last - self._first
        after_first = self.generated_tokens - len(self._choices)
        return Timings(
            time_to_first_token_ms=milliseconds(self._first - self._arrived),
            prompt_n=self.prompt_tokens - self.cached_tokens,
            prompt_ms=milliseconds(self._first - self._started),
            cache_n=self.cached_tokens,
            predicted_n=self.generated_tokens,
            predicted_ms=milliseconds(decoding),
            predicted_per_second=round(after_first / decoding, 2) if decoding else 0.0,
        )


def milliseconds(seconds: float) -> float:
    return round(seconds * 1000, 2)
