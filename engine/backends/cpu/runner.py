"""Runs a network on the native CPU kernels. It is recorded once, and replayed with one call a step."""

from collections.abc import Mapping

import numpy
import torch
from torch import Tensor

from engine.backends.cpu import _native
from engine.backends.cpu.cache import cache_costs, reserve
from engine.backends.cpu.operations import NativeOps
from engine.backends.cpu.packers import Packer
from engine.backends.cpu.primitives import NativePrimitives
from engine.backends.kv_layout import KVLayout
from engine.backends.runner import Runner, SampleParams
from engine.cache.stores import CacheStores, Kind
from engine.errors import LoadError
from engine.models.networks import built_in_network
from engine.models.traced.graph import Graph
from engine.models.traced.network import TracedNetwork
from engine.models.weights import Weights
from engine.sequence import Span

# A longer chunk gains nothing, because its activations no longer fit a core's cache.
MAX_PREFILL_TOKENS = 240
# Measured with AVX2 on two cores, deep in a context too. Wider vectors and more cores pay less.
ROW_COST = 0.3
W8A8_ROW_COST = 0.15


def choose_instruction_set(wanted: str) -> str:
    supported = _native.instruction_sets()
    if wanted == "auto":
        return supported[0]
    if wanted not in supported:
        raise LoadError(f"This CPU cannot run {wanted}. Set --instruction-set to {' or '.join(supported)}.")
    return wanted


class NativeRunner(Runner):
    def __init__(
        self, network: Weights | Graph, packer: Packer, instruction_set: str, threads: int, max_batch: int
    ) -> None:
        kv_layers = network.kv_layers if isinstance(network, Graph) else network.architecture.kv_layers
        if any(layer.head_width > _native.MAX_HEAD for layer in kv_layers.values()):
            raise LoadError(f"int8 supports heads up to {_native.MAX_HEAD} wide. Set --precision float32.")
        self.max_rows = MAX_PREFILL_TOKENS + max_batch
        if isinstance(network, Weights) and network.architecture.is_encoder:
            self.is_encoder = True
            self.max_rows = max(self.max_rows, network.architecture.window)
        self._reads_previous_tokens = (
            isinstance(network, Weights) and network.architecture.smear_gate_inputs > 0
        )
        self._has_adapters = isinstance(network, Weights) and bool(network.adapters)
        self._layout = KVLayout(kv_layers)
        self.program = _native.Program(instruction_set, threads, self.max_rows)
        ops = NativeOps(self.program, self._layout, packer)
        # Calling the network records it, and computes nothing.
        if isinstance(network, Graph):
            logits = TracedNetwork(ops, NativePrimitives(ops), network)()
        else:
            logits = built_in_network(ops, network)()
        self._logits = torch.from_numpy(self.program.view(logits.buffer))
        self.cache_costs = cache_costs(self.program, self._layout)
        # int8 keeps float16, so that its bits and its KV block files stay as they were released.
        self._kv_format = _native.KVFormat.integer if packer.share_in("w8a8") else _native.KVFormat.float16
        if instruction_set != "portable":
            self.row_cost = W8A8_ROW_COST if packer.share_in("w8a8") > 0.5 else ROW_COST

    def allocate_cache(self, sizes: Mapping[Kind, int]) -> CacheStores:
        return reserve(self.program, self._layout, sizes, self._kv_format)

    def forward(self, spans: list[Span]) -> Tensor:
        if self._reads_previous_tokens:
            self.program.set_previous_tokens([span.previous_token for span in spans])
        adapters = [span.sequence.adapter for span in spans] if self._has_adapters else ()
        second_segments = [span.sequence.second_segment for span in spans] if self.is_encoder else ()
        self.program.run(spans, adapters, second_segments)
        return self._logits[: sum(span.sampled for span in spans)]

    def sample(self, logits: Tensor, rows: list[int], params: list[SampleParams]) -> Tensor:
        # A tensor would be passed through DLPack, in Python, which costs more than a greedy sample.
        return torch.from_numpy(numpy.array(self.program.sample(logits.numpy(), rows, params)))

    def finite_rows(self, logits: Tensor) -> Tensor:
        return torch.from_numpy(numpy.array(self.program.finite_rows(logits.numpy())))
