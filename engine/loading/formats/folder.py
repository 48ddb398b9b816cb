"""A model in the layout that transformers saves."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from engine.errors import LoadError
from engine.loading.checkpoint import Checkpoint, DecoderNetwork, Network, TransformersNetwork, UserNetwork
from engine.loading.files import read_json, weight_files
from engine.loading.tensors import open_weights
from engine.loading.tokenizers.files import read_conventions, read_vocabulary
from engine.models.families.hub import FAMILIES, describe
from engine.models.weights import Weights
from engine.options import EngineOptions
from engine.request import Sampling

# Lengths are left out: they suit a script's example, and would cut chat replies short.
SAMPLING_KEYS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty", "no_repeat_ngram_size")


def open_folder(folder: Path, options: EngineOptions, weights_file: Path | None = None) -> Checkpoint:
    if not (folder / "config.json").is_file():
        raise LoadError(
            f"{folder} has no config.json. Give a folder that `save_pretrained` wrote, or a checkpoint."
        )
    config, generation = read_json(folder / "config.json"), read_json(folder / "generation_config.json")
    ends = frozenset({*as_list(config.get("eos_token_id")), *as_list(generation.get("eos_token_id"))})
    files = [weights_file] if weights_file else weight_files(folder)
    return Checkpoint(
        network=partial(describe_network, config, files, options),
        vocabulary=partial(read_vocabulary, folder),
        conventions=replace(read_conventions(folder), end_tokens=ends),
        sampling=sampling_defaults(generation),
    )


def describe_network(config: dict[str, Any], files: list[Path], options: EngineOptions) -> Network:
    if options.model_class:
        return UserNetwork(config, open_weights(files))
    model_type = str(config.get("model_type"))
    if model_type in FAMILIES:
        architecture, layout = describe(config)
        return DecoderNetwork(Weights(architecture, layout, open_weights(files)), model_type)
    return TransformersNetwork(model_type, files[0].parent, open_weights(files))


def sampling_defaults(generation: dict[str, Any]) -> Sampling:
    values = {key: generation[key] for key in SAMPLING_KEYS if generation.get(key) is not None}
    if generation.get("do_sample") is False:
        values["temperature"] = 0.0
    try:
        return msgspec.convert(values, Sampling)
    except msgspec.ValidationError as error:
        raise LoadError(f"generation_config.json is not valid: {error}.") from None


def as_list(ids: int | list[int] | None) -> list[int]:
    if ids is None:
        return []
    return ids if isinstance(ids, list) else [ids]
