"""Ways to take hold of an engine's runner."""

import threading


class Gate:
    """Holds each step back until it is let through."""

    def __init__(self, engine):
        self._forward, engine._runner.forward = engine._runner.forward, self._wait_and_forward
        self._passes = threading.Semaphore(0)

    def let(self, steps=100_000):
        self._passes.release(steps)

    def _wait_and_forward(self, spans):
        assert self._passes.acquire(timeout=30), "the gate was never opened"
        return self._forward(spans)


def record_steps(engine):
    steps, forward = [], engine._runner.forward
    engine._runner.forward = lambda spans: steps.append(spans) or forward(spans)
    return steps


def script(engine, text):
    """Make the model lean hard towards this reply, and then towards its end token."""
    tokens = iter([*engine.model.tokenizer.encode(text), *[min(engine.model.end_tokens)] * 1000])
    forward = engine._runner.forward

    def leaning(spans):
        logits = forward(spans)
        if len(logits):
            logits[0, next(tokens)] += 50
        return logits

    engine._runner.forward = leaning
    return engine
