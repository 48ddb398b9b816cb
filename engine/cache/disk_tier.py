"""The prefix cache's second tier. Two background threads move blocks between memory and files."""

import threading
import time
from collections import OrderedDict
from concurrent.futures import Future, ThreadPoolExecutor, wait
from itertools import takewhile
from typing import NamedTuple

from engine.cache.block_files import HEADER_BYTES, BlockFiles
from engine.cache.blocks import BlockPool, BlockStore
from engine.sequence import Sequence

# After this long, prompts stop waiting for the disk and are prefilled instead.
PATIENCE_SECONDS = 5.0
CLOSING_SECONDS = 5.0


class PendingLoad(NamedTuple):
    cached: list[int]  # the prefix that was in memory already, held so that it is not evicted meanwhile
    blocks: list[int]  # the blocks that are being filled
    digests: list[bytes]  # one for each of those
    intact: Future[int]  # how many were read before a file proved missing or damaged
    deadline: float


class PendingWrite(NamedTuple):
    block: int
    allocation: int  # the block's count in `BlockPool.allocations`, which changes if the block is reused


class DiskTier:
    """Only the engine's thread may call its methods, because only that thread changes the pool."""

    def __init__(self, files: BlockFiles, pool: BlockPool, store: BlockStore) -> None:
        self._files = files
        self._pool = pool
        self._store = store
        # A longer sequence would evict its own first blocks, and the rest are useless without them.
        self._max_blocks = files.limit_bytes // (HEADER_BYTES + store.block_bytes)
        self._reader = ThreadPoolExecutor(1, "disk-reader")
        self._load: PendingLoad | None = None

        self._changed = threading.Condition()  # guards the two below
        self._writes: OrderedDict[bytes, PendingWrite | None] = OrderedDict()  # None deletes the file
        self._closed = False
        self._writer = threading.Thread(target=self._write_behind, name="disk-writer", daemon=True)
        self._writer.start()

    @property
    def is_loading(self) -> bool:
        return self._load is not None

    def prefetch(self, sequence: Sequence) -> bool:
        """Start to load the blocks that only the disk has. Returns True if there is nothing to wait for."""
        if self._load:
            return time.monotonic() > self._load.deadline
        digests = sequence.reusable_digests()
        cached = self._pool.find(digests)
        on_disk = list(takewhile(self._files.__contains__, digests[len(cached) :]))
        if not on_disk:
            return True
        held = self._pool.take(len(on_disk), cached)
        if held is None:
            return True
        self._store.prepare(held)
        blocks = held[len(cached) :]
        intact = self._reader.submit(self._read, on_disk, blocks)
        self._load = PendingLoad(cached, blocks, on_disk, intact, time.monotonic() + PATIENCE_SECONDS)
        return False

    def finish_loading(self, wait_seconds: float) -> None:
        """Publish the loaded blocks to the prefix cache, if the load ends within this time."""
        load = self._load
        if not load or not wait([load.intact], wait_seconds).done:
            return
        self._load = None
        for index in range(load.intact.result()):
            self._pool.publish(load.blocks[index], load.digests[index])
        self._pool.release(load.cached + load.blocks)

    def save_new_blocks(self, sequence: Sequence) -> None:
        if sequence.saved < sequence.published:
            self._save(sequence, range(sequence.saved, sequence.published))
            sequence.saved = sequence.published

    def save_all_blocks(self, sequence: Sequence) -> None:
        """The last block goes first, so that a prefix is evicted after its continuations."""
        self._save(sequence, range(sequence.published)[::-1])

    def discard(self, sequence: Sequence) -> None:
        with self._changed:
            for index in range(sequence.published):
                self._writes[sequence.digest(index)] = None
            self._changed.notify()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()
        self._reader.shutdown(wait=False)
        self._writer.join(CLOSING_SECONDS)

    def _save(self, sequence: Sequence, indices: range) -> None:
        digests = [sequence.digest(index) for index in indices if index < self._max_blocks]
        with self._changed:
            for digest in digests:
                for block in self._pool.find([digest]):
                    self._writes[digest] = PendingWrite(block, self._pool.allocations[block])
                    self._writes.move_to_end(digest)
            self._changed.notify()

    def _read(self, digests: list[bytes], blocks: list[int]) -> int:
        for index, (digest, block) in enumerate(zip(digests, blocks, strict=True)):
            content = self._files.read(digest, self._store.block_bytes)
            if content is None:
                return index
            self._store.write(block, content)
        return len(blocks)

    def _write_behind(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._writes or self._closed)
                if not self._writes:
                    return
                digest, write = self._writes.popitem(last=False)
            if write is None:
                self._files.delete(digest)
            elif not self._files.touch(digest):
                content = self._store.read(write.block)
                # The block is not held, so that a slow disk never starves the pool. It may have been reused.
                if self._pool.allocations[write.block] == write.allocation:
                    self._files.write(digest, content)
