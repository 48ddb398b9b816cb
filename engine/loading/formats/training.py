"""A checkpoint as a training script saves it."""

import re
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from engine.errors import LoadError
from engine.loading.checkpoint import Checkpoint, DecoderNetwork, Network, UserNetwork, Vocabulary
from engine.loading.hub import locate_tokenizer
from engine.loading.pickles import StandIn, TorchFile
from engine.loading.tokenizers.files import find_tokenizer, no_tokenizer, read_vocabulary
from engine.models.families.trainers import recognise
from engine.models.weights import Tensors
from engine.options import EngineOptions

WEIGHTS_KEYS = ("model", "model_state_dict", "state_dict", "model_state")
# In this order, because nanoGPT keeps its training settings under `config`.
CONFIG_KEYS = ("model_args", "model_config", "config", "args", "cfg", "hparams", "hyper_parameters")
WRAPPERS = re.compile(r"^(_orig_mod\.|module\.)+")
GPT2_SIZES = range(50257, 50305)  # nanoGPT pads it
LLAMA2_SIZE = 32000
# A config's key with such a name probably belongs to a changed model.
CHANGES_MATHEMATICS = re.compile(r"rope|rotary|alibi|activation|_act$|gelu|relu|norm_|window|softcap|tie_")
UNDERSTOOD = {"smolGPT": {"use_rotary"}, "llama2.c": {"norm_eps", "rope_theta"}}


def open_training_checkpoint(path: Path, options: EngineOptions) -> Checkpoint:
    file = TorchFile(path)
    saved = file.content
    state = {name: file.stored(tensor) for name, tensor in weights_in(saved, path).items()}
    config: Any = next((saved[key] for key in CONFIG_KEYS if isinstance(saved.get(key), dict | StandIn)), {})
    dataset = fields_of(saved.get("config")).get("dataset")
    return Checkpoint(
        network=partial(describe_network, file.with_data(config), state, options),
        vocabulary=partial(vocabulary_near, path, state, dataset),
        bos_ends_reply=True,
    )


def weights_in(saved: Any, path: Path) -> dict[str, Tensor]:
    candidates = [*map(saved.get, WEIGHTS_KEYS), saved] if isinstance(saved, dict) else []
    for state in candidates:
        if isinstance(state, dict) and state and all(isinstance(each, Tensor) for each in state.values()):
            return {WRAPPERS.sub("", name): tensor for name, tensor in state.items()}
    raise LoadError(f'{path} holds no weights. Save a dict with `model.state_dict()` under "model".')


def fields_of(config: object) -> Mapping[str, Any]:
    if isinstance(config, StandIn):
        return vars(config)
    return config if isinstance(config, dict) else {}


def describe_network(config: Mapping[str, Any] | StandIn, state: Tensors, options: EngineOptions) -> Network:
    fields = fields_of(config)
    if options.model_class:
        return UserNetwork(config, state, lambda settings: recognise({**settings, **fields}, state)[1])
    trainer, weights = recognise(fields, state)
    notice = f"The checkpoint is read as {trainer}'s."
    unknown = map(str, fields.keys() - UNDERSTOOD.get(trainer, set()))
    suspects = sorted(key for key in unknown if fields.get(key) and CHANGES_MATHEMATICS.search(key))
    if suspects:
        notice += f" That has no {', '.join(suspects)}: if your model differs, use --model-class."
    return DecoderNetwork(weights, notices=(notice,))


def vocabulary_near(path: Path, state: Tensors, dataset: object) -> Vocabulary:
    """Find the tokenizer beside the checkpoint, or in the `data` folder of the project that trained it."""
    project = path.absolute().parent.parent
    embeddings = [tensor.shape for name, tensor in state.items() if re.search("wte|emb", name)]
    sizes = sorted({shape[0] for shape in embeddings if len(shape) == 2})
    elsewhere = [
        project / "data" / str(dataset) / "meta.pkl",
        *(project / "data" / f"tok{size}.model" for size in sizes),
    ]
    if LLAMA2_SIZE in sizes:
        elsewhere.append(project / "tokenizer.model")
    if found := find_tokenizer(path.parent, elsewhere):
        vocabulary, source = read_vocabulary(found), str(found)
    elif any(size in GPT2_SIZES for size in sizes):
        vocabulary, source = read_vocabulary(locate_tokenizer("gpt2")), "GPT-2's, going by its size"
    else:
        raise no_tokenizer(path.parent)
    return replace(vocabulary, notices=(f"The tokenizer is {source}; --tokenizer names another.",))
