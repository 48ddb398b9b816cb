"""The other ways in which a built-in family's weights are saved, against transformers."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support.families import CASES, expected_logits, model_of
from tests.support.models import (
    EAGER,
    ODD_SHAPE,
    all_logits,
    engine_for,
    perturbed,
    random_model,
    random_tokens,
    save_model,
)  # fmt: skip

pytestmark = pytest.mark.slow
TOKENS = random_tokens(80)
TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
QWEN_TOWER = {"depth": 1, "hidden_size": 16, "num_heads": 2, "intermediate_size": 8, "out_hidden_size": 78}
THREE_AXES = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [5, 3, 3]}}
WRAPPED = {
    "gemma3": (CASES["gemma 3"], TOWER),
    "gemma4": (CASES["gemma 4"], TOWER | {"num_key_value_heads": 2, "position_embedding_size": 4}),
    "gemma4_unified": (CASES["gemma 4, unified"], None),
    "idefics3": (CASES["llama"], TOWER),
    "lfm2_vl": (CASES["lfm2"], TOWER),
    "lfm3_vl": (CASES["lfm3"], TOWER),
    "llava": (CASES["llama"], TOWER),
    "mistral3": (CASES["ministral 3"], TOWER | {"head_dim": 8}),
    "qwen2_5_vl": (("qwen2_5_vl_text", THREE_AXES | {"hidden_size": 132}), QWEN_TOWER),
    "qwen3_5": (CASES["qwen3.5"], QWEN_TOWER),
    "qwen3_5_moe": (CASES["qwen3.5, experts"], QWEN_TOWER),
    "qwen3_vl": (("qwen3_vl_text", THREE_AXES), QWEN_TOWER),
    "smolvlm": (CASES["llama"], TOWER),
}


def assert_native_and_exact(folder, model):
    assert engine_for(folder).model.runs_on.startswith("native")
    logits = all_logits(engine_for(folder, precision="float32"), TOKENS)
    torch.testing.assert_close(logits, expected_logits(model, TOKENS), atol=3e-4, rtol=0)


def rewrite(folder, change):
    save_file(change(load_file(folder / "model.safetensors")), folder / "model.safetensors", {"format": "pt"})


@pytest.mark.parametrize("wrapper", WRAPPED)
def test_the_text_model_of_a_multimodal_checkpoint(tmp_path, wrapper):
    (family, changes), tower = WRAPPED[wrapper]
    torch.manual_seed(0)
    text = json.loads(json.dumps(ODD_SHAPE | changes | {"model_type": family}))
    config = transformers.AutoConfig.for_model(wrapper, text_config=text, vision_config=tower)
    model = perturbed(transformers.AutoModelForImageTextToText.from_config(config, **EAGER))
    assert_native_and_exact(save_model(tmp_path, model), model)


@pytest.mark.parametrize("case", ["qwen3, experts", "qwen3.5, experts", "lfm3"])
def test_tensors_under_the_names_that_they_have_in_memory(tmp_path, case):
    model = model_of(case)
    assert_native_and_exact(save_model(tmp_path, model, save_original_format=False), model)


def test_tensors_that_the_text_model_never_reads(tmp_path):
    idle = {
        "qwen3.5": {"mtp.fc.weight": torch.ones(3)},
        "gemma 4": {
            f"model.layers.4.self_attn.{name}.weight": torch.ones(3) for name in ("k_proj", "k_norm")
        },
    }
    for case, tensors in idle.items():
        model = model_of(case)
        rewrite(save_model(tmp_path / case, model), tensors.__or__)
        assert_native_and_exact(tmp_path / case, model)


@pytest.mark.parametrize("kept", [["lm_head.weight"], ["lm_head.weight", "model.embed_tokens.weight"]])
def test_tied_tensors_saved_under_either_name_or_both(tmp_path, kept):
    model = random_model(tie_word_embeddings=True)

    def under_names(tensors):
        table = tensors.pop("model.embed_tokens.weight")
        return tensors | {name: table.clone() for name in kept}

    rewrite(save_model(tmp_path, model), under_names)
    assert_native_and_exact(tmp_path, model)


@pytest.mark.parametrize("block", [None, [16, 32]])
def test_weights_in_8_bit_floats(tmp_path, block):
    model = random_model("ministral3", hidden_size=64, intermediate_size=96, head_dim=16)

    def narrowed(tensors):
        for name in [name for name in tensors if name.endswith("_proj.weight")]:
            weight = tensors[name]
            grid = (len(weight) // block[0], weight.shape[1] // block[1]) if block else ()
            tensors[f"{name}_scale_inv"] = (1 + torch.rand(grid)) / 400
            tensors[name] = (weight * 400).to(torch.float8_e4m3fn)
            scales = torch.kron(tensors[f"{name}_scale_inv"], torch.ones(block or weight.shape))
            model.get_parameter(name).data = tensors[name].float() * scales
        return tensors

    rewrite(save_model(tmp_path, model), narrowed)
    config = json.loads((tmp_path / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": block}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert_native_and_exact(tmp_path, model)
