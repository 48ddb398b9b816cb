"""Finding an adapter, its base and its conventions, and refusing what cannot be honoured."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from engine import LoadError, locate
from tests.support.adapters import edit_config, save_adapter
from tests.support.models import (
    CHATML,
    all_logits,
    byte_level_tokenizer,
    engine_for,
    random_model,
    random_tokens,
    save_model,
)

TOKENS = random_tokens(9)
QUERIES = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.fixture(scope="module")
def original(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapter")
    save_adapter(folder, tiny)
    return folder


@pytest.fixture(scope="module")
def expected(original):
    return all_logits(engine_for(original), TOKENS)


@pytest.fixture
def adapter(original, tmp_path):
    return shutil.copytree(original, tmp_path / "runs" / "tuned")


def logits_of(model, **options):
    return all_logits(engine_for(model, **options), TOKENS)


def rewrite(folder, change):
    save_file(change(load_file(folder / "adapter_model.safetensors")), folder / "adapter_model.safetensors")


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"peft_type": "IA3"}, "peft_type 'IA3'"),
        ({"task_type": "SEQ_CLS"}, "task_type 'SEQ_CLS'"),
        *(({"init_lora_weights": way}, way) for way in ("pissa_niter_4", "olora", "loftq", "corda", "new")),
        ({"alora_invocation_tokens": [4]}, "alora_invocation_tokens"),
        ({"layer_replication": [[0, 1], [0, 2]], "use_qalora": True}, "layer_replication, use_qalora"),
        ({"from_the_future": 0}, "from_the_future"),
        ({"use_dora": True}, "use_dora"),
        ({"r": 4}, "rank 3 in .*config gives 4"),
        ({"r": 0}, r"\$\.r"),
        ({"lora_alpha": float("nan")}, "lora_alpha"),
        ({"rank_pattern": {"(": 3}}, "rank_pattern"),
        ({"base_model_name_or_path": None}, "names no base model.*rushlight serve BASE"),
        ({"base_model_name_or_path": "/gone/model"}, "no file or folder /gone/model.*rushlight serve BASE"),
    ],
)
def test_a_config_is_refused_by_name(adapter, changes, message):
    edit_config(adapter, **changes)
    with pytest.raises(LoadError, match=message):
        engine_for(adapter)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({f"{QUERIES}.lora_B.weight": None}, "lacks a matrix lora_A or lora_B for .*q_proj"),
        ({f"{QUERIES}.lora_B.weight": torch.ones(7, 3)}, r"does not fit .*q_proj.weight.*\[132, 78\]"),
        ({f"{QUERIES}.lora_B.weight": torch.full((132, 3), torch.nan)}, "lora_B.*NaN"),
        ({f"{QUERIES}.lora_B.weight": torch.ones(132, 3, dtype=torch.int8)}, "quantised"),
        ({f"{QUERIES}.lora_B.bias": torch.ones(132)}, "lora_bias"),
        ({f"{QUERIES}.lora_E": torch.ones(3)}, "lora_E, which the base does not have"),
        ({f"{QUERIES}.lora_embedding_B": torch.ones(3, 3)}, "q_proj"),
        ({"base_model.model.score.weight": torch.ones(2, 78)}, "score.weight"),
        ({"base_model.model.lm_head.weight": torch.ones(500, 78)}, "403 tokens in .* but 500 in lm_head"),
        (
            {"base_model.model.lm_head.token_adapter.trainable_tokens_delta": torch.ones(1, 78)},
            "trainable_token",
        ),
    ],
)
@pytest.mark.parametrize("is_alone", [True, False])
def test_a_tensor_is_refused_by_name(tiny, adapter, changes, message, is_alone):
    rewrite(
        adapter, lambda saved: {name: each for name, each in (saved | changes).items() if each is not None}
    )
    with pytest.raises(LoadError, match=message):
        engine_for(adapter) if is_alone else engine_for(tiny, adapter=(str(adapter),))


def test_files_that_are_empty_cut_off_or_missing(tiny, adapter):
    weights = adapter / "adapter_model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-9])
    with pytest.raises(LoadError, match="cut off"):
        engine_for(adapter)
    save_file({}, weights)
    with pytest.raises(LoadError, match="holds no weights"):
        engine_for(adapter)
    (adapter / "adapter_config.json").unlink()
    with pytest.raises(LoadError, match=r"lacks its adapter_config\.json"):
        engine_for(adapter)
    with pytest.raises(LoadError, match="is not a PEFT adapter"):
        engine_for(tiny, adapter=(str(tiny),))


def test_an_adapter_is_no_base(original, adapter):
    edit_config(adapter, base_model_name_or_path=str(original))
    with pytest.raises(LoadError, match="is itself an adapter"):
        engine_for(adapter)


def test_older_and_hand_made_files(adapter, expected):
    state = load_file(adapter / "adapter_model.safetensors")
    (adapter / "adapter_model.safetensors").unlink()
    renamed = {
        f"_orig_mod.{name}".replace(".weight", ".default.weight"): each for name, each in state.items()
    }
    torch.save(renamed, adapter / "adapter_model.bin")
    edit_config(adapter, enable_lora=None, from_the_future=False, lora_dropout=0.5, revision="unsloth")
    assert torch.equal(logits_of(adapter), expected)
    assert engine_for(adapter / "adapter_model.bin").model.name == "tuned"


@pytest.mark.parametrize("declared", ["models/base", "./models/base/", "../../models/base"])
def test_a_relative_base_is_found_from_another_directory(tiny, adapter, expected, tmp_path, declared):
    shutil.copytree(tiny, tmp_path / "models" / "base")
    edit_config(adapter, base_model_name_or_path=declared)
    assert torch.equal(logits_of(adapter), expected)


@pytest.mark.parametrize(
    ("declared", "revision"),
    [
        ("unsloth/tiny", "v1"),
        ("unsloth/tiny-bnb-4bit", "its own"),
        ("unsloth/tiny-unsloth-bnb-4bit", None),
        ("/home/gone/hub/models--unsloth--tiny/snapshots/{sha}", None),
    ],
)
def test_a_base_on_the_hub(hub, tiny, adapter, expected, declared, revision):
    sha = hub.push("unsloth/tiny", contents(tiny), "main" if "4bit" in declared else "v1")
    edit_config(adapter, base_model_name_or_path=declared.format(sha=sha), revision=revision)
    engine = engine_for(adapter)
    assert torch.equal(all_logits(engine, TOKENS), expected)
    assert (engine.model.name, engine.model.base) == ("tuned", "unsloth/tiny")
    assert any("unquantised" in notice for notice in engine.model.notices) == ("4bit" in declared)


def test_an_adapter_on_the_hub_is_downloaded_with_its_base(hub, tiny, adapter, expected, monkeypatch):
    edit_config(adapter, base_model_name_or_path="owner/base")
    hub.push("owner/base", contents(tiny))
    hub.push("owner/tuned", contents(adapter) | {"optimizer.pt": b"large"})
    with pytest.raises(LoadError, match="owner/base is not a PEFT adapter"):
        engine_for(tiny, adapter=("owner/base",))
    assert hub.downloads() == []
    locate("owner/tuned")
    assert "optimizer.pt" not in hub.downloads()

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert torch.equal(logits_of("owner/tuned"), expected)
    engine = engine_for("owner/base", adapter=("owner/tuned",))
    assert [model.name for model in engine.models] == ["owner/base", "owner/tuned"]
    assert not any("trained on" in notice for notice in engine.models[1].notices)


def test_another_base_than_the_declared_one_is_noted(tiny, adapter, tmp_path):
    assert engine_for(tiny, adapter=(str(adapter),)).models[1].notices == ()
    other = shutil.copytree(tiny, tmp_path / "other")
    [notice] = engine_for(other, adapter=(str(adapter),)).models[1].notices
    assert f"trained on {tiny}" in notice


def test_whole_weights_beside_an_adapter_are_not_adapted_again(tiny, adapter, expected):
    shutil.copytree(tiny, adapter, dirs_exist_ok=True)
    engine = engine_for(adapter)
    assert torch.equal(all_logits(engine, TOKENS), logits_of(tiny))
    assert "adapter_config.json" in engine.model.notices[0]
    assert torch.equal(logits_of(adapter / "adapter_config.json"), expected)


def test_a_trainers_folder_stands_for_its_newest_finished_step(original, tmp_path):
    for step in (90, 100, 110):
        folder = shutil.copytree(original, tmp_path / "run" / f"checkpoint-{step}")
        if step != 110:
            (folder / "trainer_state.json").write_text(json.dumps({"global_step": step}))
    model = engine_for(tmp_path / "run").model
    assert (model.name, model.step) == ("run", 100)


def test_copies_of_a_tokenizer_are_read_once(tiny, adapter, tmp_path):
    copies = [shutil.copytree(adapter, tmp_path / name) for name in "abc"]
    for folder in copies:
        shutil.copy(tiny / "tokenizer.json", folder)
    (copies[2] / "chat_template.jinja").write_text("its own")
    base, bare, a, b, c = engine_for(tiny, adapter=tuple(map(str, [adapter, *copies]))).models
    assert bare.tokenizer is base.tokenizer
    assert a.tokenizer is b.tokenizer
    assert (a.chat_template, c.chat_template) == (CHATML, "its own")


def test_its_own_tokenizer_template_and_defaults_come_first(tiny, tmp_path):
    tokenizer = byte_level_tokenizer()
    tokenizer.add_special_tokens(["<|done|>"])
    folder = save_model(tmp_path / "own", random_model(), "{{ messages[0].content }}<|done|>", tokenizer)
    for name in ("config.json", "model.safetensors"):
        (folder / name).unlink()
    save_adapter(folder, tiny, resize=404)
    (folder / "generation_config.json").write_text('{"eos_token_id": 403, "temperature": 0.3}')
    save_adapter(tmp_path / "template", tiny)
    (tmp_path / "template" / "chat_template.jinja").write_text("only a template")
    save_adapter(tmp_path / "bare", tiny)

    names = tuple(str(tmp_path / name) for name in ("own", "template", "bare"))
    base, own, template, bare = engine_for(tiny, adapter=names).models
    for model in (own, engine_for(folder).model):
        assert (model.vocab_size, model.end_tokens, model.sampling.temperature) == (404, {2, 403}, 0.3)
        assert model.chat_template.endswith("<|done|>")
    assert (template.chat_template, template.vocab_size) == ("only a template", 403)
    for model in (base, bare):
        assert (model.chat_template, model.vocab_size, model.end_tokens) == (CHATML, 403, {2})
