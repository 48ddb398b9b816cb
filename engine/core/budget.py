"""One budget of memory for the weights and the caches of several engines. One thread loads them all."""

from collections import Counter
from collections.abc import Callable

from engine.cache.block_files import BlockFolder
from engine.cache.limits import CacheLimits
from engine.errors import LoadError, NoRoom

MIB = 1 << 20
# By default, this much of what is free at the first load. The rest is for activations and requests.
USUAL_SHARE = 0.8
# However many models generate, no more than this many are expected to be loaded at once.
MOST_CACHES = 4


class SharedMemory:
    """Each device has a budget of its own."""

    def __init__(self, limit_mb: int | None, generators: int, unload_one: Callable[[str], bool]) -> None:
        """`unload_one` closes an idle engine on a device, and returns False if there is none."""
        self.caches = min(max(generators, 1), MOST_CACHES)
        self.unload_one = unload_one
        self.held: Counter[str] = Counter()  # bytes, by device
        self.folder: BlockFolder | None = None  # the disk tier's, whose one limit covers all the models
        self._limit_mb = limit_mb
        self._limits: dict[str, int] = {}

    def limit(self, device: str, free_bytes: int) -> int:
        usual = int(free_bytes * USUAL_SHARE)
        return self._limits.setdefault(device, self._limit_mb * MIB if self._limit_mb else usual)


class MemoryAccount:
    """What one engine holds. With no shared budget, it may take whatever is free."""

    def __init__(self, shared: SharedMemory | None = None, inherited: CacheLimits | None = None) -> None:
        """`inherited` are the limits of an engine that this one is to replace."""
        self.shared = shared
        self.inherited = inherited
        self._held: Counter[str] = Counter()

    def cache_room(self, device: str, free_bytes: int) -> int:
        """What the cache takes its share of. It does not depend on which other models are loaded now."""
        if not self.shared:
            return free_bytes
        return (self.shared.limit(device, free_bytes) - self._held[device]) // self.shared.caches

    def take(self, device: str, size: int, free_bytes: Callable[[], int]) -> None:
        """Unload idle engines until this much more fits. Raises `NoRoom` if busy ones are in the way."""
        if not (shared := self.shared):
            return
        limit, own = shared.limit(device, free_bytes()), self._held[device]
        if own + size > limit:
            raise LoadError(
                f"The model needs {(own + size) // MIB + 1:,} MiB, and all the models together may take "
                f"{limit // MIB:,} MiB. Raise --memory-mb, or serve a smaller model."
            )
        # Other programs may have taken memory since the budget was set.
        while shared.held[device] > own and (shared.held[device] + size > limit or size > free_bytes()):
            if not shared.unload_one(device):
                raise NoRoom("Other models hold the memory that it needs, and they are busy.")
        shared.held[device] += size
        self._held[device] += size

    def close(self) -> None:
        if self.shared:
            self.shared.held -= self._held
        self._held.clear()
