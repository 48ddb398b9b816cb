"""Ways to take hold of an engine's runner."""

import threading
from functools import partial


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
            for at in range(end - span.sampled, end):
                next(rows)[tokens[at] if at < len(tokens) else min(engine.model.end_tokens)] += 50
        return logits

    engine.runner.forward = leaning
    return engine
