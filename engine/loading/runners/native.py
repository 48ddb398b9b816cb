"""Loads a network onto the native back end: from the cache of packed weights, or by choosing a precision."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from xxhash import xxh3_128

from engine.backends.cpu import _native
from engine.backends.cpu.packed_file import (
    Damaged,
    Index,
    RestoringPacker,
    blobs_of,
    read_index,
    write_packed,
)
from engine.backends.cpu.packers import Int8Packer, LowBitPacker, Packer
from engine.backends.cpu.runner import NativeRunner, choose_instruction_set
from engine.backends.cpu.w8a8 import MeasuringPacker, W8a8Packer
from engine.loading.checkpoint import PoolingTrial
from engine.loading.files.versions import Origin
from engine.loading.runners.calibration import GeneratedSample, PoolingSample
from engine.loading.runners.weights_cache import CacheSlot
from engine.models.network import Network
from engine.options import EngineOptions

# These have no instruction for byte products, so w8a8 would be slower on them.
WITHOUT_BYTE_PRODUCTS = ("neon", "portable")
# At int8 these give the bits of the set that they extend, so they read its KV block files.
SAME_INT8_BITS = {"avx-vnni": "avx2", "neon-dotprod": "neon", "neon-i8mm": "neon"}


class Source(NamedTuple):
    network: Network
    vocab_size: int
    window: int
    origin: Origin | None = None  # without one, nothing is cached
    low_bit_format: str | None = None  # the file's commonest, as in "Q4_K"
    trial: PoolingTrial | None = None  # if it has no head, and so cannot write its own sample
    options_digest: str = ""  # of its architecture and its layout


@dataclass
class Native:
    runner: NativeRunner
    packer: Packer
    precision: str
    notices: tuple[str, ...] = ()


def stays_low_bit(low_bit_format: str | None, options: EngineOptions) -> bool:
    return options.precision == "auto" and (low_bit_format or "").lower() in _native.Format.__members__


class NativeLoader:
    def __init__(self, source: Source, threads: int, options: EngineOptions) -> None:
        self._source = source
        self._threads = threads
        self._options = options
        self.kernels = choose_instruction_set(options.instruction_set)

    def load(self) -> Native:
        origin = self._source.origin
        if not origin or not self._options.weights_cache_mb:
            return self._packed_afresh()
        slot = CacheSlot(self._options, origin, self.kernels, self._source.options_digest)
        with suppress(OSError, Damaged):
            return self._restored(slot)
        native = self._packed_afresh()
        program, matrices = native.runner.program, native.packer.packed
        index = Index(slot.stamp, native.precision, native.notices, entries=[])
        size = sum(len(blob) for packed in matrices for blob in blobs_of(program, packed))
        if obstacle := slot.save(
            size, partial(write_packed, program=program, matrices=matrices, index=index)
        ):
            native.notices += (f"The packed weights are not kept for a quicker start, because {obstacle}.",)
        return native

    def identity(self, native: Native) -> str:
        """Names everything but the tokens that a KV block's bits depend on."""
        weights = self._source.network.hexdigest()
        if native.precision == "int8":
            return f"{weights} int8 {SAME_INT8_BITS.get(self.kernels, self.kernels)}"
        # The packed bytes stand for the matrices, and cover the calibration too.
        matrices = xxh3_128()
        for packed in native.packer.packed:
            for blob in blobs_of(native.runner.program, packed):
                matrices.update(blob.data)
        return f"{weights} {matrices.hexdigest()} {native.precision} {self.kernels}"

    def _restored(self, slot: CacheSlot) -> Native:
        with slot.path.open("rb") as file, ThreadPoolExecutor(self._threads) as readers:
            index = read_index(file)
            if index.stamp != slot.stamp:
                raise Damaged
            packer = RestoringPacker(file, index, readers)
            native = self._built(packer, index.precision, index.notices)
            packer.finish()
        slot.mark_used()
        return native

    def _packed_afresh(self) -> Native:
        wanted, low_bit_format = self._options.precision, self._source.low_bit_format
        if low_bit_format and stays_low_bit(low_bit_format, self._options):
            return self._built(LowBitPacker(), low_bit_format.lower())
        if wanted == "int8" or (wanted == "auto" and self.kernels in WITHOUT_BYTE_PRODUCTS):
            return self._built(Int8Packer(), "int8")

        sample, packer = self._calibrate()
        native = self._built(packer, "w8a8")
        if not (objection := sample.objection_to(native.runner)):
            return native
        finding = f"w8a8 strays from int8 by {objection}"
        if wanted == "w8a8":
            native.notices = (f"{finding}. --precision int8 is more accurate for this model.",)
            return native
        del native  # or both would be in memory
        return self._built(Int8Packer(), "int8", (f"{finding}, so this model runs at int8.",))

    def _calibrate(self) -> tuple[GeneratedSample | PoolingSample, W8a8Packer]:
        measuring = MeasuringPacker()
        runner = NativeRunner(self._source.network, measuring, self.kernels, self._threads, max_batch=1)
        if self._source.trial:
            return PoolingSample(runner, self._source.trial), W8a8Packer(measuring.inputs)
        sample = GeneratedSample(runner, self._source.vocab_size, self._source.window)
        return sample, W8a8Packer(measuring.inputs)

    def _built(self, packer: Packer, precision: str, notices: tuple[str, ...] = ()) -> Native:
        network = self._source.network
        if self._options.cache_dir:
            network.start_fingerprint(with_matrices=precision == "int8")
        runner = NativeRunner(network, packer, self.kernels, self._threads, self._options.max_batch)
        return Native(runner, packer, precision, notices)
