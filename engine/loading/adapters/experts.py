"""LoRA on stacked experts, which PEFT reaches through `target_parameters`."""

import re
from collections.abc import Callable

from torch import Tensor

from engine.loading.adapters.adapter import Adapter
from engine.loading.adapters.change import Change

Factors = tuple[Tensor, Tensor]
FindTensor = Callable[[str], tuple[str, Change] | None]

# Each stack, and the projections that it is made of in a checkpoint that stores experts one by one.
STACKS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
# Earlier releases may have a stack's inputs and outputs the other way round.
CHECKED_RELEASE = (0, 22)


def expert_factors(
    adapter: Adapter, module: str, down: Tensor, up: Tensor, find: FindTensor
) -> dict[str, Factors]:
    """By the base's name for each tensor. The file does not name the stack, so its shape has to."""
    config = adapter.saved.config
    module = re.sub(r"(\.base_layer)+$", "", module)
    release = tuple(map(int, re.findall(r"[0-9]+", config.peft_version or "")[:2]))
    could_be_transposed = len(up) == down.shape[1] and release < CHECKED_RELEASE
    for stack, projections in STACKS.items():
        name = f"{module}.{stack}"
        rank = config.rank(name)
        if not config.targets_parameter(name) or len(down) % rank or len(down) != up.shape[1]:
            continue
        downs = down.unflatten(0, (-1, rank))  # [experts, rank, inputs]
        ups = up.unflatten(1, (rank, -1)).permute(2, 0, 1) * config.scaling(name)  # [experts, outputs, rank]
        if stacked := find(name):
            fits = stacked[1].product_shape == (len(downs), len(up), down.shape[1])
            factors = {stacked[0]: (downs, ups)} if fits else {}
        else:
            factors = one_by_one(module, projections, downs, ups, find)
        if factors and not could_be_transposed:
            return factors
    raise adapter.error(
        f"has target_parameters in {module} that do not fit the base's experts. "
        "Merge it with the PEFT release that saved it, and serve that model."
    )


def one_by_one(
    module: str, projections: tuple[str, ...], downs: Tensor, ups: Tensor, find: FindTensor
) -> dict[str, Factors]:
    """Empty unless every expert fits."""
    factors = {}
    for expert, (down, fused_up) in enumerate(zip(downs, ups, strict=True)):
        for projection, up in zip(projections, fused_up.tensor_split(len(projections)), strict=True):
            found = find(f"{module}.{expert}.{projection}.weight")
            if not found or found[1].product_shape != (len(up), down.shape[1]):
                return {}
            factors[found[0]] = (down, up)
    has_more_experts = find(f"{module}.{len(downs)}.{projections[0]}.weight")
    return {} if has_more_experts else factors
