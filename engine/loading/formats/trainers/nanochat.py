"""A checkpoint of nanochat: a state dict, a meta file beside it, and a tokenizer two folders above."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from engine.errors import LoadError
from engine.loading.checkpoint import (
    Assumptions,
    BuiltInNetwork,
    Checkpoint,
    Network,
    UserNetwork,
    Vocabulary,
)
from engine.loading.files.folder import read_json
from engine.loading.files.pickles import TorchFile
from engine.loading.formats.model_config import given_config
from engine.loading.formats.trainers.nanochat_runs import (
    TOKENIZER,
    SavedStep,
    find_step,
    has_nanochat_names,
    tokenizer_places,
)
from engine.loading.formats.trainers.training import WRAPPERS, weights_in
from engine.loading.tokenizers.files import read_vocabulary
from engine.models.families.nanochat_releases import EMBEDDING, FIRST_QUERIES, recognise_nanochat, release_of
from engine.models.weights import Tensors, Weights
from engine.options import EngineOptions
from engine.request import Sampling

# The defaults of nanochat's own chat.
SAMPLING = Sampling(temperature=0.6, top_k=50)
BASE_MODEL = (
    "A base checkpoint has not been trained to chat. Use /v1/completions, or --chat-template transcript."
)
LFS_POINTER = b"version https://git-lfs"


def open_nanochat(path: Path, options: EngineOptions) -> Checkpoint | None:
    """None if the path is not nanochat's. A fork's is, as long as it keeps the meta file."""
    saved = find_step(path)
    if not saved:
        return None
    has_names = has_nanochat_names(saved.weights)
    config = saved_config(saved, must_be_readable=has_names)
    has_meta = "sequence_len" in config
    # With its own class and no meta file, a checkpoint needs nothing that is known about nanochat.
    if not has_meta and (options.model_class or not has_names):
        return None

    refuse_lfs_pointer(saved.weights)
    file = TorchFile(saved.weights)
    if not has_meta and not is_bare_state_dict(file.content):
        return None
    state = {name: file.stored(tensor) for name, tensor in weights_in(file.content, saved.weights).items()}
    given = given_config(options)
    embedding_rows = state[EMBEDDING].shape[0] if EMBEDDING in state else None
    return Checkpoint(
        network=partial(describe_network, saved, config, given, state, options),
        vocabulary=partial(vocabulary_of, saved, (config | given).get("vocab_size", embedding_rows)),
        sampling=SAMPLING,
        bos_ends_reply=True,
        step=saved.step,
        files=(saved.weights,),
    )


def saved_config(saved: SavedStep, must_be_readable: bool) -> dict[str, Any]:
    try:
        config = read_json(saved.meta).get("model_config")
    except LoadError:
        if must_be_readable:
            raise
        return {}
    return config if isinstance(config, dict) else {}


def refuse_lfs_pointer(path: Path) -> None:
    try:
        with path.open("rb") as file:
            start = file.read(len(LFS_POINTER))
    except OSError as error:
        raise LoadError(f"Cannot read {path}: {error.strerror}.") from None
    if start == LFS_POINTER:
        raise LoadError(f"{path} is only a Git LFS pointer. Fetch the file itself with `git lfs pull`.")


def is_bare_state_dict(content: object) -> bool:
    """modded-nanogpt has the same names for another network, but keeps them under `model`."""
    names = content if isinstance(content, dict) else {}
    return any(WRAPPERS.sub("", str(name)) == FIRST_QUERIES for name in names)


def describe_network(
    saved: SavedStep,
    config: Mapping[str, Any],
    given: Mapping[str, Any],
    state: Tensors,
    options: EngineOptions,
) -> Network:
    if options.model_class:
        return UserNetwork({**config, **given}, state)
    weights, assumptions = recognise_nanochat(config, given, state, saved.meta.name)
    notices = [f"The checkpoint is {saved.weights}.", *assumptions]
    if saved.weights.parent.resolve().parent.name == "base_checkpoints":
        notices.append(BASE_MODEL)

    def describe_with(changes: Mapping[str, Any]) -> Weights:
        return recognise_nanochat(config, {**given, **changes}, state, saved.meta.name)[0]

    is_stated = {**config, **given}.get("rope_theta")
    assumed = Assumptions({} if is_stated else {"rope_theta": release_of(state).rope_theta}, describe_with)
    return BuiltInNetwork(weights, "nanochat", notices=tuple(notices), assumptions=assumed)


def vocabulary_of(saved: SavedStep, vocab_size: object) -> Vocabulary:
    found = next((path for path in tokenizer_places(saved) if path.is_file()), None)
    if not found:
        raise LoadError(
            f"There is no {TOKENIZER} beside {saved.weights}, or in a tokenizer folder up to two folders "
            "above. Name it with --tokenizer."
        )
    refuse_lfs_pointer(found)
    vocabulary = read_vocabulary(found)
    # Every run shares one tokenizer folder, so a later run may have overwritten it.
    if isinstance(vocab_size, int) and vocabulary.tokenizer.size != vocab_size:
        raise LoadError(
            f"{found} has {vocabulary.tokenizer.size} tokens, but the model has {vocab_size}. Name the "
            "tokenizer that it was trained with in --tokenizer, or correct vocab_size with --model-config."
        )
    return replace(vocabulary, notices=(f"The tokenizer is {found}; --tokenizer names another.",))
