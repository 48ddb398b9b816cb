"""Each family, built small by transformers, against transformers."""

import json

import pytest
import torch

from tests.support.families import CASES, expected_logits, model_of
from tests.support.models import (
    all_logits,
    engine_for,
    mean_kl,
    random_tokens,
    save_model,
)

NEW_SPELLINGS = {"rope_parameters", "layer_types", "no_rope_layers", "per_layer_config"}


@pytest.mark.parametrize("case", CASES)
def test_logits_match_transformers(tmp_path, case):
    model, tokens = model_of(case), random_tokens(300)
    expected = expected_logits(model, tokens)
    save_model(tmp_path, model, max_shard_size="100KB")
    engine = engine_for(tmp_path)
    assert engine.model.runs_on.startswith("native")
    print(case, mean_kl(expected, all_logits(engine, tokens)))

    new = json.loads((tmp_path / "config.json").read_text())
    old = {key: new[key] for key in new.keys() - NEW_SPELLINGS} | CASES[case][1]
    for config, chunk in ((new, 200), (old, 299)):
        (tmp_path / "config.json").write_text(json.dumps(config))
        exact = all_logits(engine_for(tmp_path, precision="float32"), tokens, chunk)
        torch.testing.assert_close(exact, expected, atol=3e-4, rtol=0)
