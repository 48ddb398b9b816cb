"""Moves blocks between memory and files, on two threads beside the engine's."""

import threading
import time
from collections import OrderedDict
from concurrent.futures import Future, ThreadPoolExecutor, wait
from itertools import takewhile
from typing import NamedTuple

from engine.backends.runner import BLOCK_TOKENS, Runner
from engine.cache.block_files import HEADER_BYTES, BlockFiles
from engine.cache.blocks import BlockCache
from engine.sequence import Sequence

# After this long, prompts stop waiting for a disk and are computed.
PATIENCE_SECONDS = 5.0
CLOSING_SECONDS = 5.0


class Reading(NamedTuple):
    held: list[int]  # the blocks of a prefix that was in memory, then those being filled
    digests: list[bytes]  # of those being filled
    whole: Future[int]  # how many of them were whole
    deadline: float


class DiskTier:
    """Its methods are for the engine's thread, which alone changes the block cache."""

    def __init__(self, files: BlockFiles, cache: BlockCache, runner: Runner) -> None:
        self._files, self._cache, self._runner = files, cache, runner
        # A longer sequence would push out its own beginning, without which the rest is useless.
        self._most_blocks = files.limit_bytes // (HEADER_BYTES + runner.block_bytes)
        self._reader = ThreadPoolExecutor(1, "disk-reader")
        self._reading: Reading | None = None

        self._changed = threading.Condition()  # guards the two below
        self._unwritten: OrderedDict[bytes, tuple[int, int]] = OrderedDict()  # each block, and its epoch
        self._closed = False
        self._writer = threading.Thread(target=self._write_behind, name="disk-writer", daemon=True)
        self._writer.start()

    @property
    def busy(self) -> bool:
        return self._reading is not None

    def is_ready(self, sequence: Sequence) -> bool:
        """Whether memory has all that the disk has of a sequence. If not, that starts to be read."""
        if self._reading:
            return time.monotonic() > self._reading.deadline
        digests = list(map(sequence.digest, range(sequence.first_sampled // BLOCK_TOKENS)))
        shared = self._cache.find(digests)
        wanted = list(takewhile(self._files.__contains__, digests[len(shared) :]))
        if not wanted or (held := self._cache.take(len(wanted), shared)) is None:
            return True
        self._runner.prepare_blocks(held)
        count = self._reader.submit(self._read, wanted, held[len(shared) :])
        self._reading = Reading(held, wanted, count, time.monotonic() + PATIENCE_SECONDS)
        return False

    def settle(self, seconds: float = 0) -> None:
        """Hand the blocks that have been read to the cache, if the reading is over within this time."""
        if not self._reading or not wait([self._reading.whole], seconds).done:
            return
        (held, digests, count, _), self._reading = self._reading, None
        for block, digest in zip(held[-len(digests) :], digests[: count.result()], strict=False):
            self._cache.publish(block, digest)
        self._cache.release(held)

    def keep_new(self, sequence: Sequence) -> None:
        """To be called after a step, when the blocks that it published have been filled."""
        if sequence.kept < sequence.published:
            self._keep(sequence, range(sequence.kept, sequence.published))
            sequence.kept = sequence.published

    def keep_whole(self, sequence: Sequence) -> None:
        """Last block first, so that a prefix outlives its continuations."""
        self._keep(sequence, range(sequence.published)[::-1])

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()
        self._reader.shutdown(wait=False)
        self._writer.join(CLOSING_SECONDS)

    def _keep(self, sequence: Sequence, indices: range) -> None:
        with self._changed:
            for digest in (sequence.digest(index) for index in indices if index < self._most_blocks):
                for block in self._cache.find([digest]):
                    self._unwritten[digest] = (block, self._cache.epochs[block])
                    self._unwritten.move_to_end(digest)
            self._changed.notify()

    def _read(self, digests: list[bytes], blocks: list[int]) -> int:
        for count, (digest, block) in enumerate(zip(digests, blocks, strict=True)):
            if (content := self._files.read(digest, self._runner.block_bytes)) is None:
                return count
            self._runner.write_block(block, content)
        return len(blocks)

    def _write_behind(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._unwritten or self._closed)
                if not self._unwritten:
                    return
                digest, (block, epoch) = self._unwritten.popitem(last=False)
            if self._files.touch(digest):
                continue
            content = self._runner.read_block(block)
            # The block is not held, so that a slow disk never starves the cache. It may have been reused.
            if self._cache.epochs[block] == epoch:
                self._files.write(digest, content)
