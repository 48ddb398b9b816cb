"""Picks the back end for a network."""

from functools import partial

import torch

from engine.core.budget import MemoryAccount
from engine.core.memory import release_memory
from engine.errors import LoadError
from engine.loading.backend import LOW_BIT_BYTES, Adapt, Backend, built_in_backend, transformers_backend
from engine.loading.checkpoint import BuiltInNetwork, Network, TransformersNetwork, UserNetwork
from engine.loading.machine import free_memory
from engine.loading.native import stays_low_bit
from engine.loading.placement import choose_device, choose_precision
from engine.loading.user_backend import user_backend
from engine.models.weights import count_values
from engine.options import EngineOptions


def load_backend(
    network: Network, options: EngineOptions, account: MemoryAccount, adapt: Adapt = lambda _: None
) -> Backend:
    device = choose_device(options)
    account.take(device.type, weight_bytes(network, device, options), partial(free_memory, device))
    try:
        match network:
            case BuiltInNetwork():
                return built_in_backend(network, options)
            case UserNetwork():
                backend = user_backend(network, options, adapt)
                release_memory()  # the class and its exported graphs are no longer needed
                return backend
            case TransformersNetwork():
                return transformers_backend(network, options, adapt)
    except (MemoryError, torch.OutOfMemoryError):
        raise LoadError(
            "Memory ran out while the model was loading. Free some, or serve a smaller model."
        ) from None


def weight_bytes(network: Network, device: torch.device, options: EngineOptions) -> int:
    """About what the weights will take. Outside the built-in families, the native kernels are not sure."""
    model_type = "" if isinstance(network, UserNetwork) else network.model_type
    precision = choose_precision(options, device, model_type)
    item_bytes: int = getattr(torch, precision).itemsize
    if not isinstance(network, BuiltInNetwork):
        return count_values(network.tensors) * (torch.float32.itemsize if precision == "int8" else item_bytes)
    is_small = precision == "int8" and stays_low_bit(network.low_bit_format, options)
    return int(network.weights.architecture.matrix_parameters * (LOW_BIT_BYTES if is_small else item_bytes))
