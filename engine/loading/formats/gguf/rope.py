"""A GGUF file's rope scaling. `own` holds the keys under the architecture's name."""

import math
from collections.abc import Mapping
from typing import Any

import torch

from engine.errors import LoadError
from engine.models.architecture import Rotary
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


def rope_config(own: Mapping[str, Any]) -> dict[str, Any]:
    """The entries of a transformers config that say the same."""
    kind = own.get("rope.scaling.type", "linear")
    factor = own.get("rope.scaling.factor") or own.get("rope.scale_linear") or 1.0
    if kind == "none" or (kind == "linear" and factor == 1):
        return {}
    scaling = {"rope_type": kind, "factor": factor}
    for key, name in SCALING_KEYS.items():
        if f"rope.scaling.{key}" in own:
            scaling[name] = own[f"rope.scaling.{key}"]
    if kind != "yarn":
        return {"rope_scaling": scaling}

    # A negative value stands for the default, which is 1.
    extrapolation = own.get("rope.scaling.yarn_ext_factor", 1)
    if extrapolation >= 0 and extrapolation != 1:
        raise LoadError(
            f"The file sets rope.scaling.yarn_ext_factor to {extrapolation:g}, which is not supported."
        )
    if scaling.get("mscale_all_dim"):
        scaling["mscale"] = 1.0
    if is_attn_factor(scaling.get("attention_factor", 0), factor):
        del scaling["attention_factor"]
    return {"rope_scaling": scaling}


def is_attn_factor(value: float, factor: float) -> bool:
    """The converter stores a config's `attention_factor` and its `attn_factor` under the same key.

    Neither transformers nor llama.cpp applies the latter. Models set it to the inverse of YaRN's own scale.
    """
    return factor > 1 and math.isclose(value * (1 + math.log(factor) / 10), 1, rel_tol=1e-4)


def adjusted_rotary(rotary: Rotary, own: Mapping[str, Any], tensors: Tensors) -> Rotary:
    """Apply what a transformers config has no way to say."""
    frequencies = rotary.frequencies
    if "rope_freqs.weight" in tensors:
        # Llama 3's scaling, stored as a divisor for each pair.
        frequencies = tuple((torch.tensor(frequencies) / tensors["rope_freqs.weight"].read()).tolist())
    return Rotary(frequencies, rotary.scale * (own.get("rope.scaling.attn_factor") or 1.0))
