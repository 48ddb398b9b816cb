"""Split GGUF files, and the keys for sampling and for rope scaling."""

import gguf
import pytest
import torch

from engine import LoadError, Sampling
from engine.loading.formats.gguf.file import read_gguf
from tests.support.families import YARN, expected_logits
from tests.support.gguf_files import SHAPE, TYPES, write_gguf
from tests.support.models import all_logits, engine_for, random_model, random_tokens

TOKENS = random_tokens(100)


def split(whole, folder, tensors_each):
    """By the gguf library's own writer. The first part holds only the fields."""
    folder.mkdir(exist_ok=True)
    reader = gguf.GGUFReader(whole)
    writer = gguf.GGUFWriter(
        folder / "m.gguf", "llama", split_max_tensors=tensors_each, small_first_shard=True
    )
    for name, field in reader.fields.items():
        if not name.startswith(("GGUF.", "general.architecture")):
            writer.add_key_value(name, field.contents(), field.types[0])
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return sorted(folder.iterdir())


@pytest.fixture
def whole(tmp_path):
    return write_gguf(tmp_path / "whole.gguf", random_model(**SHAPE), TYPES.Q8_0)


def test_the_header_is_read_as_the_library_reads_it(whole):
    ours, theirs = read_gguf(whole), gguf.GGUFReader(whole)
    fields = {name: field.contents() for name, field in theirs.fields.items() if not name.startswith("GGUF.")}
    assert ours.fields == fields
    for tensor in theirs.tensors:
        expected = gguf.dequantize(tensor.data, tensor.tensor_type)
        assert (ours.tensors[tensor.name].read().numpy() == expected).all()


def test_a_split_file_is_served_by_any_part_or_by_its_folder(whole, tmp_path):
    parts = split(whole, tmp_path / "parts", 12)
    (tmp_path / "parts/mmproj-F16.gguf").touch()
    (tmp_path / "parts/config.json").write_text("{}")
    expected = all_logits(engine_for(whole), TOKENS)
    for path in (parts[0], parts[2], tmp_path / "parts"):
        assert torch.equal(all_logits(engine_for(path), TOKENS), expected)


def test_a_foreign_or_missing_part_is_named(whole, tmp_path):
    parts = split(whole, tmp_path / "parts", 12)
    split(whole, tmp_path / "others", 13)[2].replace(parts[2])
    with pytest.raises(LoadError, match="do not belong together"):
        engine_for(parts[0])
    parts[2].unlink()
    with pytest.raises(LoadError, match=f"{parts[2].name} is missing"):
        engine_for(parts[0])


def test_sampling_defaults(tmp_path):
    keys = {
        "temp": 0.7,
        "top_k": 20,
        "top_p": 0.8,
        "min_p": 0.05,
        "penalty_repeat": 1.1,
        "penalty_last_n": 64,
    }
    fields = {f"general.sampling.{key}": value for key, value in keys.items()}
    model = engine_for(write_gguf(tmp_path / "m.gguf", random_model(**SHAPE), **fields)).model
    assert model.sampling == Sampling(
        temperature=0.7, top_k=20, top_p=0.8, min_p=0.05, repetition_penalty=1.1, repeat_last_n=64
    )


@pytest.mark.parametrize(
    ("scaling", "keys"),
    [
        ({**YARN, "beta_fast": 4.0, "beta_slow": 0.3}, {"yarn_beta_fast": 4.0, "yarn_beta_slow": 0.3}),
        ({**YARN, "attention_factor": 1.5}, {"yarn_attn_factor": 1.5, "yarn_ext_factor": 1.0}),
        ({**YARN, "mscale": 1.0, "mscale_all_dim": 0.5}, {"yarn_log_multiplier": 0.5}),
        ({**YARN, "truncate": False}, {"yarn_truncate": False}),
        ({**YARN, "attention_factor": 1.0}, {"attn_factor": 0.87824886}),
        (YARN, {"yarn_attn_factor": 0.87824886}),
        ({"rope_type": "linear", "factor": 2.0}, {"factor": 2.0}),
    ],
)
def test_rope_scaling_keys_match_transformers(tmp_path, scaling, keys):
    model = random_model("qwen2", **SHAPE, rope_scaling=dict(scaling))
    fields = {f"qwen2.rope.scaling.{key}": value for key, value in keys.items()}
    engine = engine_for(write_gguf(tmp_path / "m.gguf", model, **fields), precision="float32")
    torch.testing.assert_close(all_logits(engine, TOKENS), expected_logits(model, TOKENS), atol=3e-4, rtol=0)


def test_yarn_widens_the_window(tmp_path):
    original = YARN["original_max_position_embeddings"]
    model = random_model("qwen2", **SHAPE, rope_scaling=dict(YARN), max_position_embeddings=original)
    assert engine_for(write_gguf(tmp_path / "m.gguf", model)).model.context == original * YARN["factor"]


@pytest.mark.parametrize("key", ["general.sampling.top_p", "llama.rope.scaling.yarn_ext_factor"])
def test_a_value_that_cannot_be_honoured_is_named(tmp_path, key):
    model = random_model(**SHAPE, rope_scaling=dict(YARN))
    with pytest.raises(LoadError, match=key.removeprefix("llama.")):
        engine_for(write_gguf(tmp_path / "m.gguf", model, **{key: 2.0}))
