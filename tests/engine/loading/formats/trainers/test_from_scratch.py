"""LLMs-from-scratch's files. The oracles are transformers' models, saved under the book's names."""

import pytest
import torch

from engine import LoadError
from tests.support.checkpoints import write_tokenizer
from tests.support.models import engine_for, random_model
from tests.support.state_dicts import assert_serves, chat_prompt, notices_of, opened, renamed

GPT_NAMES = {
    "transformer.wte": "tok_emb", "transformer.wpe": "pos_emb", "transformer.ln_f": "final_norm",
    "lm_head": "out_head", "transformer.h": "trf_blocks", "ln_": "norm", "attn.c_proj": "att.out_proj",
    "mlp.c_fc": "ff.layers.0", "mlp.c_proj": "ff.layers.2",
    r"(norm.?)\.weight": r"\1.scale", r"(norm.?)\.bias": r"\1.shift",
}  # fmt: skip
LLAMA_NAMES = {
    "model.embed_tokens": "tok_emb", "model.norm": "final_norm", "lm_head": "out_head",
    "model.layers": "trf_blocks", "input_layernorm": "norm1", "post_attention_layernorm": "norm2",
    "self_attn": "att", "q_proj": "W_query", "k_proj": "W_key", "v_proj": "W_value", "o_proj": "out_proj",
    "mlp.gate_proj": "ff.fc1", "mlp.up_proj": "ff.fc2", "mlp.down_proj": "ff.fc3",
}  # fmt: skip
PREAMBLE = (
    "Below is an instruction that describes a task. "
    "Write a response that appropriately completes the request."
)


def book_gpt(qkv_bias=True, **changes):
    model = random_model("gpt2", max_position_embeddings=64, tie_word_embeddings=False, **changes)
    state = {}
    for name, tensor in model.state_dict().items():
        if "c_attn.bias" in name and not qkv_bias:
            tensor.zero_()
        elif "c_attn" in name:
            for part, piece in zip(("query", "key", "value"), tensor.t().chunk(3), strict=True):
                state[name.replace("attn.c_attn", f"att.W_{part}")] = piece
            state[name.partition("attn")[0] + "att.mask"] = torch.ones(64, 64).triu(1)
        else:
            state[name] = tensor.t() if ".c_" in name else tensor
    return model, renamed(state, GPT_NAMES)


def save(path, content):
    write_tokenizer(path.parent, "json")
    torch.save(content, path)
    return path


@pytest.mark.parametrize("qkv_bias", [False, True])
def test_the_books_gpt_needs_only_its_head_count(tmp_path, qkv_bias):
    model, state = book_gpt(qkv_bias)
    both = save(tmp_path / "model_and_optimizer.pth", {"model_state_dict": state, "optimizer_state_dict": {}})
    assert assert_serves(both, model, "n_heads=6", "drop_rate=0.1").model.context == 64
    with pytest.raises(LoadError, match="--model-config n_heads="):
        engine_for(both)
    assert opened(save(tmp_path / "model.pth", state).parent).files == (tmp_path / "model.pth",)


def test_one_of_gpt2s_sizes_gets_its_head_count_and_start_up_says_so(tmp_path, monkeypatch):
    monkeypatch.setattr("engine.models.families.from_scratch.GPT2_HEADS", {(78, 2): 6})
    model, state = book_gpt()
    assert "assumed: n_heads=6" in notices_of(assert_serves(save(tmp_path / "model.pth", state), model))


def test_chats_are_in_alpacas_format(tmp_path):
    engine = engine_for(save(tmp_path / "gpt2-sft.pth", book_gpt()[1]), model_config=("n_heads=6",))
    assert chat_prompt(engine, user="Hi") == f"{PREAMBLE}\n\n### Instruction:\nHi\n\n### Response:\n"
    assert chat_prompt(engine, system="Rhyme.", user="A", assistant="B", user2="C") == (
        "Rhyme.\n\n### Instruction:\nA\n\n### Response:\nB\n\n### Instruction:\nC\n\n### Response:\n"
    )
    assert engine.model.end_tokens == {engine.model.tokenizer.added["<|endoftext|>"]}


def test_a_classifier_is_refused(tmp_path):
    state = book_gpt()[1] | {"out_head.weight": torch.ones(2, 78), "out_head.bias": torch.ones(2)}
    with pytest.raises(LoadError, match="classifier, with 2 outputs"):
        engine_for(save(tmp_path / "review_classifier.pth", state))


def test_the_books_qwen3_needs_no_flag(tmp_path):
    model = random_model("qwen3", rope_theta=1e6)
    state = renamed(model.state_dict(), LLAMA_NAMES | {r"(norm.?)\.weight": r"\1.scale"})
    assert_serves(save(tmp_path / "qwen3.pth", state), model)


def test_the_books_llama_needs_its_rotary_settings(tmp_path):
    stretch = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    rope = {"rope_type": "llama3", "rope_theta": 500.0, "original_max_position_embeddings": 32, **stretch}
    model = random_model(rope_parameters=rope, rms_norm_eps=1e-5)
    path = save(tmp_path / "llama.pth", renamed(model.state_dict(), LLAMA_NAMES))
    rope_freq = str(stretch | {"original_context_length": 32}).replace("'", '"')
    assert_serves(path, model, "n_heads=6", "rope_base=500", f"rope_freq={rope_freq}")
    with pytest.raises(LoadError, match="--model-config rope_base="):
        engine_for(path, model_config=("n_heads=6",))
