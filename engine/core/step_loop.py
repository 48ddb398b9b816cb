"""What an engine asks of its loop, whether the model generates or pools."""

from abc import ABC, abstractmethod
from collections.abc import Callable

import torch

from engine.core.job import Job
from engine.core.scheduler import Scheduler
from engine.model import Model


class StepLoop(ABC):
    def __init__(self, models: tuple[Model, ...], scheduler: Scheduler) -> None:
        self.models = models
        self.scheduler = scheduler
        self.steps = 0
        # Loading has just set this. Another model may change it before this one's thread first computes.
        self._torch_threads = torch.get_num_threads()

    def run(self, next_arrivals: Callable[[], list[Job] | None]) -> None:
        """Step until `next_arrivals` returns None. It blocks while there is nothing to do."""
        if torch.get_num_threads() != self._torch_threads:
            torch.set_num_threads(self._torch_threads)
        with torch.inference_mode():
            while (arrivals := next_arrivals()) is not None:
                self.step(arrivals)
                self.steps += 1

    @abstractmethod
    def step(self, arrivals: list[Job]) -> None: ...

    @abstractmethod
    def running_jobs(self) -> set[Job]:
        """Those in the batch. Any thread may ask."""
