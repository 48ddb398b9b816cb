import argparse
import dataclasses
import os
import pathlib
import pickle
import sys

import numpy
import pytest
import torch

from engine import LoadError
from tests.support.checkpoints import save_checkpoint, write_tokenizer
from tests.support.home_made import Config, Llama2c, NanoGpt, SmolGpt
from tests.support.models import USUAL_PRECISION, all_logits, engine_for, mean_kl, perturbed, random_tokens

LLAMA_ARGS = {"dim": 40, "n_layers": 2, "n_heads": 4, "n_kv_heads": 2, "vocab_size": 403, "max_seq_len": 64}


@dataclasses.dataclass
class SmolConfig:
    n_embed: int = 42
    n_layer: int = 2
    n_head: int = 3
    block_size: int = 64
    use_rotary: bool = False


def without_positions(model):
    del model.transformer["wpe"]
    return model


def with_mask(model):
    model.transformer.h[0].attn.register_buffer("bias", torch.ones(1, 1, 64, 64))
    return model


CASES = {
    "nanoGPT": lambda: (
        with_mask(NanoGpt(Config())),
        {"model_args": vars(Config()), "config": {"n_embd": 9}},
    ),
    "nanoGPT, no bias, padded": lambda: (
        NanoGpt(Config(bias=False, vocab_size=448)),
        {"config": Config(bias=False)},
    ),
    "smolGPT": lambda: (SmolGpt(Config(bias=False)), {"config": SmolConfig(), "loss": numpy.float64(2)}),
    "smolGPT, rotary": lambda: (
        without_positions(SmolGpt(Config())),
        {"model_args": vars(SmolConfig(use_rotary=True))},
    ),
    "llama2.c": lambda: (
        Llama2c(**LLAMA_ARGS),
        {"model_args": LLAMA_ARGS, "args": argparse.Namespace(out=pathlib.Path())},
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("prefix", ["", "module._orig_mod."])
@pytest.mark.parametrize("case", CASES)
def test_logits_match_the_trainers_own(tmp_path, case, prefix):
    torch.manual_seed(0)
    model, entries = CASES[case]()
    path = save_checkpoint(tmp_path, perturbed(model), prefix=prefix, **entries).rename(tmp_path / "any name")
    tokens = random_tokens(64)
    expected = model(torch.tensor([tokens]))[0].detach()
    torch.testing.assert_close(
        all_logits(engine_for(path, precision="float32"), tokens), expected, atol=1e-4, rtol=0
    )
    engine = engine_for(path)
    assert mean_kl(expected, all_logits(engine, tokens)) < 1e-3
    assert (engine.model.context, engine.model.precision) == (64, USUAL_PRECISION)


class Trap:
    def __init__(self, function, argument):
        self.call = function, (argument,)

    def __reduce__(self):
        return self.call


@pytest.mark.parametrize("zipped", [True, False])
def test_no_code_in_a_pickle_is_run_and_nothing_is_imported(tmp_path, monkeypatch, zipped):
    (tmp_path / "bait.py").write_text("class Config: pass")
    monkeypatch.syspath_prepend(tmp_path)
    witness, model, loaded = tmp_path / "witness", NanoGpt(Config()), 0
    path = save_checkpoint(tmp_path, model)
    for trap in (
        Trap(os.mkdir, str(witness)),
        Trap(exec, f"open({str(witness)!r}, 'w')"),
        __import__("bait").Config(),
    ):
        saved = {"model": model.state_dict(), "model_args": vars(Config()), "extra": trap}
        torch.save(saved, path, _use_new_zipfile_serialization=zipped)
        bait = sys.modules.pop("bait")
        try:
            loaded += bool(engine_for(path))
        except LoadError as error:
            assert "code is never run" in str(error)  # noqa: PT017
        assert not witness.exists()
        assert sys.modules.setdefault("bait", bait) is bait
    del sys.modules["bait"]
    assert loaded == (2 if zipped else 0)

    (tmp_path / "meta.pkl").write_bytes(pickle.dumps(Trap(os.mkdir, str(witness))))
    with pytest.raises(LoadError, match="code is never run"):
        engine_for(save_checkpoint(tmp_path, model), tokenizer=str(tmp_path / "meta.pkl"))
    assert not witness.exists()


def test_a_file_cut_off_anywhere_is_named(tmp_path):
    path = save_checkpoint(tmp_path, NanoGpt(Config()))
    whole = path.read_bytes()
    for length in (0, 3, 100, 5000, 40_000, len(whole) // 2, len(whole) - 30):
        path.write_bytes(whole[:length])
        with pytest.raises(LoadError, match="cut off" if length else "is not a model"):
            engine_for(path)


@pytest.mark.parametrize(
    ("entries", "cause"),
    [
        (
            {"model_args": vars(Config(n_layer=3))},
            "n_layer is 3, but the tensors' shapes give 2.*--model-class",
        ),
        ({"model_args": vars(Config(bias=False))}, "bias is False"),
        ({"model_args": vars(Config(n_head=4))}, "shape"),
        ({"model_args": {"n_embd": 42}}, "--model-config n_head="),
        ({"model": {"table.weight": torch.ones(403, 4)}}, "architecture is unknown.*--model-class"),
        ({"model": "best"}, "holds no weights"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_named(tmp_path, entries, cause):
    with pytest.raises(LoadError, match=cause):
        engine_for(save_checkpoint(tmp_path, NanoGpt(Config()), **entries))


def test_an_option_of_a_changed_model_is_pointed_out(tmp_path):
    path = save_checkpoint(tmp_path, NanoGpt(Config()), model_args=vars(Config()) | {"activation": "relu"})
    assert "has no activation" in engine_for(path).model.notices[0]


def test_the_tokenizer_is_found_where_the_trainer_keeps_it_or_asked_for(tmp_path):
    entries = {"model_args": vars(Config()), "config": {"dataset": "plays"}}
    save_checkpoint(tmp_path / "out", NanoGpt(Config()), tokenizer=None, **entries)
    with pytest.raises(LoadError, match="--tokenizer"):
        engine_for(tmp_path / "out")
    write_tokenizer(tmp_path / "data/plays", "characters", "abc")
    assert engine_for(tmp_path / "out").model.tokenizer.encode("cab") == [2, 0, 1]
    write_tokenizer(tmp_path / "other", "sentencepiece")
    assert engine_for(tmp_path / "out", tokenizer=str(tmp_path / "other")).model.end_tokens == {1, 2}
