"""The `openai` SDK against the command, serving a real model."""

import asyncio

import openai
import pytest

from tests.support.models import REAL_MODEL
from tests.support.serving import user

FRANCE = {
    "model": REAL_MODEL,
    "messages": user("What is the capital of France?"),
    "temperature": 0,
    "max_tokens": 40,
    "stop": ".",
}


@pytest.fixture
def sdk(real):
    with openai.OpenAI(base_url=f"{real.url}/v1", api_key="unused", _strict_response_validation=True) as sdk:
        yield sdk


def test_a_reply_and_its_stream(sdk):
    reply = sdk.chat.completions.create(**FRANCE, logprobs=True)
    assert "Paris" in reply.choices[0].message.content
    with sdk.chat.completions.stream(**FRANCE, logprobs=True) as stream:
        streamed = stream.get_final_completion().choices[0]
    assert streamed.message.content == reply.choices[0].message.content
    assert streamed.logprobs.content == reply.choices[0].logprobs.content


def test_a_reply_can_be_sent_back_and_is_found_in_the_cache(sdk):
    first = sdk.chat.completions.create(**FRANCE)
    messages = [*FRANCE["messages"], first.choices[0].message, *user("And of Italy?")]
    second = sdk.chat.completions.create(**FRANCE | {"messages": messages})
    assert "Rome" in second.choices[0].message.content
    assert second.usage.prompt_tokens_details.cached_tokens > first.usage.total_tokens - 18


def test_models_and_errors(sdk):
    assert sdk.models.retrieve(REAL_MODEL) == sdk.models.list().data[0]
    with pytest.raises(openai.NotFoundError):
        sdk.models.retrieve("other")
    with pytest.raises(openai.BadRequestError, match="temperature"):
        sdk.chat.completions.create(**FRANCE | {"temperature": 9}, stream=True)


def test_async_streams_at_once_equal_replies_one_by_one(real, sdk):
    requests = [FRANCE | {"temperature": 1, "seed": seed} for seed in range(6)]

    async def stream_all():
        async with openai.AsyncOpenAI(base_url=f"{real.url}/v1", api_key="unused") as client:

            async def stream(request):
                chunks = await client.chat.completions.create(**request, stream=True)
                return "".join([chunk.choices[0].delta.content or "" async for chunk in chunks])

            return await asyncio.gather(*map(stream, requests))

    one_by_one = [sdk.chat.completions.create(**request).choices[0].message.content for request in requests]
    assert asyncio.run(stream_all()) == one_by_one


def test_a_prediction_changes_only_the_usage_and_the_metrics(real, sdk):
    request = FRANCE | {"messages": user("Describe a harbour."), "temperature": 1, "seed": 3, "stop": None}
    text = sdk.chat.completions.create(**request).choices[0].message.content
    before = [real.metric(f"{kind}_draft_tokens_total") for kind in ("accepted", "rejected")]
    prediction = {"type": "content", "content": text[:120] + " But then, all of a sudden, it went wrong."}
    reply = sdk.chat.completions.create(**request, prediction=prediction)
    details = reply.usage.completion_tokens_details
    assert reply.choices[0].message.content == text
    assert details.accepted_prediction_tokens > 15
    assert details.rejected_prediction_tokens > 0
    assert real.metric("accepted_draft_tokens_total") - before[0] == details.accepted_prediction_tokens
    assert real.metric("rejected_draft_tokens_total") - before[1] == details.rejected_prediction_tokens
