"""Follows the operations that only move elements about, by running them on the tags."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from engine.loading.user.tracing.rows import RowBuilder
from engine.loading.user.tracing.scores import UNKNOWN_STEP, Scores
from engine.loading.user.tracing.values import HOLE, Complex, Fixed, Tagged, Untraceable, widened

# Each gives elements of its first argument. Any other tensors that it takes are indices.
PICKS = {
    "alias", "clone", "detach", "diagonal", "expand", "flip", "gather", "index", "index_select", "permute",
    "repeat", "select", "slice", "split_with_sizes", "squeeze", "unfold", "unsqueeze", "view", "_unsafe_view",
}  # fmt: skip
# Each writes the argument at this index into its first.
WRITES = {"copy": 1, "slice_scatter": 1, "select_scatter": 1, "index_put": 2}
MOVES = {*PICKS, *WRITES, "cat", "constant_pad_nd"}


def move(rows: RowBuilder, name: str, function: Callable[..., Any], args: list[Any]) -> Any:
    if name == "cat":
        return concatenated(rows, *args)
    if name == "constant_pad_nd":
        return Tagged(function(tags_of(args[0]), args[1], HOLE))
    data = {0, WRITES.get(name, 0)}
    if name == "index_put" and any(args[3:]):
        raise Untraceable("it accumulates into a tensor by index")

    def run(*tags: Tensor) -> Any:
        given = dict(zip(sorted(data), tags, strict=True))
        return function(*(given[i] if i in given else indices_in(each) for i, each in enumerate(args)))

    if name in WRITES:
        return Tagged(run(*(tags_of(args[index]) for index in sorted(data))).contiguous())
    return picked(args[0], run)


def picked(value: Tagged | Scores | Complex, pick: Callable[[Tensor], Any]) -> Any:
    if isinstance(value, Complex):
        real, imaginary = picked(value.real, pick), picked(value.imaginary, pick)
        return list(map(Complex, real, imaginary)) if isinstance(real, list) else Complex(real, imaginary)
    tags = pick(value.tags)
    if isinstance(tags, Tensor):
        return replace(value, tags=tags.contiguous())
    return [replace(value, tags=part.contiguous()) for part in tags]


def indices_in(argument: Any) -> Any:
    if isinstance(argument, list):
        return list(map(indices_in, argument))
    if isinstance(argument, Tagged):
        raise Untraceable("it picks values by indices that depend on the tokens")
    return argument.short if isinstance(argument, Fixed) else argument


def tags_of(value: object) -> Tensor:
    """A fixed tensor leaves holes. They do no harm if they are overwritten, as in a fresh `empty_like`."""
    if isinstance(value, Tagged):
        return value.tags
    if isinstance(value, Fixed):
        return torch.full(value.short.shape, HOLE)
    raise Untraceable(UNKNOWN_STEP)


def concatenated(rows: RowBuilder, parts: list[Any], dim: int = 0) -> Tagged:
    """Fixed parts may stand beside each token's own values, as a position's embedding can."""
    first = next((part for part in parts if isinstance(part, Tagged)), None)
    if first is None:
        raise Untraceable(UNKNOWN_STEP)
    is_within_rows = (first.tags != HOLE).all() and first.positions.diff(dim=dim).count_nonzero() == 0

    def lifted(part: object) -> Tensor:
        if not isinstance(part, Fixed) or not is_within_rows or not part.short.numel():
            return tags_of(part)
        last = part.moved(lambda tensor: tensor.movedim(dim, -1))
        layout = widened(first.positions.movedim(dim, -1)[..., :1], last.short.shape[-1])
        return layout.tagged(rows.columns(last, layout)).tags.movedim(-1, dim)

    return Tagged(torch.cat(list(map(lifted, parts)), dim))
