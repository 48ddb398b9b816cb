"""Tells the formats of checkpoints apart, by their content."""

from pathlib import Path

from engine.errors import LoadError
from engine.loading.checkpoint import Checkpoint
from engine.loading.formats.folder import open_folder
from engine.loading.formats.gguf import open_gguf
from engine.loading.formats.training import open_training_checkpoint
from engine.options import EngineOptions

SUFFIXES = (".pt", ".pth", ".ckpt", ".gguf")


def open_checkpoint(path: Path, options: EngineOptions) -> Checkpoint:
    if path.is_dir():
        files = sorted(file.name for file in path.iterdir() if file.suffix in SUFFIXES)
        if (path / "config.json").exists() or not files:
            return open_folder(path, options)
        if len(files) > 1:
            raise LoadError(f"{path} holds several checkpoints. Name one, such as {path / files[-1]}.")
        path /= files[0]
    try:
        with path.open("rb") as file:
            start = file.read(32)
    except OSError as error:
        raise LoadError(f"Cannot read {path}: {error.strerror}.") from None
    if start.startswith(b"GGUF"):
        return open_gguf(path, options)
    if start[8:10] == b'{"':  # safetensors: a length, then JSON
        return open_folder(path.parent, options, None if "-of-" in path.name else path)
    if start.startswith((b"PK", b"\x80")):
        return open_training_checkpoint(path, options)
    if start.startswith(b"version https://git-lfs"):
        raise LoadError(f"{path} is only a Git LFS pointer. Fetch the file itself with `git lfs pull`.")
    raise LoadError(f"{path} is not a model. Give a torch checkpoint, a GGUF file or a transformers folder.")
