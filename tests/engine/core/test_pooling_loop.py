import queue
import threading

import pytest

from engine import Failed, Pooled, Request
from tests.support.encoders import TEXTS, embed, save_embedder
from tests.support.models import engine_for
from tests.support.serving import eventually


@pytest.fixture
def engine(tmp_path):
    """It is not running yet, so all that a test submits first meets in one step."""
    engine = engine_for(save_embedder(tmp_path))
    engine.steps, forward = [], engine.runner.forward
    engine.runner.forward = lambda spans: engine.steps.append(spans) or forward(spans)
    return engine


def submit(engine, prompts):
    events = queue.Queue()
    job = engine.submit(Request(prompts=prompts), events.put)

    def result():
        while not isinstance(event := events.get(timeout=60), Pooled | Failed):
            pass
        return event

    return job, result


def test_inputs_are_packed_into_steps_without_padding(engine):
    with engine:
        embed(engine, TEXTS[:5] * 40)
    rows = [sum(len(span.tokens) for span in spans) for spans in engine.steps]
    assert sum(rows) == 40 * sum(len(engine.model.framing.whole(text)) for text in TEXTS[:5])
    assert len(rows) < 50


def test_a_short_request_does_not_wait_for_a_long_one_and_a_cancelled_one_stops(engine):
    long, _ = submit(engine, [[5] * 300] * 2000)
    forward = engine.runner.forward
    _, short = submit(engine, [[6, 7]])
    is_answered = threading.Event()
    engine.runner.forward = lambda spans: (len(engine.steps) < 5 or is_answered.wait(30)) and forward(spans)
    with engine:
        assert short().vector
        long.cancel()
        is_answered.set()
        eventually(lambda: engine.stats() == (0, 0, 0, 0))
    assert len(engine.steps) < 10


def test_an_input_that_breaks_a_step_fails_only_its_own_request(engine):
    forward = engine.runner.forward

    def faulty(spans):
        if any(9 in span.tokens for span in spans):
            raise RuntimeError("a fault")
        return forward(spans)

    engine.runner.forward = faulty
    results = [submit(engine, prompts)[1] for prompts in ([[5, 6]], [[9]], [[7, 8]])]
    with engine:
        first, broken, last = (result() for result in results)
        assert isinstance(broken, Failed)
        assert [first.vector, last.vector] == [submit(engine, [ids])[1]().vector for ids in ([5, 6], [7, 8])]
        assert engine.stats() == (0, 0, 0, 0)
