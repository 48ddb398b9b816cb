"""What a server needs of its history, whether the file is its own or another process's."""

import asyncio
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

from app.history.database import Database
from app.history.store import Store

UPKEEP_SECONDS = 1


class History(Protocol):
    def store_for(self, owner: str, charge: Callable[[int], None]) -> Store:
        """One request's view. `charge` is told of the bytes that it loads, and may raise."""

    async def maintain(self) -> None:
        """Expire what is due, and overwrite erased text, even if no request comes."""


class LocalHistory:
    def __init__(self, folder: Path, retention_days: float) -> None:
        self._database = Database(folder, retention_days)
        self._database.check()

    def store_for(self, owner: str, charge: Callable[[int], None]) -> Store:
        return Store(self._database, owner, charge)

    async def maintain(self) -> None:
        await self._database.maintain()


async def maintain_forever(history: History) -> None:
    while True:
        await history.maintain()
        await asyncio.sleep(UPKEEP_SECONDS)
