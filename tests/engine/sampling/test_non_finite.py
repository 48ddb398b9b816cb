"""Logits with NaN or infinity are an error that names its cause, on every back end."""

import math

import pytest
import torch

from engine import EngineOptions, Failed, LoadError, Request, Sampling, Started
from engine.loading.runners.plan import float_precision
from tests.support.checkpoints import own_class, save_checkpoint
from tests.support.home_made import Config, NanoGpt
from tests.support.models import Reply, engine_for, random_model, random_tokens, save_model
from tests.support.serving import eventually, serving


def failure_of(reply):
    event = reply.wait().events[-1]
    assert isinstance(event, Failed)
    return event.message


@pytest.mark.parametrize(
    ("family", "precision", "gain", "advice"),
    [
        ("llama", "int8", 1e38, "earlier checkpoint"),
        ("llama", "float32", 1e38, "earlier checkpoint"),
        ("gemma3_text", "float16", 6e4, "--precision"),
        ("gemma2", "float16", 6e4, "--precision"),  # through transformers
    ],
)
def test_finite_weights_that_overflow(tmp_path, family, precision, gain, advice):
    model = random_model(family)
    model.model.layers[0].post_attention_layernorm.weight.data.fill_(gain)
    with serving(engine_for(save_model(tmp_path, model), precision=precision)) as client:
        response = client.chat()
        assert client.get("/health").status_code == 200
    message = response.json()["error"]["message"]
    assert (response.status_code, "not finite" in message, advice in message) == (500, True, True)


def test_nan_weights_are_refused_at_start_up_on_the_fallback_paths(tmp_path):
    own, foreign = NanoGpt(Config()), random_model("gemma2")
    own.transformer.ln_f.weight.data[3] = foreign.model.norm.weight.data[3] = math.nan
    with pytest.raises(LoadError, match=r"ln_f\.weight holds NaN"):
        engine_for(save_checkpoint(tmp_path / "own", own), model_class=own_class("NanoGpt"))
    with pytest.raises(LoadError, match=r"norm\.weight holds NaN"):
        engine_for(save_model(tmp_path / "foreign", foreign))


@pytest.mark.parametrize(
    ("tokens", "value", "fails"),
    [(9, math.nan, True), (9, math.inf, True), (slice(None), -math.inf, True), (9, -math.inf, False)],
)
def test_one_bad_row_fails_alone_and_masking_with_minus_infinity_is_allowed(tiny, tokens, value, fails):
    engine = engine_for(tiny, draft_tokens=0)
    forward = engine.runner.forward

    def spoiling(spans):
        logits = forward(spans)
        for row, span in enumerate(spans):
            if span.sequence.tokens[0] == 6:
                logits[row, tokens] = value
        return logits

    engine.runner.forward = spoiling
    sound, spoilt = (Reply(engine, [first], max_tokens=9, ignore_eos=True) for first in (5, 6))
    with engine:
        assert len(sound.tokens()) == 9
        assert isinstance(spoilt.wait().events[-1], Failed) == fails


def test_a_scored_prompt_is_checked_too(tiny):
    engine, events = engine_for(tiny), []
    forward = engine.runner.forward
    engine.runner.forward = lambda spans: forward(spans).index_fill_(0, torch.tensor([1]), math.nan)
    request = Request(
        prompts=[[5, 6, 7]], sampling=Sampling(max_tokens=0), top_logprobs=0, scores_prompt=True
    )
    with engine:
        engine.submit(request, events.append)
        eventually(lambda: len(events) == 2)
    assert "not finite" in events[1].message


def test_the_blocks_of_a_failed_sequence_poison_no_later_request(tmp_path):
    """In torch's attention, a NaN key also spoils the rows before it in its chunk."""
    model = random_model()
    model.model.embed_tokens.weight.data[1] = 1e6  # infinite in float16
    folder, shared = save_model(tmp_path / "model", model), random_tokens(40)
    options = {"precision": "float16", "cache_dir": str(tmp_path / "cache")}
    with engine_for(folder, **options) as engine:
        assert "not finite" in failure_of(Reply(engine, [*shared, 1, *random_tokens(200)]))
    with engine_for(folder, **options) as engine:
        assert "not finite" in failure_of(Reply(engine, [*shared, 1]))
        reply = Reply(engine, shared, max_tokens=3, ignore_eos=True, logit_bias={1: -100})
        assert len(reply.tokens()) == 3
    assert [event.cached_tokens for event in reply.events if isinstance(event, Started)] == [0]


@pytest.mark.parametrize("device", ["cuda", "mps"])
def test_auto_never_gives_gemma_float16(monkeypatch, device):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: False)
    chosen = [
        float_precision(EngineOptions(), torch.device(device), kind) for kind in ("gemma3_text", "llama")
    ]
    assert chosen == ["float32", "float16"]
