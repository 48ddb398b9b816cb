"""Samples many rows at once, on their device, without sorting the vocabulary."""

import torch
from torch import Tensor

from engine.backends.runner import SampleParams
from engine.backends.transfer import upload

# Weights lie in [0, 1], so their bits fit in three digits of this size.
DIGIT_BITS = 10


def sample(logits: Tensor, rows: list[int], params: list[SampleParams]) -> Tensor:
    logits = logits.index_select(0, upload(rows, logits.device))
    peaks, likeliest = logits.max(dim=1, keepdim=True)
    if not any(each.temperature for each in params):
        return likeliest.flatten()

    # Each of these is [rows, 1].
    temperature, top_k, top_p, min_p, uniform = upload(params, logits.device, torch.float32).T[..., None]
    # A weight is a token's probability relative to the likeliest token's.
    weights = ((logits - peaks) / temperature.clamp(min=1e-9)).exp().nan_to_num(0.0)
    if any(each.top_k for each in params):
        weights = keep_heaviest(weights, torch.ones_like(weights), top_k.where(top_k > 0, torch.inf))
    if any(each.top_p < 1 for each in params):
        wanted = top_p * weights.sum(dim=1, keepdim=True)
        weights = keep_heaviest(weights, weights, wanted.where(top_p < 1, torch.inf))
    weights = weights.where(weights >= min_p, 0.0)

    sums = weights.cumsum(dim=1)
    past_threshold = (sums > uniform * sums[:, -1:]) & (weights > 0)
    found, sampled = past_threshold.to(torch.uint8).max(dim=1, keepdim=True)
    # Rounding may leave no token past the threshold, and then the likeliest is taken.
    tokens: Tensor = sampled.where((found > 0) & (temperature > 0), likeliest)
    return tokens.flatten()


def keep_heaviest(weights: Tensor, amounts: Tensor, wanted: Tensor) -> Tensor:
    """Zero all but the heaviest tokens whose `amounts` add up to `wanted`.

    This is a radix select: positive floats sort like their bits, so the cut-off is found digit by digit.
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
