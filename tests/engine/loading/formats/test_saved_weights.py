"""The ways in which a folder's weights are saved and named."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from engine import LoadError
from tests.support.families import expected_logits
from tests.support.models import all_logits, engine_for, random_model, random_tokens, save_model

TOKENS = random_tokens(20)


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "copy")


def write_shards(folder, stem, suffix, state):
    save = torch.save if suffix == "bin" else save_file
    shard_of = {name: f"{stem}-0000{index % 2 + 1}-of-00002.{suffix}" for index, name in enumerate(state)}
    for shard in set(shard_of.values()):
        save({name: state[name] for name in state if shard_of[name] == shard}, folder / shard)
    (folder / f"{stem}.{suffix}.index.json").write_text(json.dumps({"weight_map": shard_of}))


@pytest.mark.parametrize(
    "name",
    [
        "pytorch_model.bin",
        "pytorch_model.bin.index.json",
        "pytorch_model-00002-of-00002.bin",
        "model.safetensors.index.json",
        "model-00001-of-00002.safetensors",
    ],
)
def test_the_file_that_is_named_is_served_and_not_its_neighbour(folder, tiny, name):
    state = load_file(tiny / "model.safetensors")
    torch.save(state, folder / "pytorch_model.bin")
    write_shards(folder, "pytorch_model", "bin", state)
    write_shards(folder, "model", "safetensors", state)
    save_file({key: tensor * 2 for key, tensor in state.items()}, folder / "model.safetensors")
    assert torch.equal(all_logits(engine_for(folder / name), TOKENS), all_logits(engine_for(tiny), TOKENS))


def test_faults_in_shards_and_state_dicts_are_named(folder):
    write_shards(folder, "pytorch_model", "bin", load_file(folder / "model.safetensors"))
    first = folder / "pytorch_model-00001-of-00002.bin"
    (folder / "pytorch_model-00002-of-00002.bin").unlink()
    with pytest.raises(LoadError, match=r"00002-of-00002\.bin is missing"):
        engine_for(first)
    (folder / "pytorch_model.bin.index.json").unlink()
    with pytest.raises(LoadError, match="one shard of several"):
        engine_for(first)
    torch.save({"step": 1}, folder / "pytorch_model.bin")
    with pytest.raises(LoadError, match="only a state dict"):
        engine_for(folder / "pytorch_model.bin")


def test_end_tokens_under_text_config_count(folder):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"text_config": {"eos_token_id": [7, 8]}}))
    assert engine_for(folder).model.end_tokens == {2, 7, 8}


@pytest.fixture
def gpt_neo(tmp_path):
    model = random_model("gpt_neo", attention_types=[[["global", "local"], 1]], num_layers=2, window_size=8)
    save_model(tmp_path, model)
    state = load_file(tmp_path / "model.safetensors")
    for layer in range(2):
        prefix = f"transformer.h.{layer}.attn.attention"
        state[f"{prefix}.masked_bias"] = torch.tensor(-1e9)
        state[f"{prefix}.bias"] = torch.ones(1, 1, 1024, 1024, dtype=torch.uint8).tril()
    save_file(state, tmp_path / "model.safetensors")
    return model


def test_the_fallback_ignores_old_buffers(gpt_neo, tmp_path):
    logits = all_logits(engine_for(tmp_path), TOKENS)
    torch.testing.assert_close(logits, expected_logits(gpt_neo, TOKENS), atol=3e-4, rtol=0)


@pytest.mark.parametrize(
    ("name", "tensor", "cause"),
    [
        ("transformer.h.0.attn.attention.q_proj.bias", torch.ones(78), "unexpected tensor .*q_proj.bias"),
        ("transformer.h.2.ln_1.weight", torch.ones(78), "unexpected tensor .*h.2.ln_1"),
        ("transformer.ln_f.weight", None, "lack the tensor .*ln_f"),
    ],
)
def test_the_fallback_still_refuses_foreign_and_missing_weights(gpt_neo, tmp_path, name, tensor, cause):
    state = load_file(tmp_path / "model.safetensors") | {name: tensor}
    kept = {key: value.clone() for key, value in state.items() if value is not None}
    save_file(kept, tmp_path / "model.safetensors")
    with pytest.raises(LoadError, match=cause):
        engine_for(tmp_path)
