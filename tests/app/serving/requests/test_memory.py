"""Work is sized before it is done, and all requests together stay within one budget."""

import json
import socket
from contextlib import contextmanager

import pytest

from app import limits
from app.errors import ApiError
from app.serving.requests.memory import (
    BYTES_PER_JSON_BYTE,
    BYTES_PER_PROMPT_TOKEN,
    REQUEST_BYTES,
    Allowance,
    MemoryBudget,
)
from tests.support.encoders import save_embedder, save_reranker
from tests.support.models import PROSE, engine_for
from tests.support.puppets import Gate, record_requests
from tests.support.serving import CHAT, eventually, serving, serving_models

MIB = 1 << 20


def bytes_held(client):
    return client.service.memory._held_by_owner.total()


@contextmanager
def upload(client, size):
    """Holds a part of the budget, by sending all of a body but its last byte."""
    head = f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {size + 1}\r\n\r\n"
    with socket.create_connection((client.base_url.host, client.base_url.port)) as link:
        link.sendall(head.encode() + b" " * size)
        # A request that overtook the upload would take the budget, and the upload would be the one refused.
        eventually(lambda: bytes_held(client) >= size * BYTES_PER_JSON_BYTE)
        yield
    eventually(lambda: bytes_held(client) == 0)


@pytest.fixture
def tight(tiny, monkeypatch):
    monkeypatch.setattr(limits, "IN_FLIGHT_BYTES", 16 * MIB)
    with serving(engine_for(tiny)) as client:
        yield client


def test_large_bodies_are_refused_while_others_hold_the_budget_but_small_ones_are_served(tight):
    def large():
        return tight.chat(user="a" * MIB)

    with upload(tight, MIB):
        refused = large()
        assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
        assert tight.reply()
    assert large().status_code == 200
    assert tight.chat(user="a" * 2 * MIB).status_code == 413


def test_one_key_never_takes_the_whole_budget():
    budget = MemoryBudget()
    while budget.take("flood", MIB, is_large=False):
        pass
    assert budget.take("other", MIB, is_large=False)


def test_what_is_reserved_cannot_be_taken_by_another_and_is_not_paid_for_twice():
    budget = MemoryBudget()
    first, second = Allowance(budget, ""), Allowance(budget, "")
    first.reserve(10**12)
    with pytest.raises(ApiError, match="Try again shortly"):
        second.reserve(3 * MIB)
    first.charge(384 * MIB)
    with pytest.raises(ApiError, match="more than 384 MiB"):
        first.charge(1)
    first.release()
    second.charge(384 * MIB)


@pytest.mark.parametrize(
    ("save", "path", "field"),
    [(save_embedder, "/v1/embeddings", "input"), (save_reranker, "/v1/rerank", "documents")],
)
def test_once_its_body_is_read_a_pooling_request_takes_its_memory_in_one_piece(
    tmp_path, monkeypatch, save, path, field
):
    taken, take = [], MemoryBudget.take
    monkeypatch.setattr(MemoryBudget, "take", lambda *args: taken.append(args[2]) or take(*args))
    body = json.dumps({"query": "a", field: [PROSE[start : start + 99] for start in range(200)]})
    with serving_models(save(tmp_path / "model")) as client:
        tokens = client.post(path, content=body).json()["usage"]["prompt_tokens"]
    assert sum(taken[:-1]) == REQUEST_BYTES + len(body) * BYTES_PER_JSON_BYTE
    assert taken[-1] > tokens * BYTES_PER_PROMPT_TOKEN


def test_an_echo_too_large_to_hold_is_refused_before_any_work_and_can_be_streamed(tight):
    body = {"prompt": [5] * 300, "echo": True, "logprobs": 20, "n": 64, "max_tokens": 0}
    refused = tight.post("/v1/completions", json=body)
    assert (refused.status_code, tight.metric("prompt_tokens_total")) == (413, 0)
    assert "'n'" in refused.json()["error"]["message"]
    assert tight.post("/v1/completions", json=body | {"stream": True}).text.endswith("[DONE]\n\n")


@pytest.mark.parametrize("fields", [{"ignore_eos": True}, {"logit_bias": {2: -100}}])
def test_an_unstreamed_reply_cannot_outgrow_the_budget(tight, fields):
    # The engine gets under half of its steps, so it cannot run ahead of a busy event loop.
    gate = Gate(tight.service.models.engines()[0])
    gate.let(400)
    refused = tight.chat(n=16, max_tokens=900, logprobs=True, top_logprobs=20, **fields)
    assert (refused.status_code, refused.json()["error"]["code"]) == (413, "request_too_large")
    assert tight.metric("generated_tokens_total") < 16 * 900 / 2
    gate.let()
    assert tight.reply()


def test_only_the_end_of_a_huge_completion_is_tokenised(tiny, monkeypatch):
    engine = engine_for(tiny)
    tokenizer, requests, lengths = engine.model.tokenizer, record_requests(engine), []
    encode = tokenizer.encode
    monkeypatch.setattr(tokenizer, "encode", lambda text: lengths.append(len(text)) or encode(text))
    with serving(engine, overflow="truncate") as client:
        reply = client.post("/v1/completions", json={"prompt": "1. 2. " * 1_000_000, "max_tokens": 1})
    [kept] = requests[0].prompts
    assert sum(lengths) < 500_000
    assert kept[-1000:] == encode("1. 2. " * 1000)[-1000:]
    whole = 1000 * len(encode("1. 2. " * 1000))
    assert int(reply.headers["x-dropped-prompt-tokens"]) == pytest.approx(whole, rel=0.01)
