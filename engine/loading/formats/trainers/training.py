"""A checkpoint as a training script saves it: a state dict, alone or with its config and its step."""

import re
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from engine.errors import LoadError
from engine.loading.checkpoint import Checkpoint, StoredNetwork, Vocabulary
from engine.loading.files.folder import is_safetensors, read_json, weight_files_with
from engine.loading.files.pickles import StandIn, TorchFile, fields_of
from engine.loading.files.tensors import open_weights
from engine.loading.formats.hf.folder import open_uncompiled
from engine.loading.formats.model_config import given_config
from engine.loading.formats.step_folders import tokenizer_folder
from engine.loading.formats.trainers.state_dict import StateDict, config_in, flattened, json_beside
from engine.loading.hub.locate import locate_tokenizer
from engine.loading.report import note
from engine.loading.tokenizers.files import find_tokenizer, no_tokenizer, read_vocabulary
from engine.models.families.hyperparameters import ConfigSource, has_head_count
from engine.models.weights import Tensors
from engine.options import EngineOptions

WEIGHTS_KEYS = ("model", "model_state_dict", "state_dict", "model_state", "model_weights", "weights", "net")
# litgpt has `step_count` for the optimiser's steps, and `iter_num` for the batches.
STEP_KEYS = ("global_step", "step", "step_count", "iter_num", "iteration", "iter", "steps")
WRAPPERS = re.compile(r"^(_orig_mod\.|module\.)+")
GPT2_SIZES = range(50257, 50305)  # nanoGPT pads it
LLAMA2_SIZE = 32000


class SavedFile(NamedTuple):
    path: Path
    files: tuple[Path, ...]  # it, or all its shards
    tensors: Tensors
    config: Mapping[str, Any] | StandIn
    step: int | None = None
    epoch: int | None = None
    dataset: object = None  # nanoGPT's name for the folder of its data


def read_saved(path: Path) -> SavedFile:
    """No tensor is read yet."""
    if is_safetensors(path) or path.suffix == ".json" or path.match("pytorch_model-*-of-*.bin"):
        files = weight_files_with(path)
        tensors = {WRAPPERS.sub("", name): tensor for name, tensor in open_weights(files).items()}
        return SavedFile(path, tuple(files), tensors, {})
    file = TorchFile(path)
    saved = file.content
    tensors = {name: file.stored(tensor) for name, tensor in weights_in(saved, path).items()}
    return SavedFile(
        path,
        (path,),
        tensors,
        file.with_data(config_in(saved)),
        step=count_in(saved, *STEP_KEYS),
        epoch=count_in(saved, "epoch"),
        dataset=fields_of(saved.get("config")).get("dataset"),
    )


def weights_in(saved: Any, path: Path) -> dict[str, Tensor]:
    candidates = [*map(saved.get, WEIGHTS_KEYS), saved] if isinstance(saved, dict) else []
    for state in candidates:
        if isinstance(state, dict) and state and all(map(is_named_tensor, state.items())):
            return {WRAPPERS.sub("", name): tensor for name, tensor in state.items()}
    raise LoadError(f'{path} holds no weights. Save a dict with `model.state_dict()` under "model".')


def is_named_tensor(entry: tuple[object, object]) -> bool:
    return isinstance(entry[0], str) and isinstance(entry[1], Tensor)


def count_in(saved: Mapping[str, Any], *keys: str) -> int | None:
    return next((saved[key] for key in keys if type(saved.get(key)) is int), None)


def state_dict_of(saved: SavedFile, options: EngineOptions) -> StateDict:
    """A checkpoint that describes its own model is not overruled by a stray file."""
    own = flattened(saved.config)
    beside = None if has_head_count(own) else json_beside(saved.path)
    if beside and isinstance(saved.config, StandIn) and not has_head_count(beside.values):
        beside = None
    return StateDict(saved.tensors, options, saved.config, beside)


def open_training_checkpoint(saved: SavedFile, state: StateDict) -> Checkpoint:
    state.note_default_heads()
    return Checkpoint(
        network=state.network,
        vocabulary=partial(vocabulary_near, saved.path, state.tensors, saved.dataset),
        bos_ends_reply=True,
        step=saved.step,
        files=saved.files,
    )


def vocabulary_near(path: Path, state: Tensors, dataset: object = None) -> Vocabulary:
    """Find the tokenizer beside the checkpoint, or in the `data` folder of the project that trained it."""
    project = path.absolute().parent.parent
    embeddings = [tensor.shape for name, tensor in state.items() if re.search("wte|emb|head", name)]
    sizes = sorted({shape[0] for shape in embeddings if len(shape) == 2})
    elsewhere = [
        project / "data" / str(dataset) / "meta.pkl",
        *(project / "data" / f"tok{size}.model" for size in sizes),
    ]
    if LLAMA2_SIZE in sizes:
        elsewhere.append(project / "tokenizer.model")
    if found := find_tokenizer(tokenizer_folder(path.parent), elsewhere):
        vocabulary, source = read_vocabulary(found), str(found)
    elif any(size in GPT2_SIZES for size in sizes):
        vocabulary, source = read_vocabulary(locate_tokenizer("gpt2")), "GPT-2's, going by its size"
    else:
        raise no_tokenizer(path.parent)
    note_tokenizer(source)
    return vocabulary


def start_with_bos(vocabulary: Vocabulary) -> None:
    """For a trainer that puts a BOS before each text, though its tokenizer's file does not."""
    added = vocabulary.tokenizer.added
    if (bos := vocabulary.conventions.named_tokens.get("bos_token", "")) in added:
        vocabulary.tokenizer.start = [added[bos]]


def note_tokenizer(source: object) -> None:
    note(f"The tokenizer is {source}; --tokenizer names another.")


def with_script_config(
    checkpoint: Checkpoint, folder: Path, options: EngineOptions, tensors: Tensors | None
) -> Checkpoint:
    """A training script may save a folder as transformers does, but with a config.json of its own."""
    config, files = read_json(folder / "config.json"), list(checkpoint.files)

    def network() -> StoredNetwork:
        if (config | given_config(options)).get("model_type") not in (None, "minimind"):
            return checkpoint.network()
        beside = ConfigSource(str(folder / "config.json"), config)
        return StateDict(tensors or open_uncompiled(files), options, beside=beside).network()

    def vocabulary() -> Vocabulary:
        if "model_type" in config or find_tokenizer(tokenizer_folder(folder)):
            return checkpoint.vocabulary()
        return vocabulary_near(files[0], open_weights(files))

    return replace(checkpoint, network=network, vocabulary=vocabulary)
