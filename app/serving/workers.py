"""The threads that keep slow work off the event loop."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar, TypeVarTuple

from engine import QueueFull

T = TypeVar("T")
Ts = TypeVarTuple("Ts")
# There are enough that a few slow schemas hold nobody up.
PREPARING_THREADS = 16


class Workers:
    def __init__(self, max_preparing: int) -> None:
        self._preparers = ThreadPoolExecutor(PREPARING_THREADS, "prepare")
        self._preparing = 0
        self._max_preparing = max_preparing

    async def prepare(self, work: Callable[[*Ts], T], *arguments: *Ts) -> T:
        """Run work that grows with a request's size: decoding, templating, tokenising, compiling."""
        if self._preparing >= self._max_preparing:
            raise QueueFull
        self._preparing += 1
        try:
            return await asyncio.get_running_loop().run_in_executor(self._preparers, work, *arguments)
        finally:
            self._preparing -= 1
