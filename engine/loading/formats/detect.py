"""Tells the formats of checkpoints apart, by their content."""

from pathlib import Path

from engine.errors import LoadError
from engine.loading.checkpoint import Checkpoint
from engine.loading.files import INDEX_SUFFIX, weight_files
from engine.loading.formats.folder import open_folder
from engine.loading.formats.gguf import open_gguf
from engine.loading.formats.nanochat import open_nanochat
from engine.loading.formats.training import open_training_checkpoint
from engine.loading.gguf_names import gguf_models
from engine.options import EngineOptions

TRAINING_SUFFIXES = (".pt", ".pth", ".ckpt")


def open_checkpoint(path: Path, options: EngineOptions) -> Checkpoint:
    if nanochat := open_nanochat(path, options):
        return nanochat
    if path.is_dir():
        names = [file.name for file in path.iterdir()]
        ggufs = gguf_models(names)
        files = sorted([*ggufs, *(name for name in names if name.endswith(TRAINING_SUFFIXES))])
        # A folder of GGUF files often has the original's config.json too.
        only_gguf = bool(ggufs) and not weight_files(path)[0].exists()
        if not files or ("config.json" in names and not only_gguf):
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
    is_safetensors = start[8:10] == b'{"'  # a length, then JSON
    if is_safetensors or path.name.endswith(INDEX_SUFFIX):
        return open_folder(path.parent, options, path)
    if start.startswith((b"PK", b"\x80")):
        if path.match("pytorch_model*.bin") and path.with_name("config.json").exists():
            return open_folder(path.parent, options, path)
        return open_training_checkpoint(path, options)
    if start.startswith(b"version https://git-lfs"):
        raise LoadError(f"{path} is only a Git LFS pointer. Fetch the file itself with `git lfs pull`.")
    raise LoadError(f"{path} is not a model. Give a torch checkpoint, a GGUF file or a transformers folder.")
