"""Picks the back end for a network."""

from functools import partial

import torch

from engine.core.sharing import MemoryAccount, release_memory
from engine.errors import OutOfMemory
from engine.loading.checkpoint import BuiltInNetwork, StoredNetwork, TransformersNetwork, UserNetwork
from engine.loading.runners.machine import free_memory
from engine.loading.runners.paged import Adapt, Backend, built_in_backend, transformers_backend, weight_bytes
from engine.loading.runners.plan import choose_device
from engine.loading.runners.user_class import user_backend
from engine.options import EngineOptions


def load_backend(
    network: StoredNetwork, options: EngineOptions, account: MemoryAccount, adapt: Adapt = lambda _: None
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
        raise OutOfMemory(
            "Memory ran out while the model was loading. Free some, or serve a smaller model."
        ) from None
