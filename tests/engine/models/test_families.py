"""Each family, built small by transformers, against transformers."""

import json

import pytest
import torch
import transformers

from engine import LoadError
from tests.support.models import all_logits, engine_for, mean_kl, random_model, random_tokens, save_model

LLAMA3 = {
    "rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
    "original_max_position_embeddings": 128,
}  # fmt: skip
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
LONGROPE = {"type": "longrope", "short_factor": [1 + i / 9 for i in range(11)], "long_factor": [4.0] * 11}
SLIDING = {"sliding_window": 37, "use_sliding_window": True}
GEMMA = {"num_hidden_layers": 3, "sliding_window": 37, "query_pre_attn_scalar": 30}
# These are the spellings from before transformers 5, which saves each in its own.
CASES = {
    "llama": ("llama", {"rope_theta": 500.0}),
    "llama, tied": ("llama", {"tie_word_embeddings": True, "num_key_value_heads": 6, "hidden_act": "gelu"}),
    "llama with biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "llama 3": ("llama", {"rope_theta": 5e4, "rope_scaling": LLAMA3}),
    "llama, linear": ("llama", {"rope_scaling": {"type": "linear", "factor": 3.0}}),
    "llama, dynamic": ("llama", {"rope_scaling": {"type": "dynamic", "factor": 3.0}}),
    "mistral": ("mistral", {"sliding_window": 37}),
    "mistral, no window": ("mistral", {"sliding_window": None}),
    "qwen2, window off": ("qwen2", {"sliding_window": 37, "max_window_layers": 0}),
    "qwen2, windows": ("qwen2", SLIDING | {"max_window_layers": 1}),
    "qwen2, yarn": ("qwen2", {"rope_scaling": YARN}),
    "qwen3": ("qwen3", {"tie_word_embeddings": True}),
    "smollm3": ("smollm3", SLIDING | {"no_rope_layer_interval": 2}),
    "gemma 3": ("gemma3_text", GEMMA | {"sliding_window_pattern": 2, "rope_local_base_freq": 300.0}),
    "gemma 3, scaled": (
        "gemma3_text",
        GEMMA | {"sliding_window_pattern": 3, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    ),
    "phi-3": ("phi3", {"sliding_window": 37, "partial_rotary_factor": 0.75}),
    "phi-3, longrope": (
        "phi3",
        {"hidden_size": 132, "rope_scaling": LONGROPE, "original_max_position_embeddings": 512},
    ),
    "gpt-2": ("gpt2", {}),
    "gpt-2, rescaled": ("gpt2", {"scale_attn_by_inverse_layer_idx": True, "n_inner": 99}),
}


def expected_logits(model, tokens):
    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0]


@pytest.mark.parametrize(("family", "changes"), CASES.values(), ids=CASES)
def test_logits_match_transformers(tmp_path, family, changes):
    model, tokens = random_model(family, **json.loads(json.dumps(changes))), random_tokens(300)
    expected = expected_logits(model, tokens)
    save_model(tmp_path, model, max_shard_size="100KB")
    assert mean_kl(expected, all_logits(engine_for(tmp_path), tokens)) < 1e-3

    new = json.loads((tmp_path / "config.json").read_text())
    old = {
        key: new[key] for key in new.keys() - {"rope_parameters", "layer_types", "no_rope_layers"}
    } | changes
    for config in (new, old):
        (tmp_path / "config.json").write_text(json.dumps(config))
        exact = all_logits(engine_for(tmp_path, precision="float32"), tokens)
        torch.testing.assert_close(exact, expected, atol=3e-4, rtol=0)


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_16_bit_precisions_stay_close(tiny, precision):
    tokens = random_tokens(100)
    expected = all_logits(engine_for(tiny, precision="float32"), tokens)
    assert mean_kl(expected, all_logits(engine_for(tiny, precision=precision), tokens)) < 2e-3


def test_longrope_is_served_only_as_far_as_its_short_factors_hold(tmp_path):
    family, changes = CASES["phi-3, longrope"]
    assert engine_for(save_model(tmp_path, random_model(family, **changes))).model.context == 512


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("gemma2", {"sliding_window": 37}),
        ("gpt_neox", {"rotary_pct": 0.5}),
        ("mamba", {"state_size": 4, "time_step_rank": 3}),
    ],
)
def test_other_architectures_run_through_transformers(tmp_path, family, changes):
    model, tokens = random_model(family, **changes), random_tokens(90)
    engine = engine_for(save_model(tmp_path, model))
    expected = expected_logits(transformers.AutoModelForCausalLM.from_pretrained(tmp_path), tokens)
    torch.testing.assert_close(all_logits(engine, tokens, chunk=41), expected, atol=3e-4, rtol=0)
    assert "slower path" in engine.model.notices[0]


def test_without_transformers_the_way_out_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr("engine.loading.transformers_model.find_spec", lambda _: None)
    with pytest.raises(LoadError, match=r"'gemma2' is not built in\. Install the transformers extra"):
        engine_for(save_model(tmp_path, random_model("gemma2")))
