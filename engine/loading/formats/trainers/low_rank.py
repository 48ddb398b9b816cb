"""Merges a trainer's own kind of LoRA into the weights that it was trained over."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from torch import Tensor

from engine.errors import LoadError
from engine.models.stored_tensor import StoredTensor
from engine.models.weights import Tensors


class Band(NamedTuple):
    """Some of a matrix's outputs, which have a pair of factors to themselves."""

    start: int
    rows: int


def merged(
    base: Tensors,
    name: str,
    down: StoredTensor | None,
    up: StoredTensor | None,
    scale: float = 1.0,
    bands: Sequence[Band] | None = None,
) -> StoredTensor:
    """The matrix of that name, plus scale × up @ down. With several bands, each factor is a stack."""
    weight = base.get(name)
    if not (weight and down and up and len(weight.shape) == len(down.shape) == len(up.shape) == 2):
        raise misfit(name)
    outputs, inputs = weight.shape
    bands = [Band(0, outputs)] if bands is None else bands
    rank = up.shape[1]
    if down.shape != (rank * len(bands), inputs) or up.shape[0] != sum(band.rows for band in bands):
        raise misfit(name)
    if any(band.start + band.rows > outputs for band in bands):
        raise misfit(name)
    return weight._replace(read=partial(read_merged, weight, down, up, scale, bands))


def misfit(name: str) -> LoadError:
    return LoadError(
        f"The LoRA does not fit its base's tensor {name}. Check that it was trained over that base."
    )


def read_merged(
    weight: StoredTensor, down: StoredTensor, up: StoredTensor, scale: float, bands: Sequence[Band]
) -> Tensor:
    result = weight.read().float().clone()
    downs = down.read().float().chunk(len(bands))
    ups = up.read().float().split([band.rows for band in bands])
    for band, band_down, band_up in zip(bands, downs, ups, strict=True):
        result[band.start : band.start + band.rows].addmm_(band_up, band_down, alpha=scale)
    return result
