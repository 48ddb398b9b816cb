"""A GGUF file's rope scaling."""

import math
from dataclasses import replace
from typing import Any

import torch

from engine.errors import LoadError
from engine.loading.formats.gguf.keys import Keys, refusal
from engine.models.architecture import Architecture, AttentionShape, Rotary
from engine.models.weights import Tensors

# transformers' names for the keys under `rope.scaling`.
SCALING_KEYS = {
    "original_context_length": "original_max_position_embeddings",
    "yarn_attn_factor": "attention_factor",
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
    "yarn_log_multiplier": "mscale_all_dim",
    "yarn_truncate": "truncate",
}


def rope_parameters(keys: Keys) -> dict[str, Any]:
    """As a transformers config has them."""
    return {"rope_theta": keys.get("rope.freq_base", float, 10_000.0), **rope_scaling(keys)}


def rope_scaling(keys: Keys) -> dict[str, Any]:
    kind = keys.get("rope.scaling.type", str, "linear")
    older_factor = keys.get("rope.scale_linear", float, None)
    factor = keys.get("rope.scaling.factor", float, None) or older_factor or 1.0
    extrapolation = keys.get("rope.scaling.yarn_ext_factor", float, 1)
    scaling = {"rope_type": kind, "factor": factor}
    for key, name in SCALING_KEYS.items():
        if (value := keys.get(f"rope.scaling.{key}", Any, None)) is not None:
            scaling[name] = value
    if kind == "none" or (kind == "linear" and factor == 1):
        return {}
    if kind != "yarn":
        return scaling

    # A negative value stands for the default, which is 1.
    if extrapolation >= 0 and extrapolation != 1:
        raise LoadError(
            f"The file sets rope.scaling.yarn_ext_factor to {extrapolation:g}, which is not supported."
        )
    if scaling.get("mscale_all_dim"):
        scaling["mscale"] = 1.0
    if is_attn_factor(scaling.get("attention_factor", 0), factor):
        del scaling["attention_factor"]
    return scaling


def is_attn_factor(value: float, factor: float) -> bool:
    """The converter stores a config's `attention_factor` and its `attn_factor` under the same key.

    Neither transformers nor llama.cpp applies the latter. Models set it to the inverse of YaRN's own scale.
    """
    return factor > 1 and math.isclose(value * (1 + math.log(factor) / 10), 1, rel_tol=1e-4)


def with_adjusted_rotary(shape: Architecture, keys: Keys, tensors: Tensors) -> Architecture:
    """Apply what a transformers config has no way to say."""
    scale = keys.get("rope.scaling.attn_factor", float, None) or 1.0
    layers = list(shape.layers)
    for index, layer in enumerate(layers):
        mixer = layer.mixer
        if not isinstance(mixer, AttentionShape) or not mixer.rotary:
            continue
        frequencies = mixer.rotary.frequencies
        if "rope_freqs.weight" in tensors and mixer.window is None:
            frequencies = divided(frequencies, tensors["rope_freqs.weight"].read())
        rotary = Rotary(frequencies, mixer.rotary.scale * scale)
        layers[index] = replace(layer, mixer=replace(mixer, rotary=rotary))
    return replace(shape, layers=tuple(layers))


def divided(frequencies: tuple[float, ...], divisors: torch.Tensor) -> tuple[float, ...]:
    """A file has a divisor for each pair: Llama 3's scaling, or a huge one for a pair that stays still."""
    if divisors.shape != (len(frequencies),) or not (divisors > 0).all():
        raise refusal(f"The tensor rope_freqs.weight should hold {len(frequencies)} positive numbers.")
    return tuple((torch.tensor(frequencies) / divisors).tolist())
