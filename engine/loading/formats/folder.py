"""A model in the layout that transformers saves."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import msgspec

from engine.errors import LoadError
from engine.loading.checkpoint import Checkpoint, DecoderNetwork, Network, TransformersNetwork, UserNetwork
from engine.loading.files import read_json, weight_files, weight_files_with
from engine.loading.formats.float8 import is_float8, widened
from engine.loading.tensors import open_weights
from engine.loading.tokenizers.files import read_conventions, read_vocabulary
from engine.models.families.hub import FAMILIES, describe
from engine.models.families.hub_config import UnsupportedOption
from engine.models.families.multimodal import text_config, text_tensors
from engine.models.weights import Weights
from engine.options import EngineOptions
from engine.request import Sampling

# Lengths are left out: they suit a script's example, and would cut chat replies short.
SAMPLING_KEYS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty", "no_repeat_ngram_size")


class DeclaredEnds(msgspec.Struct):
    eos_token_id: int | list[int] | None = None


def open_folder(folder: Path, options: EngineOptions, weights_file: Path | None = None) -> Checkpoint:
    if not (folder / "config.json").is_file():
        raise LoadError(
            f"{folder} has no config.json. Give a folder that `save_pretrained` wrote, or a checkpoint."
        )
    config, generation = read_json(folder / "config.json"), read_json(folder / "generation_config.json")
    ends = end_tokens(config, config.get("text_config") or {}, generation)
    files = weight_files_with(weights_file) if weights_file else weight_files(folder)
    return Checkpoint(
        network=partial(describe_network, config, files, options),
        vocabulary=partial(read_vocabulary, folder),
        conventions=replace(read_conventions(folder), end_tokens=ends),
        sampling=sampling_defaults(generation),
    )


def describe_network(config: dict[str, Any], files: list[Path], options: EngineOptions) -> Network:
    if options.model_class:
        return UserNetwork(config, open_weights(files), partial(as_built_in, config, files, options.context))
    model_type = str(config.get("model_type"))
    text = text_config(config)
    if text.get("model_type") in FAMILIES:
        try:
            return describe_decoder(text, files, options.context)
        except UnsupportedOption as error:
            if not find_spec("transformers"):
                raise LoadError(
                    f"{error} Install the transformers extra, which runs it more slowly."
                ) from None
            return TransformersNetwork(model_type, files[0].parent, open_weights(files), reason=str(error))
    return TransformersNetwork(model_type, files[0].parent, open_weights(files))


def as_built_in(
    config: dict[str, Any], files: list[Path], context: int | None, settings: Mapping[str, Any]
) -> Weights:
    text = {**settings, **text_config(config)}
    if text.get("model_type") not in FAMILIES:
        raise LoadError(f"The model_type {text.get('model_type')!r} is not a built-in family.")
    return describe_decoder(text, files, context).weights


def describe_decoder(config: dict[str, Any], files: list[Path], context: int | None) -> DecoderNetwork:
    float8 = config.pop("quantization_config") if is_float8(config.get("quantization_config")) else None
    architecture, layout = describe(config, context)
    tensors = text_tensors(open_weights(files))
    if float8:
        tensors = widened(tensors, float8)
    notices = []
    if describe(config)[0].window < architecture.window:
        notices.append(
            "This --context takes longrope's long factors for short prompts too, which changes their logits."
        )
    return DecoderNetwork(
        Weights(architecture, layout, tensors), config["model_type"], notices=tuple(notices)
    )


def sampling_defaults(generation: dict[str, Any]) -> Sampling:
    values = {key: generation[key] for key in SAMPLING_KEYS if generation.get(key) is not None}
    if generation.get("do_sample") is False:
        values["temperature"] = 0.0
    try:
        return msgspec.convert(values, Sampling)
    except msgspec.ValidationError as error:
        raise LoadError(f"generation_config.json is not valid: {error}.") from None


def end_tokens(*configs: object) -> frozenset[int]:
    try:
        declared = msgspec.convert(configs, list[DeclaredEnds])
    except msgspec.ValidationError:
        raise LoadError("The config's eos_token_id should be a token id, or a list of them.") from None
    tokens: set[int] = set()
    for each in declared:
        ids = each.eos_token_id
        tokens.update([ids] if isinstance(ids, int) else ids or [])
    return frozenset(tokens)
