"""Engines on one device take turns, and their programs share one pool of threads."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import psutil
import pytest

from engine.core import sharing
from engine.core.sharing import DeviceQueue
from tests.support.models import Reply, all_logits, engine_for, random_tokens
from tests.support.serving import eventually


def test_an_engine_with_long_steps_gets_no_more_time_than_one_with_short_steps(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(sharing, "time", SimpleNamespace(monotonic=lambda: clock.now))
    queue, steps = DeviceQueue(), []

    def run(name, step_seconds):
        while len(steps) < 220:
            queue.take_turn(name)
            steps.append(name)
            clock.now += step_seconds
        queue.leave(name)

    queue.take_turn("starter")
    with ThreadPoolExecutor() as pool:
        pool.submit(run, "long", 0.1)
        pool.submit(run, "short", 0.01)
        eventually(lambda: len(queue._seconds_used) == 3)
        queue.leave("starter")
    assert steps.count("long") == pytest.approx(20, abs=2)


def test_steps_never_overlap(tiny):
    running, seen = [], set()

    def watched(forward):
        def run(spans):
            running.append(forward)
            time.sleep(0.001)
            seen.add(len(running))
            running.remove(forward)
            return forward(spans)

        return run

    with engine_for(tiny) as first, engine_for(tiny) as second:
        for engine in (first, second):
            engine.runner.forward = watched(engine.runner.forward)
        replies = [Reply(each, [5, 6], max_tokens=30, ignore_eos=True, seed=1) for each in (first, second)]
        assert replies[0].tokens() == replies[1].tokens()
    assert seen == {1}


def test_a_hung_step_does_not_stop_another_engine(tiny, monkeypatch):
    monkeypatch.setattr(sharing, "LONGEST_TURN_SECONDS", 0.05)
    entered, released = threading.Event(), threading.Event()
    with engine_for(tiny) as hung, engine_for(tiny) as other:
        forward = hung.runner.forward
        hung.runner.forward = lambda spans: entered.set() or (released.wait(30) and forward(spans))
        held = Reply(hung, [5], max_tokens=2, ignore_eos=True)
        entered.wait(30)
        assert len(Reply(other, [5], max_tokens=20, ignore_eos=True).tokens()) == 20
        released.set()
        assert len(held.tokens()) == 2


def test_programs_share_their_threads_and_may_run_at_once(tiny):
    engines = [engine_for(tiny, threads=5)]
    threads = psutil.Process().num_threads()
    engines += [engine_for(tiny, threads=5) for _ in range(2)]
    assert psutil.Process().num_threads() < threads + 4

    tokens = random_tokens(300)
    alone = all_logits(engines[0], tokens, chunk=10)
    with ThreadPoolExecutor() as pool:
        assert all(each.equal(alone) for each in pool.map(lambda e: all_logits(e, tokens, 10), engines))
