"""Ways to take hold of an engine's runner."""

import threading
from functools import partial


class Gate:
    """Holds each step back until it is let through."""

    def __init__(self, engine):
        self._forward, engine._loop.runner.forward = engine._loop.runner.forward, self._wait_and_forward
        self._passes = threading.Semaphore(0)

    def let(self, steps=100_000):
        self._passes.release(steps)

    def _wait_and_forward(self, spans):
        assert self._passes.acquire(timeout=30), "the gate was never opened"
        return self._forward(spans)


def record_steps(engine):
    steps, forward = [], engine._loop.runner.forward
    engine._loop.runner.forward = lambda spans: steps.append(spans) or forward(spans)
    return steps


def script(engine, text):
    """Make the model lean hard towards this reply, and then towards its end token."""
    tokens = engine.model.tokenizer.encode(text)
    forward = partial(type(engine._loop.runner).forward, engine._loop.runner)

    def leaning(spans):
        logits = forward(spans)
        rows = iter(logits)
        for span in spans:
            end = span.start + len(span.tokens) + 1 - len(span.history.prompt)
            for at in range(end - span.sampled, end):
                next(rows)[tokens[at] if at < len(tokens) else min(engine.model.end_tokens)] += 50
        return logits

    engine._loop.runner.forward = leaning
    return engine
