"""Runs the decoder on the native CPU kernels. It is recorded once, and replayed with one call a step."""

from collections.abc import Sequence

import numpy
import torch
from numpy.typing import NDArray
from torch import Tensor

from engine.backends.cpu import _native
from engine.backends.cpu.operations import NativeOps
from engine.backends.runner import Runner, SampleParams
from engine.cache.blocks import BlockStore
from engine.errors import LoadError
from engine.models.decoder import Decoder
from engine.models.weights import Weights
from engine.sequence import Span

# A longer chunk gains nothing, because its activations no longer fit a core's cache.
MAX_PREFILL_TOKENS = 240
# Measured with AVX2 on two cores, deep in a context too. Wider vectors and more cores pay less.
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
        self._kv_shape = weights.architecture.kv_shape
        if self._kv_shape.head_width > _native.MAX_HEAD:
            raise LoadError(f"int8 supports heads up to {_native.MAX_HEAD} wide. Set --precision float32.")
        self.max_rows = MAX_PREFILL_TOKENS + max_batch
        self.row_cost = 1.0 if instruction_set == "portable" else ROW_COST
        self.block_bytes = _native.block_bytes(*self._kv_shape)
        self._program = _native.Program(instruction_set, threads, self.max_rows)
        decoder = Decoder(NativeOps(self._program), weights)
        logits = decoder()  # this records the network, and computes nothing
        self._logits = torch.from_numpy(self._program.view(logits.buffer))

    def allocate_cache(self, blocks: int) -> BlockStore:
        self._program.reserve_cache(*self._kv_shape, blocks)
        return NativeBlocks(self._program.blocks())

    def forward(self, spans: list[Span]) -> Tensor:
        self._program.run(spans)
        return self._logits[: sum(span.sampled for span in spans)]

    def sample(self, logits: Tensor, rows: list[int], params: list[SampleParams]) -> list[int]:
        # A tensor would be passed through DLPack, in Python, which costs more than a greedy sample.
        return self._program.sample(logits.numpy(), rows, params)

    def finite_rows(self, logits: Tensor) -> list[bool]:
        return self._program.finite_rows(logits.numpy())


class NativeBlocks(BlockStore):
    def __init__(self, blocks: NDArray[numpy.uint16]) -> None:
        self._blocks = blocks  # [blocks, float16 values of a block], a view of the program's memory
        self.block_bytes = blocks[0].nbytes

    def prepare(self, blocks: Sequence[int]) -> None:
        """Every block is mapped from the start."""

    def read(self, block: int) -> bytes:
        content: bytes = self._blocks[block].tobytes()
        return content

    def write(self, block: int, content: memoryview) -> None:
        self._blocks[block] = numpy.frombuffer(content, numpy.uint16)
