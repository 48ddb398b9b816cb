import asyncio

import openai
import pytest

from tests.support.models import engine_for
from tests.support.puppets import Gate
from tests.support.serving import eventually, serving, user


@pytest.mark.slow
def test_a_notebooks_many_small_requests_wait_their_turn(tiny):
    engine = engine_for(tiny)
    gate = Gate(engine)

    async def gather(client, count):
        async with openai.AsyncOpenAI(base_url=f"{client.url}/v1", api_key="a", max_retries=0) as sdk:
            asks = (
                sdk.chat.completions.create(model="tiny", messages=user("Hi"), max_tokens=1)
                for _ in range(count)
            )
            replies = asyncio.gather(*asks)
            await asyncio.to_thread(eventually, lambda: client.metric("requests_waiting") >= count - 64)
            gate.let()
            return await replies

    with serving(engine) as client:
        assert len(asyncio.run(gather(client, 300))) == 300


def test_one_keys_flood_holds_back_no_other_key(tiny):
    engine = engine_for(tiny, max_batch=4, max_queue=8)
    gate = Gate(engine)
    long = {"n": 16, "max_tokens": 900, "ignore_eos": True, "stream": True}
    with serving(engine, api_key=("flood", "other")) as client:
        client.headers["authorization"] = "Bearer flood"
        flood = []
        while not flood or flood[-1].status_code == 200:
            request = client.build_request("POST", "/v1/chat/completions", json=client.body(**long))
            flood.append(client.send(request, stream=True))
        assert flood[-1].status_code == 429
        gate.let(5)
        eventually(lambda: client.metric("generated_tokens_total"))

        client.headers["authorization"] = "Bearer other"
        with client.stream("POST", "/v1/chat/completions", json=client.body(stream=True)) as other:
            gate.let(20)
            assert other.read().endswith(b"[DONE]\n\n")
        for response in flood:
            response.close()
        gate.let()
