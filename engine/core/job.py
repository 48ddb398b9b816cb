"""A request inside the engine."""

import logging
import random
from collections.abc import Callable
from itertools import islice

from engine.core.choice import Choice
from engine.model import Model
from engine.request import Event, Listener, Request

log = logging.getLogger("rushlight.engine")


class Job:
    """Only `cancel` may be called from outside the engine."""

    def __init__(self, request: Request, listener: Listener, on_end: Callable[["Job"], None]) -> None:
        self.request, self.on_end = request, on_end
        self.cancelled = False
        self.started: set[int] = set()  # the choices whose prompts have been announced
        self.active: list[Choice] = []
        self._unbegun = iter(range(len(request.prompts) * request.choices))
        self._seed = random.getrandbits(64) if request.sampling.seed is None else request.sampling.seed
        self._listener = listener

    def cancel(self) -> None:
        """Free the request's place at the next step. Harmless once it is over."""
        self.cancelled = True

    def begin_choices(self, model: Model, most_active: int) -> list[Choice]:
        indices = islice(self._unbegun, most_active - len(self.active))
        new = [Choice(self.request, index, self._seed, model) for index in indices]
        self.active += new
        return new

    def emit(self, event: Event) -> None:
        try:
            self._listener(event)
        except Exception:
            log.exception("A listener failed, so its request is cancelled")
            self.cancel()
