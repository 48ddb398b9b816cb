"""Picks the back end for a network."""

import torch

from engine.core.memory import release_memory
from engine.errors import LoadError
from engine.loading.backend import Adapt, Backend, decoder_backend, transformers_backend
from engine.loading.checkpoint import DecoderNetwork, Network, TransformersNetwork, UserNetwork
from engine.loading.user_backend import user_backend
from engine.options import EngineOptions


def load_backend(network: Network, options: EngineOptions, adapt: Adapt = lambda _: None) -> Backend:
    try:
        match network:
            case DecoderNetwork():
                return decoder_backend(network, options)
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
