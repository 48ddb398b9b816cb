"""A trainer may save a checkpoint again while the server is loading it."""

import os

import pytest
import torch
from safetensors.torch import load_file

from engine import LoadError
from engine.loading import load
from engine.loading.files.pickles import TorchFile
from tests.support.checkpoints import own_class, save_checkpoint
from tests.support.gguf_files import SHAPE, write_gguf
from tests.support.home_made import Config, NanoGpt
from tests.support.models import all_logits, engine_for, random_model, save_model


def safetensors_file(folder, family="llama"):
    return save_model(folder, random_model(family)) / "model.safetensors", {"model": folder}


def bin_file(folder, family="llama"):
    path, options = safetensors_file(folder, family)
    torch.save(
        {name: tensor.clone() for name, tensor in load_file(path).items()}, folder / "pytorch_model.bin"
    )
    path.unlink()
    return folder / "pytorch_model.bin", options


def single_file(path, **options):
    return path, {"model": path, **options}


FORMATS = {
    "safetensors": safetensors_file,
    "bin": bin_file,
    "transformers": lambda folder: safetensors_file(folder, "gemma2"),
    "transformers, bin": lambda folder: bin_file(folder, "gemma2"),
    "gguf": lambda folder: single_file(write_gguf(folder / "model.gguf", random_model(**SHAPE))),
    "checkpoint": lambda folder: single_file(save_checkpoint(folder, NanoGpt(Config()))),
    "own class": lambda folder: single_file(
        save_checkpoint(folder, NanoGpt(Config())), model_class=own_class("NanoGpt")
    ),
}
CHANGES = {
    "truncated": lambda path: os.truncate(path, 0),
    "overwritten": lambda path: path.write_bytes(bytes(path.stat().st_size)),
    "deleted": lambda path: path.unlink(),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("kind", FORMATS)
def test_a_file_that_changes_between_its_header_and_its_tensors_is_named(tmp_path, monkeypatch, kind, change):
    path, options = FORMATS[kind](tmp_path)
    os.utime(path, (0, 0))  # the file system's clock may not tick during the test
    make_plan = load.make_plan

    def change_and_plan(*arguments):
        CHANGES[change](path)
        return make_plan(*arguments)

    monkeypatch.setattr(load, "make_plan", change_and_plan)
    with pytest.raises(LoadError, match=f"{path.name} changed while it was loading"):
        engine_for(**options)


@pytest.mark.parametrize("kind", FORMATS)
def test_a_loaded_model_no_longer_depends_on_its_file(tmp_path, kind):
    path, options = FORMATS[kind](tmp_path)
    engine = engine_for(**options, precision="float32")
    before = all_logits(engine, [5, 6])
    CHANGES["overwritten"](path)
    assert torch.equal(all_logits(engine, [5, 6]), before)


def test_tensors_are_read_as_torch_reads_them(tmp_path):
    whole = torch.arange(60.0).reshape(6, 10)
    saved = {
        "views": [whole.T, whole[2:4, 3::2], whole[5, 9], whole[:1].expand(3, 10), whole[:0]],
        "types": (whole.bfloat16(), whole.long(), whole > 9, torch.nn.Parameter(whole + 1)),
    }
    torch.save(saved, tmp_path / "file.pt")
    file = TorchFile(tmp_path / "file.pt")
    torch.testing.assert_close(file.with_data(file.content), torch.load(tmp_path / "file.pt"), atol=0, rtol=0)
