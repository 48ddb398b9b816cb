"""Ways to take hold of an engine's runner."""

import math
import threading
from functools import partial

from engine.batch import Batch
from engine.sequence import FIRST_PLACEHOLDER


class Gate:
    """Holds each step back until it is let through."""

    def __init__(self, engine):
        self._forward, engine.runner.forward = engine.runner.forward, self._wait_and_forward
        self._passes = threading.Semaphore(0)

    def let(self, steps=100_000):
        self._passes.release(steps)

    def _wait_and_forward(self, spans):
        assert self._passes.acquire(timeout=30), "the gate was never opened"
        return self._forward(spans)


def served_runner(client):
    """That of the first model, as it is loaded now."""
    return client.service.models.slots[0].current.engine._loop._runner


def hold_steps(client):
    """Returns the event that lets the first model go on. Unlike a `Gate`, it keeps no runner alive."""
    runner, released = served_runner(client), threading.Event()
    forward = runner.forward
    runner.forward = lambda spans: released.wait(30) and forward(spans)
    return released


def record_requests(engine):
    requests, submit = [], engine.submit
    engine.submit = lambda request, listener: requests.append(request) or submit(request, listener)
    return requests


def last_prompt(engine, requests):
    return b"".join(map(engine.model.tokenizer.token_bytes, requests[-1].prompts[0])).decode()


def record_steps(engine):
    steps, forward = [], engine.runner.forward
    engine.runner.forward = lambda spans: steps.append(spans) or forward(spans)
    return steps


def script(engine, text):
    """Make the model lean hard towards this reply, and then towards its end token."""
    tokens = engine.model.tokenizer.encode(text)
    forward = partial(type(engine.runner).forward, engine.runner)

    prompt_lengths = {}

    def leaning(spans):
        logits = forward(spans)
        rows = iter(logits)
        for span in spans:
            end = span.end + 1 - prompt_lengths.setdefault(span.sequence, len(span.sequence.tokens))
            for at in range(end - span.num_sampled, end):
                next(rows)[tokens[at] if at < len(tokens) else min(engine.model.end_tokens)] += 50
        return logits

    engine.runner.forward = leaning
    return engine


class Overlapping:
    """Lends a runner on the CPU what it takes for steps to overlap, and a GPU's way with stale logits."""

    def __init__(self, runner):
        self.placeholders = 0  # that it has filled in
        self._forward, self._fed_back = runner.forward, []
        self._last_logits = None
        runner.can_overlap, runner.forward, runner.feed_back = (
            True,
            self._fill_in_and_forward,
            self._feed_back,
        )

    def _feed_back(self, tokens):
        self._fed_back[: len(tokens)] = tokens.tolist()

    def _fill_in_and_forward(self, spans):
        self.placeholders += sum(span.tokens[-1] <= FIRST_PLACEHOLDER for span in spans)
        if self._last_logits is not None:
            self._last_logits.fill_(math.nan)
        self._last_logits = self._forward(
            Batch([span._replace(tokens=self._filled(span.tokens)) for span in spans])
        )
        return self._last_logits

    def _filled(self, tokens):
        return [token if token >= 0 else self._fed_back[FIRST_PLACEHOLDER - token] for token in tokens]
