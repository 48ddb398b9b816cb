"""Each of nanochat's networks, against the tests' reference and against transformers."""

import pytest
import torch

from engine import LoadError
from engine.batch import Batch
from tests.support.families import expected_logits, model_of
from tests.support.models import all_logits, engine_for, mean_kl, random_tokens, span_of
from tests.support.nanochat import NEWEST, RELEASES, config_of, random_state, reference_logits, save_run

pytestmark = pytest.mark.slow
TOKENS = random_tokens(560)  # past the widest short window


def assert_matches(run, expected, **options):
    exact = all_logits(engine_for(run, precision="float32", **options), TOKENS[: len(expected)], chunk=173)
    torch.testing.assert_close(exact, expected, atol=3e-4, rtol=0)


@pytest.mark.parametrize("name", RELEASES)
def test_each_release_is_told_by_its_tensors(tmp_path, name):
    release = RELEASES[name]
    expected = reference_logits(random_state(release), config_of(release), release, TOKENS)
    run = save_run(tmp_path, release=release)
    assert_matches(run, expected)
    engine = engine_for(run)
    assert engine.model.runs_on.startswith("native")
    assert mean_kl(expected, all_logits(engine, TOKENS)) < 3e-3


@pytest.mark.parametrize(
    ("changes", "window"),
    [
        ({"n_layer": 1}, 256),
        ({"n_layer": 2, "window_pattern": "S"}, 256),
        ({"n_layer": 4, "window_pattern": "LS", "n_kv_head": 4}, 256),
        ({"n_embd": 24, "n_head": 1, "n_kv_head": 1}, 256),  # the smear's gate reads every channel
        ({"sequence_len": 512}, 128),
        ({"sequence_len": 100}, 128),
        ({"sequence_len": 2048}, 512),
    ],
)
def test_other_shapes(tmp_path, changes, window):
    config = config_of(**changes)
    tokens = TOKENS[: config["sequence_len"]]
    expected = reference_logits(random_state(**changes), config, NEWEST._replace(window=window), tokens)
    run = save_run(tmp_path, **changes)
    assert_matches(run, expected)
    assert mean_kl(expected, all_logits(engine_for(run), tokens)) < 3e-3


@pytest.mark.parametrize(("precision", "limit"), [("int8", 3e-3), ("float32", 1e-6), ("bfloat16", 2e-2)])
def test_prefill_of_the_last_row_and_then_decode(tmp_path, precision, limit):
    tokens, prompt_length, blocks = TOKENS[:270], 250, list(range(17))
    runner = engine_for(save_run(tmp_path), precision=precision).runner
    spans = [span_of(tokens[:prompt_length], 0, blocks, 1)]
    spans += [span_of([tokens[at]], at, blocks, 1) for at in range(prompt_length, len(tokens))]
    for span in spans:
        span.sequence.tokens[:] = tokens
    logits = torch.cat([runner.forward(Batch([span])).clone() for span in spans])
    expected = reference_logits(random_state(), config_of(), NEWEST, tokens)
    assert mean_kl(expected[prompt_length - 1 :], logits) < limit


def test_the_first_release_and_the_reference_match_transformers(tmp_path):
    model = model_of("nanochat")
    renamed = {
        "model.embed_tokens": "transformer.wte", "model.layers": "transformer.h", "self_attn": "attn",
        "q_proj": "c_q", "k_proj": "c_k", "v_proj": "c_v", "o_proj": "c_proj", "fc1": "c_fc", "fc2": "c_proj",
    }  # fmt: skip
    state = {}
    for name, tensor in model.state_dict().items():
        for theirs, own in renamed.items():
            name = name.replace(theirs, own)
        state[name] = tensor
    first, shape = RELEASES["first"], {"n_layer": 2, "n_head": 6, "n_embd": 132}
    expected = expected_logits(model, TOKENS)
    assert_matches(save_run(tmp_path, release=first, state=state, **shape), expected)
    reference = reference_logits(state, config_of(first, **shape), first, TOKENS)
    torch.testing.assert_close(reference, expected, atol=3e-4, rtol=0)


def test_the_cap_that_the_files_do_not_show_is_named_and_can_be_given(tmp_path):
    release = RELEASES["wide gates"]._replace(cap=20)
    run = save_run(tmp_path, release=release)
    assert any("--model-config logit_cap=20" in notice for notice in engine_for(run).model.notices)
    expected = reference_logits(random_state(release), config_of(release), release, TOKENS[:50])
    assert_matches(run, expected, model_config=("logit_cap=20",))


def test_every_constant_can_be_given(tmp_path):
    changed = NEWEST._replace(window=9, gate_scale=1.5, rope_base=500, qk_scale=0.9)
    given = ("short_window=9", "value_gate_scale=1.5", "rope_theta=500", "qk_scale=0.9")
    expected = reference_logits(random_state(), config_of(), changed, TOKENS[:50])
    assert_matches(save_run(tmp_path), expected, model_config=given)


@pytest.mark.parametrize(
    ("name", "shape", "message"),
    [
        ("bigram_lambdas", (5,), "bigram embeddings.*--model-class"),
        ("v0_lambdas", (5,), "ungated value embeddings.*--model-class"),
        ("transformer.h.0.attn.sink", (4,), "unexpected tensor.*attn.sink.*--model-class"),
        ("value_embeds.1.weight", (448, 36), "unexpected tensor.*value_embeds.1"),
        ("smear_gate.weight", (1, 99), "reads 99 channels"),
    ],
)
def test_another_network_is_refused(tmp_path, name, shape, message):
    with pytest.raises(LoadError, match=message):
        engine_for(save_run(tmp_path, state=random_state() | {name: torch.ones(shape)}))


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("n_heads=4", "has no n_heads"),
        ("n_layer=1000000000", "the weights give 5"),
        ("n_embd=64", "the weights give 72"),
        ("n_head=5", "n_head is 5"),
        ("n_head=8", "heads of even width"),
        ("n_head=2", "c_k.weight has the shape"),
        ("window_pattern=SXL", "window_pattern"),
        ("sequence_len=0", "sequence_len"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(tmp_path, given, message):
    with pytest.raises(LoadError, match=message):
        engine_for(save_run(tmp_path), model_config=(given,))
