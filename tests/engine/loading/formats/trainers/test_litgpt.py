"""litgpt's folders. The oracles are transformers' models, saved under litgpt's names."""

import copy
import json

import pytest
import torch
import yaml

from engine import LoadError
from tests.support.models import CHATML, all_logits, byte_level_json, engine_for, mean_kl, random_model
from tests.support.state_dicts import TOKENS, assert_serves, chat_prompt, notices_on_opening, opened, renamed

NAMES = {
    "model.embed_tokens": "transformer.wte", "model.norm": "transformer.ln_f",
    "model.layers": "transformer.h", "input_layernorm": "norm_1", "pre_feedforward_layernorm": "norm_2",
    "post_feedforward_layernorm": "post_mlp_norm", "self_attn": "attn", "o_proj": "proj",
    "gate_proj": "fc_1", "up_proj": "fc_2", "down_proj": "proj", "q_norm": "norm_q", "k_norm": "norm_k",
}  # fmt: skip
CONFIG = {
    "name": "mine", "block_size": 128, "n_layer": 2, "n_embd": 78, "n_head": 6, "n_query_groups": 2,
    "head_size": 22, "norm_eps": 1e-6, "parallel_residual": False, "rotary_percentage": 1.0,
    "rope_base": 10000, "mlp_class_name": "LLaMAMLP", "rope_adjustments": None,
}  # fmt: skip
STRETCH = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 = {"rope_type": "llama3", "rope_theta": 1e4, "original_max_position_embeddings": 32, **STRETCH}
GEMMA = {
    "name": "Gemma-mine", "mlp_class_name": "GemmaMLP", "gelu_approximate": "tanh", "scale_embeddings": True,
    "attention_scores_scalar": 256, "sliding_window_size": 9, "sliding_window_indices": [1, 0],
}  # fmt: skip
WINDOWS = {"sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"]}
# Each is transformers' family, its options, and the same in litgpt's terms.
CASES = {
    "llama3": (
        "llama",
        {"rope_parameters": LLAMA3},
        {"rope_adjustments": STRETCH | {"original_max_seq_len": 32}},
    ),
    "condensed": (
        "llama",
        {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 4.0}},
        {"rope_condense_ratio": 4},
    ),
    "qwen2": ("qwen2", {}, {}),
    "qwen3": ("qwen3", {}, {}),
    "olmo2": ("olmo2", {"rms_norm_eps": 1e-6}, {"norm_qk_type": "olmo2"}),
    "gemma2": (
        "gemma2",
        WINDOWS,
        GEMMA | {"attention_logit_softcapping": 50.0, "final_logit_softcapping": 30.0},
    ),
    "gemma3": (
        "gemma3_text",
        WINDOWS,
        GEMMA | {"rope_base": 1000000, "rope_local_base_freq": 10000.0, "rope_indices": [1, 0]},
    ),
}


def lit_state(model):
    state = copy.deepcopy(model.state_dict())
    for name in [name for name in state if ".q_proj." in name]:
        pieces = [state.pop(name.replace("q_proj", f"{part}_proj")) for part in "qkv"]
        state[name.replace("q_proj", "qkv")] = torch.cat(pieces)
    has_post_norms = any("post_feedforward" in name for name in state)
    second_norm = {"post_attention_layernorm": "post_attention_norm" if has_post_norms else "norm_2"}
    return renamed(state, NAMES | second_norm)


def save(folder, state, file="lit_model.pth", style=None, tokenizer=None, **config):
    folder.mkdir(parents=True, exist_ok=True)
    torch.save(state, folder / file)
    (folder / "model_config.yaml").write_text(yaml.dump(CONFIG | config))
    (folder / "config.json").write_text('{"model_type": "llama", "num_attention_heads": 1}')
    (folder / "tokenizer.json").write_text(byte_level_json())
    settings = {"bos_token": "<|im_start|>", "eos_token": "<|im_end|>", "chat_template": CHATML}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | (tokenizer or {})))
    if style:
        (folder / "prompt_style.yaml").write_text(f"class_path: {style}")
    return folder


@pytest.mark.parametrize("case", CASES)
def test_its_config_gives_each_family(tmp_path, case):
    family, options, config = CASES[case]
    model = random_model(family, **options)
    assert assert_serves(save(tmp_path, lit_state(model), **config), model).model.context == 128


def test_phi_2_has_a_parallel_residual_one_norm_and_a_bias_in_its_head(tmp_path):
    model = random_model("phi", head_dim=20, partial_rotary_factor=0.5, layer_norm_eps=1e-6)
    names = {"model.final_layernorm": "transformer.ln_f", "dense": "proj", "fc1": "fc", "fc2": "proj"}
    config = {"parallel_residual": True, "mlp_class_name": "GptNeoxMLP", "gelu_approximate": "tanh"}
    save(tmp_path, renamed(lit_state(model), names), head_size=20, rotary_percentage=0.5, **config)
    exact = all_logits(assert_serves(tmp_path, model), TOKENS)
    assert mean_kl(exact, all_logits(engine_for(tmp_path), TOKENS)) < 1e-3


