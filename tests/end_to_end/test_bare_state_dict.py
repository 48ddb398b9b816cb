"""A real model that was saved with no config. Its rope_theta is 100,000, and the usual one is 10,000."""

import shutil

import pytest
import torch
from safetensors.torch import load_file

from engine import LoadError, locate
from tests.support.models import REAL_MODEL, engine_for
from tests.support.state_dicts import notices_of

pytestmark = pytest.mark.slow


def test_its_true_rope_theta_is_named_and_then_accepted(tmp_path):
    folder = locate(REAL_MODEL)
    torch.save(load_file(folder / "model.safetensors"), tmp_path / "model.pt")
    shutil.copy(folder / "tokenizer.json", tmp_path)
    with pytest.raises(LoadError, match="Give --model-config rope_theta=100000,"):
        engine_for(tmp_path, model_config=("n_heads=9",))
    engine = engine_for(tmp_path, model_config=("n_heads=9", "rope_theta=100000"), precision="int8")
    assert "hidden_act=silu" in notices_of(engine)
