"""What the whole process shares, whichever model a request names."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar, TypeVarTuple

from app.config.settings import Settings
from app.history.history import History, LocalHistory
from app.serving.metrics import Metrics
from app.serving.models.catalog import PlannedModel, check_names
from app.serving.models.deployment import Deployment
from app.serving.models.registry import ModelRegistry
from app.serving.models.slot import Slot
from app.serving.requests.memory import MemoryBudget
from engine import Engine

T = TypeVar("T")
Ts = TypeVarTuple("Ts")
# There are enough that a few slow schemas hold nobody up, and one API key never gets them all.
THREADS = 16
THREADS_PER_OWNER = 12


class Workers:
    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(THREADS, "prepare")
        self._shares = defaultdict[str, asyncio.Semaphore](lambda: asyncio.Semaphore(THREADS_PER_OWNER))

    async def run(self, owner: str, work: Callable[[*Ts], T], *arguments: *Ts) -> T:
        async with self._shares[owner]:
            return await asyncio.get_running_loop().run_in_executor(self._threads, work, *arguments)


class Service:
    def __init__(
        self,
        settings: Settings,
        engine: Engine,
        others: Sequence[PlannedModel] = (),
        history: History | None = None,
    ) -> None:
        """`settings` and `engine` are the first model's. The `others` are not loaded yet."""
        self.settings = settings
        self.metrics = Metrics()
        self.workers = Workers()
        self.memory = MemoryBudget()
        names = [model.name for model in engine.models]
        planned = [PlannedModel.of(settings, names, engine.model.task, engine.model.revision), *others]
        check_names(planned)
        self.models = ModelRegistry([Slot(each, self.metrics) for each in planned])
        self.models.slots[0].switch_to(Deployment(engine, settings))
        self.metrics.report_loads(self.models.loads)
        self.history = history or LocalHistory(settings.data_folder, settings.retention_days)
