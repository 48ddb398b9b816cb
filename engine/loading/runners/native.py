"""Loads a network onto the native back end: from the cache of packed weights, or by packing them."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from xxhash import xxh3_128

from engine.backends.cpu.packed_file import (
    Damaged,
    Index,
    RestoringPacker,
    blobs_of,
    read_index,
    write_packed,
)
from engine.backends.cpu.packers import Int8Packer, LowBitPacker, MeasuringPacker, Packer, W8a8Packer
from engine.backends.cpu.runner import NativeRunner
from engine.loading.checkpoint import PoolingTrial
from engine.loading.files.versions import Origin
from engine.loading.report import capture_notices, note
from engine.loading.runners.calibration import GeneratedSample, PoolingSample
from engine.loading.runners.plan import Plan
from engine.loading.runners.weights_cache import CacheSlot
from engine.models.network import Network
from engine.options import EngineOptions


class PagedNetwork(NamedTuple):
    """A built-in family's weights or a traced class, with what a back end has to know of it."""

    network: Network
    vocab_size: int
    window: int
    origin: Origin | None = None  # without one, nothing is cached
    trial: PoolingTrial | None = None  # if it has no head, and so cannot write its own sample
    options_digest: str = ""  # of its architecture and its layout


class PackedRunner(NamedTuple):
    runner: NativeRunner
    packer: Packer
    precision: str


class NativeLoader:
    def __init__(self, paged: PagedNetwork, plan: Plan, options: EngineOptions) -> None:
        assert plan.instruction_set
        self._paged = paged
        self._plan = plan
        self._options = options
        self._kernels = plan.instruction_set

    def load(self) -> PackedRunner:
        origin = self._paged.origin
        if not origin or not self._options.weights_cache_mb:
            return self._pack()
        slot = CacheSlot(self._options, origin, self._kernels, self._paged.options_digest)
        with suppress(OSError, Damaged):
            return self._restore(slot)
        with capture_notices() as notices:  # they are saved too, so that every start shows them
            native = self._pack()
        note(*notices)
        program, matrices = native.runner.program, native.packer.packed
        index = Index(slot.stamp, native.precision, tuple(notices), entries=[])
        size = sum(len(blob) for packed in matrices for blob in blobs_of(program, packed))
        if obstacle := slot.save(
            size, partial(write_packed, program=program, matrices=matrices, index=index)
        ):
            note(f"The packed weights are not kept for a quicker start, because {obstacle}.")
        return native

    def identity(self, native: PackedRunner) -> str:
        """Names everything but the tokens that a KV block's bits depend on."""
        # The packed bytes stand for the matrices, and cover the calibration too.
        matrices = xxh3_128()
        for packed in native.packer.packed:
            for blob in blobs_of(native.runner.program, packed):
                matrices.update(blob.data)
        return f"{self._paged.network.hexdigest()} {matrices.hexdigest()} {native.precision} {self._kernels}"

    def _restore(self, slot: CacheSlot) -> PackedRunner:
        with slot.path.open("rb") as file, ThreadPoolExecutor(self._plan.threads) as readers:
            index = read_index(file)
            if index.stamp != slot.stamp:
                raise Damaged
            packer = RestoringPacker(file, index, readers)
            native = self._build(packer, index.precision)
            packer.finish()
        slot.mark_used()
        note(*index.notices)
        return native

    def _pack(self) -> PackedRunner:
        precision = self._plan.precision
        if precision != "w8a8":
            return self._build(Int8Packer() if precision == "int8" else LowBitPacker(), precision)

        sample, packer = self._calibrate()
        native = self._build(packer, "w8a8")
        if not (objection := sample.objection_to(native.runner)):
            return native
        finding = f"w8a8 strays from int8 by {objection}"
        if self._options.precision != "auto":
            note(f"{finding}. --precision int8 is more accurate for this model.")
            return native
        del native  # or both would be in memory
        note(f"{finding}, so this model runs at int8.")
        return self._build(Int8Packer(), "int8")

    def _calibrate(self) -> tuple[GeneratedSample | PoolingSample, W8a8Packer]:
        measuring = MeasuringPacker()
        runner = NativeRunner(self._paged.network, measuring, self._kernels, self._plan.threads, max_batch=1)
        if self._paged.trial:
            return PoolingSample(runner, self._paged.trial), W8a8Packer(measuring.inputs)
        sample = GeneratedSample(runner, self._paged.vocab_size, self._paged.window)
        return sample, W8a8Packer(measuring.inputs)

    def _build(self, packer: Packer, precision: str) -> PackedRunner:
        network = self._paged.network
        if self._options.cache_dir:
            network.start_fingerprint(with_matrices=False)
        runner = NativeRunner(network, packer, self._kernels, self._plan.threads, self._plan.max_batch)
        return PackedRunner(runner, packer, precision)
