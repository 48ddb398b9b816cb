"""Lines that want more room than there is."""

import asyncio

import pytest

from app import limits
from app.batch import dispatch
from app.batch.dispatch import ConcurrencyLimiter
from app.errors import StartupError
from app.serving.models.registry import ModelRegistry
from engine import QueueFull
from tests.support.batches import request, statuses
from tests.support.encoders import save_embedder
from tests.support.models import PROSE, random_model, save_model
from tests.support.serving import user

pytestmark = pytest.mark.slow
MIB = 1 << 20


@pytest.fixture
def posts(monkeypatch):
    """Every attempt's body. A batch that would never end fails instead."""
    bodies, post = [], dispatch.LocalClient.post

    def counted(client, url, body):
        bodies.append(body)
        assert len(bodies) < 500
        return post(client, url, body)

    monkeypatch.setattr(dispatch.LocalClient, "post", counted)
    return bodies


def test_large_lines_take_turns_and_one_that_can_never_fit_fails(batch, posts, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "IN_FLIGHT_BYTES", 8 * MIB)
    passages = [PROSE[start : start + 200] for start in range(2048)]
    lines = [request(number, url="/v1/embeddings", input=passages[:200]) for number in range(30)]
    lines.append(request("huge", url="/v1/embeddings", input=passages))
    results = batch(lines, model=str(save_embedder(tmp_path / "embedder")))
    assert statuses(results) == [200] * 30 + [413]
    assert len(lines) < len(posts) < 3 * len(lines)


def test_replies_that_outgrow_the_budget_together_all_finish(batch, posts, monkeypatch):
    monkeypatch.setattr(limits, "IN_FLIGHT_BYTES", 2 * MIB)
    fields = {"max_tokens": 200, "ignore_eos": True, "logprobs": True, "top_logprobs": 20}
    assert statuses(batch([request(number, **fields) for number in range(12)])) == [200] * 12
    assert 12 < len(posts) < 36


def test_a_line_that_is_refused_even_alone_fails_and_the_next_run_retries_it(batch, posts, monkeypatch):
    def refuse(*_):
        raise QueueFull

    lines = [request("a"), request("b")]
    with monkeypatch.context() as patch:
        patch.setattr(ModelRegistry, "check_room", refuse)
        patch.setattr(dispatch, "RETRY_SECONDS", 0)
        refused = batch(lines)
    assert statuses(refused) == [429, 429]
    assert "even with no other line in flight" in refused[0]["error"]["message"]
    assert statuses(batch(lines)) == [200, 200]


def test_the_limit_falls_to_what_fits_and_rises_again():
    async def peaks():
        limiter, running, seen = ConcurrencyLimiter(8), set(), []

        async def send(number):
            async with limiter.attempt() as attempt:
                running.add(number)
                seen.append(len(running))
                await asyncio.sleep(0)
                attempt.was_refused = number < 8
                running.remove(number)

        await asyncio.gather(*map(send, range(100)))
        return max(seen[:8]), max(seen[8:12]), max(seen[12:])

    assert asyncio.run(peaks()) == (8, 1, 8)


@pytest.mark.parametrize(
    ("less", "more"),
    [
        ({"cache_mb": 1}, {"cache_mb": 64, "memory_mb": 999}),
        ({"context": 64}, {"context": 8192}),
        ({"context": 64}, {}),
        ({"context": 64}, {"context": 64, "overflow": "truncate"}),
    ],
)
def test_lines_that_were_too_long_run_once_there_is_room(batch, tmp_path, less, more):
    model = str(save_model(tmp_path / "model", random_model(max_position_embeddings=8192)))
    long = "word " * 1500
    turns = [*user(long), {"role": "assistant", "content": "Yes"}, *user("And?")]
    lines = [
        request("short"),
        request("chat", turns),
        request("message", url="/v1/messages", messages=turns, max_tokens=1),
    ]
    before = batch(lines, model=model, **less)
    assert statuses(before) == [200, 400, 400]
    after = batch(lines, model=model, **more)
    assert (statuses(after), after[0], len(batch.sent)) == ([200] * 3, before[0], 2)
    assert batch(lines, model=model, **more) == after


@pytest.mark.parametrize("change", [{"context": 128}, {"overflow": "error"}])
def test_results_that_may_have_been_truncated_are_kept_only_for_the_same_window(batch, change):
    flags = {"context": 64, "overflow": "truncate"}
    batch([request("a")], **flags)
    with pytest.raises(StartupError, match="other settings"):
        batch([request("a")], **flags | change)
