"""Each family, built small by transformers, against transformers."""

import pytest
import torch

from tests.support.models import all_logits, engine_for, mean_kl, random_model, random_tokens, save_model

CASES = {
    "llama": ("llama", {}),
    "llama, tied": ("llama", {"tie_word_embeddings": True, "num_key_value_heads": 6}),
    "llama with biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
}


@pytest.mark.parametrize(("family", "changes"), CASES.values(), ids=CASES)
def test_logits_match_transformers(tmp_path, family, changes):
    model, tokens = random_model(family, **changes), random_tokens(300)
    save_model(tmp_path, model, max_shard_size="100KB")
    with torch.no_grad():
        expected = model(torch.tensor([tokens])).logits[0]
    exact = all_logits(engine_for(tmp_path, precision="float32"), tokens)
    torch.testing.assert_close(exact, expected, atol=2e-4, rtol=0)
    assert mean_kl(expected, all_logits(engine_for(tmp_path), tokens)) < 1e-3


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_16_bit_precisions_stay_close(tiny, precision):
    tokens = random_tokens(100)
    expected = all_logits(engine_for(tiny, precision="float32"), tokens)
    assert mean_kl(expected, all_logits(engine_for(tiny, precision=precision), tokens)) < 2e-3
