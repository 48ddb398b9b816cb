"""A checkpoint of nanochat: a state dict, a meta file beside it, and a tokenizer two folders above."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from engine.errors import LoadError
from engine.loading.checkpoint import Checkpoint, DecoderNetwork, Network, UserNetwork, Vocabulary
from engine.loading.files import read_json
from engine.loading.formats.nanochat_runs import SavedStep, find_step
from engine.loading.formats.training import WRAPPERS, weights_in
from engine.loading.model_config import given_config
from engine.loading.pickles import TorchFile
from engine.loading.tokenizers.files import read_vocabulary
from engine.models.families.nanochat_releases import FIRST_QUERIES, recognise_nanochat
from engine.models.weights import Tensors
from engine.options import EngineOptions
from engine.request import Sampling

# The defaults of nanochat's own chat.
SAMPLING = Sampling(temperature=0.6, top_k=50)
BASE_MODEL = (
    "A base checkpoint has not been trained to chat. Use /v1/completions, or --chat-template transcript."
)


def open_nanochat(path: Path, options: EngineOptions) -> Checkpoint | None:
    """None if the path is not nanochat's."""
    saved = find_step(path)
    if not saved:
        return None
    file = TorchFile(saved.weights)
    names = file.content if isinstance(file.content, dict) else {}
    if not any(WRAPPERS.sub("", str(name)) == FIRST_QUERIES for name in names):
        return None
    state = {name: file.stored(tensor) for name, tensor in weights_in(file.content, saved.weights).items()}
    config, given = saved_config(saved), given_config(options)
    if not config and not given:
        raise LoadError(
            f"{saved.weights} is nanochat's, and its shape should be under model_config in {saved.meta.name} "
            "beside it. Copy that file too, or give its keys with --model-config."
        )
    return Checkpoint(
        network=partial(describe_network, saved, config, given, state, options),
        vocabulary=partial(vocabulary_of, saved, (config | given).get("vocab_size")),
        sampling=SAMPLING,
        bos_ends_reply=True,
        step=saved.step,
        files=(saved.weights,),
    )


def saved_config(saved: SavedStep) -> dict[str, Any]:
    config = read_json(saved.meta).get("model_config")
    return config if isinstance(config, dict) else {}


def describe_network(
    saved: SavedStep,
    config: Mapping[str, Any],
    given: Mapping[str, Any],
    state: Tensors,
    options: EngineOptions,
) -> Network:
    if options.model_class:
        return UserNetwork({**config, **given}, state)
    weights, assumptions = recognise_nanochat(config, given, state)
    notices = [f"The checkpoint is {saved.weights}.", *assumptions]
    if saved.folder.resolve().parent.name == "base_checkpoints":
        notices.append(BASE_MODEL)
    return DecoderNetwork(weights, "nanochat", notices=tuple(notices))


def vocabulary_of(saved: SavedStep, vocab_size: object) -> Vocabulary:
    """A shared checkpoint has its tokenizer beside it. A link to a run may have it above either end."""
    bases = [folder.parent.parent for folder in (saved.folder.resolve(), saved.folder.absolute())]
    candidates = [saved.folder / "tokenizer.pkl", *(base / "tokenizer" / "tokenizer.pkl" for base in bases)]
    found = next((path for path in candidates if path.is_file()), None)
    if not found:
        raise LoadError(
            f"There is no {candidates[0]} or {candidates[1]}. Name the tokenizer with --tokenizer."
        )
    vocabulary = read_vocabulary(found)
    # Every run shares one tokenizer folder, so a later run may have overwritten it.
    if vocabulary.tokenizer.size != vocab_size:
        raise LoadError(
            f"{found} has {vocabulary.tokenizer.size} tokens, but the model's vocab_size is {vocab_size}. "
            "Name the tokenizer that it was trained with in --tokenizer."
        )
    return replace(vocabulary, notices=(f"The tokenizer is {found}; --tokenizer names another.",))
