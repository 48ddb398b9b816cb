"""minimind's files. The oracles are transformers' Llama and Qwen3, with experts written out plainly."""

import copy

import jinja2
import pytest
import torch
from torch import nn

from engine import LoadError
from tests.support.models import engine_for, perturbed, random_model, save_model
from tests.support.state_dicts import assert_serves, chat_prompt, notices_of, opened

SHAPE = {"hidden_size": 64, "head_dim": 8, "num_attention_heads": 8, "rope_theta": 1e6}


class Experts(nn.Module):
    def __init__(self, mlp, active, shared):
        super().__init__()
        self.active, self.gate = active, nn.Linear(64, 4, bias=False)
        self.experts = nn.ModuleList(copy.deepcopy(mlp) for _ in range(4))
        self.shared_experts = nn.ModuleList(copy.deepcopy(mlp) for _ in range(shared))

    def forward(self, x):
        logits = self.gate(x)
        least = logits.topk(self.active).values[..., -1:]
        shares = logits.masked_fill(logits < least, -torch.inf).softmax(-1)
        routed = sum(shares[..., [index]] * expert(x) for index, expert in enumerate(self.experts))
        return routed + sum(expert(x) for expert in self.shared_experts)


def minimind(norms_heads=True, active=0, shared=0, **changes):
    if norms_heads:
        model = random_model("qwen3", **SHAPE | {"num_key_value_heads": 4} | changes)
    else:
        model = random_model("llama", **SHAPE | {"rms_norm_eps": 1e-5} | changes)
    for layer in model.model.layers if active else ():
        layer.mlp = perturbed(Experts(layer.mlp, active, shared))
    return model


@pytest.fixture
def out(tmp_path):
    """In a project that has its tokenizer in `model`."""
    save_model(tmp_path / "model", random_model())
    for name in ("config.json", "generation_config.json", "model.safetensors"):
        (tmp_path / "model" / name).unlink()
    (tmp_path / "out").mkdir()
    return tmp_path / "out"


def save(path, content):
    torch.save(content, path)
    return path


@pytest.mark.slow
@pytest.mark.parametrize(
    "kind",
    [
        {},
        {"active": 1},
        {"norms_heads": False},
        {"norms_heads": False, "active": 2, "shared": 1},
        {"norms_heads": False, "active": 2, "shared": 2},
    ],
    ids=str,
)
def test_each_release_needs_no_flag(out, kind):
    model = minimind(**kind)
    name = "full_sft_64_moe" if "active" in kind else "full_sft_64"
    engine = assert_serves(save(out / f"{name}.pth", model.state_dict()), model)
    assert ("num_attention_heads=8" in notices_of(engine)) == ("norms_heads" in kind)
    assert chat_prompt(engine, user="Hi") == "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
    assert engine.model.end_tokens == {2}
    assert opened(out).step is None

    save(out / f"{name}_resume.pth", {"model": model.state_dict(), "optimizer": {}, "epoch": 0, "step": 9})
    assert_serves(out, model)
    assert opened(out).step == 9


def test_the_usual_switch_opens_its_thinking(out):
    (out.parent / "model/chat_template.jinja").write_text(
        "{{ 'think' if open_thinking is true else 'answer' }}"
    )
    source = (
        opened(save(out / "full_sft_64.pth", minimind().state_dict())).vocabulary().conventions.chat_template
    )
    switches = [{}, {"enable_thinking": True}, {"enable_thinking": False}, {"open_thinking": True}]
    assert [jinja2.Template(source).render(each) for each in switches] == ["answer", "think"] * 2


def test_a_renamed_file_is_told_by_its_vocabulary(out):
    model = minimind(vocab_size=6400)
    assert "minimind's" in notices_of(assert_serves(save(out / "mine.pt", model.state_dict()), model))


def test_other_proportions_than_its_own_need_the_head_count(out):
    model = minimind(norms_heads=False, num_key_value_heads=4)
    path = save(out / "full_sft_64.pth", model.state_dict())
    with pytest.raises(LoadError, match="--model-config num_attention_heads="):
        engine_for(path)
    assert_serves(path, model, "num_attention_heads=8")


def test_a_pretrained_model_gets_its_bos_and_yields_to_a_later_stage(out):
    state = minimind().state_dict()
    assert engine_for(save(out / "pretrain_64.pth", state), cache_mb=20).model.tokenizer.start == [1]
    tuned = save(out / "full_sft_64.pth", state)
    assert opened(out).files == (tuned,)
    save(out / "full_sft_96.pth", minimind(hidden_size=96).state_dict())
    with pytest.raises(LoadError, match="several checkpoints"):
        opened(out)


def test_its_lora_is_merged_into_its_base(out):
    model, factors = minimind(), {}
    base = copy.deepcopy(model.state_dict())
    for name, linear in model.named_modules():
        if name.endswith(("q_proj", "o_proj")):
            down, up = torch.randn(3, 64) * 0.2, torch.randn(64, 3) * 0.2
            factors |= {f"{name}.lora.A.weight": down, f"{name}.lora.B.weight": up}
            linear.register_forward_hook(lambda _, x, y, down=down, up=up: y + x[0] @ down.T @ up.T)
    lora = save(out / "lora_medical_64.pth", factors)
    with pytest.raises(LoadError, match=r"base full_sft_64\.pth is not beside it.*from_weight="):
        engine_for(lora)

    save(out / "dpo_64.pth", base)
    assert_serves(lora, model, "from_weight=dpo")
    tuned = (out / "dpo_64.pth").rename(out / "full_sft_64.pth")
    assert_serves(lora, model)
    assert (opened(lora).files, opened(lora).step) == ((lora, tuned), None)
    assert_serves(save(out / "lora_medical_64_resume.pth", {"model": base | factors}), model)

    save(tuned, minimind(hidden_size=96).state_dict())
    with pytest.raises(LoadError, match="LoRA does not fit"):
        engine_for(lora)