def test_the_earlier_layout_of_the_projection(tmp_path):
    model = random_model("qwen2")
    state = lit_state(model)
    for name in [name for name in state if ".qkv." in name]:
        groups = [part.chunk(2) for part in state.pop(name).split([132, 44, 44])]
        state[name.replace("qkv", "attn")] = torch.cat([part[group] for group in (0, 1) for part in groups])
    assert_serves(save(tmp_path, state), model)


@pytest.mark.parametrize(
    "change", [{"rope_interleave": True}, {"n_shared_expert": 1}, {"rope_adjustments": {"beta_fast": 32}}]
)
def test_an_option_that_the_decoder_lacks_is_named(tmp_path, change):
    with pytest.raises(LoadError, match=f"{next(iter(change))}=.*--model-class"):
        engine_for(save(tmp_path, lit_state(random_model()), **change))


def test_a_runs_folder_gives_its_last_whole_step_and_then_its_end(tmp_path):
    state = lit_state(random_model())
    for step in (9, 10, 11):
        save(tmp_path / f"step-{step:06}", {"model": state, "iter_num": 4 * step, "step_count": step})
    (tmp_path / "step-000011/model_config.yaml").unlink()
    assert opened(tmp_path).step == 10
    assert opened(tmp_path).files == (tmp_path / "step-000010/lit_model.pth",)
    assert opened(save(tmp_path / "final", state).parent).files == (tmp_path / "final/lit_model.pth",)


def test_the_style_that_it_was_tuned_with_outranks_the_bases_template(tmp_path):
    state = lit_state(random_model())
    assert chat_prompt(engine_for(save(tmp_path, state)), user="Hi").startswith("<|im_start|>user")
    engine = engine_for(save(tmp_path, state, style="litgpt.prompts.Alpaca"))
    assert (
        chat_prompt(engine, system="Rhyme.", user="Hi") == "Rhyme.\n\n### Instruction:\nHi\n\n### Response:\n"
    )
    engine = engine_for(
        save(tmp_path, state, style="litgpt.prompts.Longform", tokenizer={"add_bos_token": True})
    )
    assert chat_prompt(engine, user="Hi").startswith(
        "<|im_start|>Below is an instruction that describes a task, paired with an input"
    )
    assert "mine.Style is not built in" in notices_on_opening(save(tmp_path, state, style="mine.Style"))[0]


def test_a_lora_is_merged_into_the_base_that_its_run_names(tmp_path):
    model, factors = random_model(), {}
    base = save(tmp_path / "checkpoints/org/base", lit_state(model))

    def adapt(*linears):
        pairs = [
            (torch.randn(4, each.in_features) / 5, torch.randn(each.out_features, 4) / 5) for each in linears
        ]
        for linear, (down, up) in zip(linears, pairs, strict=True):
            linear.register_forward_hook(lambda _, x, y, down=down, up=up: y + x[0] @ down.T @ up.T * 2 / 4)
        return [torch.cat(stack) for stack in zip(*pairs, strict=True)]

    layer = model.model.layers[1]
    adapted = {
        "attn.qkv": (layer.self_attn.q_proj, layer.self_attn.v_proj),
        "mlp.proj": (layer.mlp.down_proj,),
    }
    for name, linears in adapted.items():
        factors[f"transformer.h.1.{name}.lora_A"], factors[f"transformer.h.1.{name}.lora_B"] = adapt(*linears)
    step = save(tmp_path / "out/step-000005", {"model": factors}, file="lit_model.pth.lora")
    run = {"checkpoint_dir": "checkpoints/org/base", "lora_alpha": 2, "lora_query": True, "lora_value": True}
    (step / "hyperparameters.yaml").write_text(yaml.dump(run))
    assert_serves(tmp_path / "out", model)
    assert opened(tmp_path / "out").step == 5

    moved = base.rename(tmp_path / "moved")
    with pytest.raises(LoadError, match="--model-config checkpoint_dir="):
        engine_for(step)
    assert_serves(step, model, f"checkpoint_dir={moved}")


def test_an_adapter_and_a_yaml_file_with_code_are_refused(tmp_path):
    prompts = {"model": {"transformer.h.2.attn.adapter_wte.weight": torch.ones(10, 78)}}
    with pytest.raises(LoadError, match="litgpt's adapters"):
        engine_for(save(tmp_path, prompts, file="lit_model.pth.adapter"))
    save(tmp_path, lit_state(random_model()))
    witness = tmp_path / "witness"
    (tmp_path / "model_config.yaml").write_text(f"name: !!python/object/apply:os.mkdir ['{witness}']")
    with pytest.raises(LoadError, match="not plain YAML"):
        engine_for(tmp_path)
    assert not witness.exists()
