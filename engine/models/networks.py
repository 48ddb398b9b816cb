"""Builds the built-in network that a checkpoint's weights describe."""

from collections.abc import Callable

from engine.models.decoder import Decoder
from engine.models.encoder import Encoder
from engine.models.operations import Operations, Rows
from engine.models.weights import Weights


def built_in_network(ops: Operations[Rows], weights: Weights) -> Callable[[], Rows]:
    return Encoder(ops, weights) if weights.architecture.is_encoder else Decoder(ops, weights)
