"""Finding a nanochat run's weights, shape and tokenizer, however it is named or was copied."""

import json
import os
import shutil

import pytest
import torch

from engine import EngineOptions, LoadError
from engine.loading.formats.detect import open_checkpoint
from engine.loading.formats.trainers.nanochat import open_nanochat
from tests.support.models import all_logits, engine_for, random_model, random_tokens, save_model
from tests.support.nanochat import RELEASES, config_of, ids_of, random_state, save_run, save_tokenizer

SFT = "chatsft_checkpoints/d12"


def chosen(path):
    [weights] = open_checkpoint(path, EngineOptions(model=str(path))).files
    return weights


def logits_of(path, **options):
    return all_logits(engine_for(path, **options), random_tokens(300))


def notices_of(path, **options):
    return " ".join(engine_for(path, **options).model.notices)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """Its other runs have other weights."""
    base = tmp_path_factory.mktemp("nanochat")
    save_run(base, SFT, 650)
    others = {SFT: 90, "chatsft_checkpoints/d4": 900, "base_checkpoints/d20": 7, "chatrl_checkpoints/d12": 8}
    for run, step in others.items():
        save_run(base, run, step, state=random_state(seed=step))
    return base


@pytest.fixture(scope="module")
def expected(base):
    return logits_of(base / SFT / "model_000650.pt")


@pytest.fixture
def flat(base, tmp_path):
    """A copy with everything in one folder, as runs are shared."""
    folder = tmp_path / "some" / "where" / "copy"
    shutil.copytree(base / SFT, folder, ignore=shutil.ignore_patterns("*000090*"))
    return save_tokenizer(folder)


@pytest.mark.parametrize(
    "name",
    ["", "chatsft_checkpoints", SFT, f"{SFT}/meta_000650.json", f"{SFT}/optim_000650_rank0.pt", f"{SFT}/.."],
)
def test_each_name_gives_the_last_step_of_the_deepest_chat_run(base, expected, name):
    assert chosen(base / name).resolve() == base / SFT / "model_000650.pt"
    assert torch.equal(logits_of(base / name), expected)


@pytest.mark.parametrize(
    ("name", "step"), [("base_checkpoints", 7), ("chatrl_checkpoints", 8), (f"{SFT}/model_000090.pt", 90)]
)
def test_another_stage_or_step_can_be_named(base, name, step):
    checkpoint = open_checkpoint(base / name, EngineOptions(model=name))
    assert (checkpoint.files[0].name, checkpoint.step) == (f"model_{step:06d}.pt", step)


def test_start_up_says_what_was_chosen_and_assumed(base):
    model = engine_for(base).model
    notices = " ".join(model.notices)
    for part in (f"{SFT}/model_000650.pt", "2026-03-14 or later", "--model-class", "tokenizer/tokenizer.pkl"):
        assert part in notices
    assert "trained to chat" not in notices
    assert "not been trained to chat" in notices_of(base / "base_checkpoints")
    assert (model.context, model.sampling.temperature, model.sampling.top_k) == (1000, 0.6, 50)
    assert model.end_tokens == set(ids_of("<|bos|><|assistant_end|>"))


def test_a_relative_path_and_a_link_find_the_tokenizer(base, expected, tmp_path, monkeypatch):
    (tmp_path / "link").symlink_to(base / SFT)
    monkeypatch.chdir(base / SFT)
    for name in (".", "model_000650.pt", tmp_path / "link"):
        assert torch.equal(logits_of(name), expected)


def test_a_step_that_is_still_being_saved_is_passed_over(tmp_path):
    run = save_run(tmp_path, step=999_999)
    save_run(tmp_path, step=1_000_000)
    (run / "model_1000100.pt").write_bytes(b"PK\3\4")
    (run.parent / "d30").mkdir()
    (run.parent / "d30" / "model_000001.pt").write_bytes(b"PK\3\4")
    assert chosen(tmp_path) == run / "model_1000000.pt"


def test_among_runs_with_other_names_the_last_saved_is_taken(tmp_path):
    newer, older = (save_run(tmp_path, f"base_checkpoints/{name}") for name in ("new", "old"))
    os.utime(older / "model_000650.pt", (1, 1))
    assert chosen(tmp_path).parent == newer


def test_a_flat_copy(flat, expected):
    assert torch.equal(logits_of(flat), expected)
    (flat / "config.json").write_text("{}")  # the hub counts downloads by it
    assert torch.equal(logits_of(flat), expected)


