"""Runs the decoder on the tuned CPU path: recorded once, then one call a step."""

from collections.abc import Sequence

import numpy
import torch
from torch import Tensor

from engine.backends.cpu import _native
from engine.backends.cpu.operations import NativeOps
from engine.backends.runner import Draw, Runner, Span
from engine.errors import LoadError
from engine.models.decoder import Decoder
from engine.models.weights import Weights

# Longer steps gain nothing: their activations no longer fit a core's cache.
PROMPT_ROWS = 240
# What AVX2 pays for a row on two cores, deep in a context too. Wider vectors and more cores pay less.
ROW_COST = 0.3


def choose_instruction_set(wanted: str) -> str:
    supported = _native.instruction_sets()
    if wanted == "auto":
        return supported[0]
    if wanted not in supported:
        raise LoadError(f"This CPU cannot run {wanted}. Set --instruction-set to {' or '.join(supported)}.")
    return wanted


class NativeRunner(Runner):
    def __init__(self, weights: Weights, instruction_set: str, threads: int, max_batch: int) -> None:
        shape = weights.architecture
        if shape.head_width > _native.MAX_HEAD:
            raise LoadError(f"int8 supports heads up to {_native.MAX_HEAD} wide. Set --precision float32.")
        self.max_rows = PROMPT_ROWS + max_batch
        self.row_cost = 1.0 if instruction_set == "portable" else ROW_COST
        self._cache_shape = (len(shape.layers), shape.kv_heads, shape.head_width)
        self.block_bytes = _native.block_bytes(*self._cache_shape)
        self._program = _native.Program(instruction_set, threads, self.max_rows)
        logits = Decoder(NativeOps(self._program), weights)()
        self._logits = torch.from_numpy(self._program.view(logits.buffer))

    def reserve(self, blocks: int) -> None:
        self._program.reserve_cache(*self._cache_shape, blocks)
        self._blocks = self._program.blocks()

    def read_block(self, block: int) -> bytes:
        content: bytes = self._blocks[block].tobytes()
        return content

    def write_block(self, block: int, content: memoryview) -> None:
        self._blocks[block] = numpy.frombuffer(content, numpy.uint16)

    def forward(self, spans: Sequence[Span]) -> Tensor:
        self._program.run(spans)
        return self._logits[: sum(span.sampled for span in spans)]

    def draw(self, logits: Tensor, rows: Sequence[int], draws: Sequence[Draw]) -> list[int]:
        return self._program.draw(logits, rows, draws)
