import asyncio
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from app.serving.requests import generation
from app.serving.requests.generation import OutputBatcher
from tests.support.models import engine_for
from tests.support.puppets import Gate
from tests.support.serving import events_in, read_until, serving


def test_no_call_is_lost_when_threads_race_with_the_rounds(monkeypatch):
    monkeypatch.setattr(generation, "LONGEST_PAUSE_SECONDS", generation.SHORTEST_PAUSE_SECONDS)

    async def count(threads=3, each=3000):
        own, called = generation.batcher_of(asyncio.get_running_loop()), asyncio.Queue()

        def post(name):
            for number in range(each):
                own.call_in_next_round(lambda number=number: called.put_nowait((name, number)))

        for name in range(threads):
            threading.Thread(target=post, args=(name,)).start()
        return [await asyncio.wait_for(called.get(), 30) for _ in range(threads * each)]

    calls = asyncio.run(count())
    assert [number for name, number in calls if name == 1] == list(range(3000))


@pytest.mark.slow
@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/completions"])
def test_many_streams_get_the_chunks_that_one_gets_alone(tiny, path):
    prompt = {"messages": [{"role": "user", "content": "Hi"}]} if "chat" in path else {"prompt": "Hi"}

    def choices(seed, **more):
        body = {"seed": seed, "max_tokens": 60, "ignore_eos": True, "stream": True} | prompt | more
        chunks = events_in(client.post(path, content=json.dumps(body)).text)
        return [choice for chunk in chunks for choice in chunk["choices"] if choice["index"] == 0]

    with serving(engine_for(tiny)) as client, ThreadPoolExecutor(24) as pool:
        together = list(pool.map(choices, range(24)))
        # With two choices, each chunk is made and encoded on its own.
        assert together == [choices(seed, n=2) for seed in range(24)]
    assert min(map(len, together)) > 20


def test_a_first_and_a_last_token_never_wait_for_a_round(tiny, monkeypatch):
    monkeypatch.setattr(generation.OutputBatcher, "call_in_next_round", lambda *_: None)
    engine = engine_for(tiny, draft_tokens=0)
    gate = Gate(engine)
    with serving(engine) as client, client.open_socket(stream=True, ignore_eos=True) as link:
        gate.let(1)
        assert b'finish_reason":"length' not in read_until(link, b'"role":"assistant"')
        gate.let()
        assert b'finish_reason":"length' in read_until(link, b"[DONE]")


def test_an_event_that_comes_after_the_loop_has_closed_is_dropped():
    loop, calls = asyncio.new_event_loop(), []
    loop.close()
    OutputBatcher(loop).call_now(lambda: calls.append("late"))
    assert calls == []