@pytest.mark.parametrize("place", ["tokenizer", "../tokenizer"])
def test_a_copy_with_the_tokenizer_folder_inside_or_beside_it(flat, expected, place):
    (flat / "tokenizer.pkl").unlink()
    with pytest.raises(LoadError, match=r"no tokenizer\.pkl.*--tokenizer"):
        engine_for(flat)
    save_tokenizer(flat / place)
    assert torch.equal(logits_of(flat), expected)


@pytest.mark.parametrize("meta", ["meta_000650.json", "meta.json"])
def test_renamed_files(flat, expected, meta):
    (flat / "model_000650.pt").rename(flat / "my model.pt")
    (flat / "meta_000650.json").rename(flat / meta)
    for path in (flat, flat / "my model.pt"):
        assert torch.equal(logits_of(path), expected)


def test_the_names_of_a_compiled_model(tmp_path, expected):
    state = {f"_orig_mod.{name}": tensor for name, tensor in random_state().items()}
    assert torch.equal(logits_of(save_run(tmp_path, state=state)), expected)


def test_without_a_meta_file_the_missing_keys_are_named(flat, expected):
    (flat / "meta_000650.json").unlink()
    with pytest.raises(LoadError, match=r"403 tokens, but the model has 448.*vocab_size"):
        engine_for(flat)
    with pytest.raises(LoadError, match=r"n_head, sequence_len, window_pattern\. .*meta_000650\.json"):
        engine_for(flat, model_config=("vocab_size=403",))
    given = ("vocab_size=403", "n_head=4", "sequence_len=1000", "window_pattern=SSSL")
    assert torch.equal(logits_of(flat, model_config=given), expected)


def test_a_meta_file_that_lost_its_window_pattern(flat):
    config = config_of()
    del config["window_pattern"]
    (flat / "meta_000650.json").write_text(json.dumps({"model_config": config}))
    assert "no window_pattern" in notices_of(flat)
    assert torch.equal(logits_of(flat), logits_of(flat, model_config=("window_pattern=L",)))


def test_a_key_that_a_fork_added_is_named(tmp_path):
    assert "has no use_alibi" in notices_of(save_run(tmp_path, release=RELEASES["first"], use_alibi=True))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("model_000650.pt", b"PK\3\4", "model_000650.pt is cut off"),
        ("model_000650.pt", b"", "model_000650.pt is cut off"),
        (
            "model_000650.pt",
            b"version https://git-lfs.github.com/spec/v1",
            "model_000650.pt is only a Git LFS",
        ),
        ("tokenizer.pkl", b"version https://git-lfs.github.com/spec/v1", "tokenizer.pkl is only a Git LFS"),
        ("meta_000650.json", b'{"step": 6', "meta_000650.json is cut off"),
    ],
)
def test_a_damaged_file_is_named(flat, name, content, message):
    (flat / name).write_bytes(content)
    with pytest.raises(LoadError, match=message):
        engine_for(flat)


def test_a_tokenizer_that_a_later_run_overwrote_is_refused(tmp_path):
    run = save_run(tmp_path)
    save_tokenizer(tmp_path / "tokenizer", size=300)
    with pytest.raises(LoadError, match="300 tokens, but the model has 403"):
        engine_for(run)
    kept = save_tokenizer(tmp_path / "kept")
    for named in (kept, kept / "tokenizer.pkl"):
        assert "<|user_start|>" in engine_for(run, tokenizer=str(named)).model.chat_template


def test_a_fork_with_other_names_is_sent_to_its_own_class(tmp_path):
    run = save_run(tmp_path, state={"tok.weight": torch.ones(403, 8)})
    with pytest.raises(LoadError, match="--model-class"):
        engine_for(run)
    network = open_checkpoint(run, EngineOptions(model=str(run), model_class="gpt.py:GPT")).network()
    assert (network.config, list(network.tensors)) == (config_of(), ["tok.weight"])


def test_other_trainers_files_are_left_to_their_loaders(flat, tmp_path):
    options = EngineOptions(model="")
    torch.save({"tok.weight": torch.ones(3, 3)}, tmp_path / "model_100.pt")
    torch.save({"model": random_state(), "code": ""}, tmp_path / "state_step000100.pt")
    save_model(flat, random_model())
    for path in (tmp_path, tmp_path / "model_100.pt", tmp_path / "state_step000100.pt", flat):
        assert open_nanochat(path, options) is None
