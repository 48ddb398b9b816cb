"""Weights that were saved with no config, or with only part of one."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_model

from engine import LoadError
from tests.support.checkpoints import own_class, save_checkpoint, write_tokenizer
from tests.support.home_made import Config, Llama2c, NanoGpt, SmolGpt
from tests.support.models import engine_for, perturbed, random_model
from tests.support.state_dicts import assert_serves, notices_of, opened

HEADS = "num_attention_heads=6"
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 30}
# Each model, what it has to be told, and the key that is asked for first.
CASES = {
    "nanoGPT": (lambda: NanoGpt(Config()), ["n_head=3"], "n_head"),
    "smolGPT": (lambda: SmolGpt(Config(bias=False)), ["num_heads=3"], "n_head"),
    "llama2.c": (lambda: Llama2c(40, 2, 4, 2, 403, 64), ["n_heads=4"], "n_heads"),
    "gpt2": (lambda: random_model("gpt2"), ["n_head=6"], "n_head"),
    "llama": (lambda: random_model(tie_word_embeddings=True), [HEADS], "num_attention_heads"),
    "llama, biased": (lambda: random_model(attention_bias=True), ["head_dim=22"], "num_attention_heads"),
    "qwen2": (
        lambda: random_model("qwen2", rope_theta=300.0),
        [HEADS, "rope_theta=300"],
        "num_attention_heads",
    ),
    "qwen3": (lambda: random_model("qwen3"), [], None),
    "qwen3_moe": (
        lambda: random_model("qwen3_moe", **EXPERTS),
        ["num_experts_per_tok=2", "norm_topk_prob=false"],
        "num_experts_per_tok",
    ),
    "mistral": (lambda: random_model("mistral", sliding_window=9), [HEADS, "sliding_window=9"], None),
    "phi3": (lambda: random_model("phi3"), [HEADS], "num_attention_heads"),
    "gemma2": (lambda: random_model("gemma2"), [HEADS, "model_type=gemma2"], "model_type"),
}


def save(path, model):
    write_tokenizer(path.parent, "json")
    if path.suffix == ".safetensors":
        save_model(model, path)
    else:
        torch.save(model.state_dict(), path)
    return path


@pytest.fixture
def nanogpt():
    torch.manual_seed(0)
    return perturbed(NanoGpt(Config()))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["weights.pt", "weights.safetensors"])
@pytest.mark.parametrize("case", CASES)
def test_shapes_give_all_but_the_key_that_is_asked_for(tmp_path, case, name):
    build, given, first_missing = CASES[case]
    torch.manual_seed(0)
    model = perturbed(build()) if case in ("nanoGPT", "smolGPT", "llama2.c") else build()
    assert_serves(save(tmp_path / name, model), model, *given)
    if first_missing:
        with pytest.raises(LoadError, match=f"--model-config {first_missing}="):
            engine_for(tmp_path / name)


@pytest.mark.parametrize("name", ["a.pth", "a.ckpt", "a.bin", "pytorch_model.bin", "model.safetensors"])
def test_a_folder_stands_for_its_only_state_dict(tmp_path, nanogpt, name):
    save(tmp_path / name, nanogpt)
    (tmp_path / "train.bin").write_bytes(b"\x80\x00" * 50)
    torch.save(torch.arange(9), tmp_path / "tokens.pt")
    assert_serves(tmp_path, nanogpt, "n_head=3")
    assert opened(tmp_path).files == (tmp_path / name,)


@pytest.mark.parametrize("weights", ["run.pt", "model.safetensors"])
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("config.json", {"n_head": 3, "n_embd": 42, "lr": 0.1}),
        ("params.json", {"num_attention_heads": 3}),
        ("my settings.json", {"model": {"n_heads": 3}, "optimizer": {"eps": 0.1}}),
    ],
)
def test_json_beside_the_weights_is_read(tmp_path, nanogpt, weights, name, content):
    save(tmp_path / weights, nanogpt)
    (tmp_path / name).write_text(json.dumps(content))
    (tmp_path / "losses.json").write_text("[3.1, 2.")
    assert name in notices_of(assert_serves(tmp_path, nanogpt))


def test_the_flag_outranks_the_checkpoint_which_outranks_json(tmp_path, nanogpt):
    (tmp_path / "config.json").write_text('{"n_head": 2, "n_layer": 9}')
    assert_serves(save_checkpoint(tmp_path, nanogpt), nanogpt)
    assert_serves(save_checkpoint(tmp_path, nanogpt, model_args={"n_head": 7}), nanogpt, "n_heads=3")
    assert_serves(save_checkpoint(tmp_path, nanogpt, n_head=3), nanogpt)
    assert_serves(save_checkpoint(tmp_path, nanogpt, gpt_conf=Config()), nanogpt)


def test_json_of_other_weights_is_not_taken_for_these(tmp_path, nanogpt):
    path = save(tmp_path / "small.pt", nanogpt)
    save(tmp_path / "large.pt", nanogpt)
    (tmp_path / "large.json").write_text('{"n_head": 2}')
    with pytest.raises(LoadError, match="--model-config n_head="):
        engine_for(path)
    (tmp_path / "config.json").write_text('{"n_head": 2, "n_layer": 9}')
    with pytest.raises(LoadError, match=r"config\.json, n_layer is 9"):
        engine_for(path)
    (tmp_path / "small.json").write_text('{"n_head": 3}')
    assert_serves(path, nanogpt)


def test_a_lightning_checkpoint_loses_its_wrappers(tmp_path, nanogpt):
    state = {f"model._orig_mod.{name}": tensor for name, tensor in nanogpt.state_dict().items()}
    saved = {"state_dict": state, "hyper_parameters": {"config": Config(), "lr": 0.1}, "global_step": 12}
    write_tokenizer(tmp_path, "json")
    torch.save(saved, tmp_path / "last.ckpt")
    assert_serves(tmp_path, nanogpt)
    assert opened(tmp_path).step == 12


@pytest.mark.parametrize("family", ["granite", "gpt_neox"])
def test_transformers_own_config_serves_a_state_dict_of_any_name(tmp_path, family):
    model = random_model(family, **{"logits_scaling": 3.0} if family == "granite" else {"hidden_size": 96})
    model.config.save_pretrained(tmp_path)
    assert_serves(save(tmp_path / "mine.pt", model), model)
    if family == "granite":
        moved = (tmp_path / "config.json").rename(tmp_path.parent / "elsewhere.json")
        assert_serves(tmp_path / "mine.pt", model, str(moved))


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ("n_haed=3", "sets n_haed, which nanoGPT does not read. Did you mean n_head"),
        ("rope_theta=500", "sets rope_theta, which nanoGPT does not read"),
        ("n_head=4", "n_head=4 does not fit"),
        ("n_head=0", "n_head is not valid"),
        ("n_head=many", "n_head is not valid"),
        ("n_layer=1000000000", "n_layer is 1000000000, but the tensors' shapes give 2"),
        ("activation=mish", "activation should be one of"),
    ],
)
def test_a_key_that_is_wrong_or_unread_is_refused(tmp_path, nanogpt, given, cause):
    with pytest.raises(LoadError, match=cause):
        engine_for(save_checkpoint(tmp_path, nanogpt), model_config=(given,))


def test_start_up_says_what_was_assumed_and_how_to_check(tmp_path, nanogpt):
    said = notices_of(engine_for(save_checkpoint(tmp_path, nanogpt)))
    for fact in ("nanoGPT's", "exact GELU", "LayerNorm", "learned positions", "3 heads of width 14"):
        assert fact in said
    for fact in ("1/sqrt(14)", "activation=gelu, norm_eps=1e-05", "--model-class"):
        assert fact in said


class Relu(NanoGpt):
    def mlp(self, block, x):
        return block.mlp.c_proj(block.mlp.c_fc(x).relu())


def test_another_activation_can_be_given_or_saved(tmp_path):
    model = perturbed(Relu(Config()))
    said = notices_of(assert_serves(save_checkpoint(tmp_path, model), model, "activation=relu"))
    assert "ReLU" in said
    assert "activation=" not in said
    assert_serves(save_checkpoint(tmp_path, model, config=vars(Config()) | {"activation": "ReLU"}), model)


def test_a_classs_own_settings_rank_last_in_its_built_in_reading(tmp_path, nanogpt):
    def heads(path, hints, *given):
        network = opened(path, *given, model_class=own_class("NanoGpt")).network()
        return network.as_built_in(hints).architecture.layers[0].mixer.heads

    bare = save(tmp_path / "bare.pt", nanogpt)
    assert heads(bare, {"num_heads": 7, "dim": -1, "n_layer": 5, "activation": 3}) == 7
    assert heads(bare, {"n_head": 7}, "n_head=2") == 2
    assert heads(save_checkpoint(tmp_path, nanogpt), {"n_head": 7}) == 3
    with pytest.raises(LoadError, match="n_head"):
        heads(bare, {})


def test_the_flag_overrides_a_folders_config(tmp_path, tiny):
    folder = shutil.copytree(tiny, tmp_path / "copy")
    model = random_model(rope_theta=300.0)
    model.load_state_dict(load_file(folder / "model.safetensors"))
    assert_serves(folder, model, "rope_theta=300")
    with pytest.raises(LoadError, match=r"rope_thta, which llama does not read\. Did you mean rope_theta"):
        engine_for(folder, model_config=("rope_thta=300",))
    with pytest.raises(LoadError, match="no layer of this llama slides"):
        engine_for(folder, model_config=("sliding_window=9",))


def test_the_flag_is_refused_where_nothing_reads_it(tmp_path, pytestconfig):
    save(tmp_path / "model.safetensors", model := random_model("gpt_neox", hidden_size=96))
    model.config.save_pretrained(tmp_path)
    gguf = pytestconfig.rootpath / "tests/support/gguf_samples/llama.gguf"
    assert opened(gguf).files == (gguf,)
    for path in (tmp_path, gguf):
        with pytest.raises(LoadError, match="sets rope_theta, which nothing reads"):
            opened(path, "rope_theta=5").network()
