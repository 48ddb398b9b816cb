"""Rotary positions, and the ways in which models stretch them over a longer window."""

import math
from typing import Annotated

import torch
from msgspec import Meta, Struct
from torch import Tensor

from engine.errors import LoadError
from engine.models.architecture import Rotary

Positive = Annotated[float, Meta(gt=0)]


class Rope(Struct, kw_only=True):
    """RoPE's parameters, under the names that transformers gives them."""

    rope_type: str = "default"
    rope_theta: Positive = 10_000.0
    partial_rotary_factor: Annotated[float, Meta(gt=0, le=1)] = 1.0
    original_max_position_embeddings: Positive = 2048
    factor: Positive = 1.0
    attention_factor: Positive | None = None
    low_freq_factor: Positive = 1.0  # llama3
    high_freq_factor: Positive = 4.0
    beta_fast: Positive = 32.0  # yarn
    beta_slow: Positive = 1.0
    truncate: bool = True
    mscale: float = 0.0
    mscale_all_dim: float = 0.0
    short_factor: list[Positive] = []  # longrope
    long_factor: list[Positive] = []
    llama_4_scaling_beta: float = 0.0  # Ministral 3's growth of the queries


def rotary(rope: Rope, head_width: int) -> Rotary:
    # Proportional RoPE pairs up the whole head, and leaves its slowest pairs still.
    is_proportional = rope.rope_type == "proportional"
    width = head_width if is_proportional else int(head_width * rope.partial_rotary_factor)
    if width % 2:
        raise LoadError(f"Rotary positions need an even head width, not {width}. Check the model's config.")
    frequencies, scale = 1 / rope.rope_theta ** (torch.arange(0, width, 2) / width), 1.0
    match rope.rope_type:
        case "default" | "dynamic":  # which differ only beyond the window
            pass
        case "linear":
            frequencies /= rope.factor
        case "proportional":
            frequencies /= rope.factor
            frequencies[int(rope.partial_rotary_factor * head_width // 2) :] = 0
        case "llama3":
            turns = frequencies * rope.original_max_position_embeddings / math.tau
            kept = (turns - rope.low_freq_factor) / (rope.high_freq_factor - rope.low_freq_factor)
            frequencies = (frequencies / rope.factor).lerp(frequencies, kept.clamp(0, 1))
        case "yarn":
            frequencies = frequencies.lerp(frequencies / rope.factor, yarn_ramp(rope, width))
            scale = rope.attention_factor or yarn_scale(rope)
        case "longrope":
            if len(rope.short_factor) != len(frequencies):
                raise LoadError(f"The config's short_factor should have {len(frequencies)} numbers.")
            frequencies /= torch.tensor(rope.short_factor)
            stretch = math.log(max(rope.factor, 1), rope.original_max_position_embeddings)
            scale = rope.attention_factor or math.sqrt(1 + stretch)
        case other:
            raise LoadError(f"The rope_scaling type {other!r} is not supported. Serve a model without it.")
    return Rotary(tuple(frequencies.tolist()), scale)


def yarn_ramp(rope: Rope, width: int) -> Tensor:
    """For each pair, 0 if it rotates many times within the original window, rising to 1 if it hardly does."""

    def pair_with(turns: float) -> float:
        return width / 2 * math.log(rope.original_max_position_embeddings / turns / math.tau, rope.rope_theta)

    first, last = pair_with(rope.beta_fast), pair_with(rope.beta_slow)
    if rope.truncate:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, width - 1)
    return ((torch.arange(width // 2) - first) / (last - first or 1e-3)).clamp(0, 1)


def yarn_scale(rope: Rope) -> float:
    growth = math.log(max(rope.factor, 1)) / 10
    if rope.mscale and rope.mscale_all_dim:
        return (1 + growth * rope.mscale) / (1 + growth * rope.mscale_all_dim)
    return 1 + growth
