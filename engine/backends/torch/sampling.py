"""Draws a token for many rows at once, on their device, without sorting the vocabulary."""

from collections.abc import Sequence

import torch
from torch import Tensor

from engine.backends.runner import Draw

# Weights lie in [0, 1], so their bits fit in three digits of this size.
DIGIT_BITS = 10


def draw(logits: Tensor, rows: Sequence[int], draws: Sequence[Draw]) -> list[int]:
    logits = logits[list(rows)]
    peaks, best = logits.max(dim=1, keepdim=True)
    if any(each.temperature for each in draws):
        temperature, top_k, top_p, min_p, uniform = torch.tensor(draws, device=logits.device).T[:, :, None]
        weights = ((logits - peaks) / temperature.clamp(min=1e-9)).exp().nan_to_num(0.0)
        if any(each.top_k for each in draws):
            weights = keep_heaviest(weights, torch.ones_like(weights), top_k.where(top_k > 0, torch.inf))
        if any(each.top_p < 1 for each in draws):
            wanted = top_p * weights.sum(dim=1, keepdim=True)
            weights = keep_heaviest(weights, weights, wanted.where(top_p < 1, torch.inf))
        weights = weights.where(weights >= min_p, 0.0)
        sums = weights.cumsum(dim=1)
        passed = (sums > uniform * sums[:, -1:]) & (weights > 0)
        # Rounding may leave no token past the mark; the likeliest always survives.
        found, drawn = passed.to(torch.uint8).max(dim=1, keepdim=True)
        best = drawn.where((found > 0) & (temperature > 0), best)
    return best.flatten().tolist()


def keep_heaviest(weights: Tensor, amounts: Tensor, wanted: Tensor) -> Tensor:
    """Zero all but the heaviest tokens whose `amounts` add up to `wanted`.

    Positive floats sort like their bits, so the lightest weight to keep is found digit by digit.
    """
    bits = weights.view(torch.int32)
    floor = torch.zeros_like(bits[:, :1])
    wanted = wanted.clamp(min=1e-30)
    for shift in (2 * DIGIT_BITS, DIGIT_BITS, 0):
        # Bin 0 takes what lies under the floor so far, and the last bin all that lies far above it.
        digits = (((bits - floor) >> shift) + 1).clamp(0, 1 << DIGIT_BITS)
        bins = weights.new_zeros(len(weights), 1 + (1 << DIGIT_BITS)).scatter_add_(1, digits.long(), amounts)
        from_the_top = bins[:, 1:].flip(1).cumsum(dim=1)
        digit = ((from_the_top >= wanted).sum(dim=1, keepdim=True) - 1).clamp(min=0)
        floor += digit.int() << shift
    return weights.where(bits >= floor, 0.0)
