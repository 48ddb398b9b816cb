"""A request inside the engine."""

import logging
import random

from engine.generation.choice import Choice
from engine.model import Model
from engine.request import Event, Listener, Request

log = logging.getLogger("rushlight.engine")


class Job:
    """Only `cancel` may be called from outside the engine's thread."""

    def __init__(self, request: Request, listener: Listener) -> None:
        self.request = request
        self.cancelled = False
        self.started: set[int] = set()  # the choices whose prompts have been announced
        self.unfinished: list[Choice] = []
        self._listener = listener

    def cancel(self) -> None:
        """Free the request's place at the next step. Harmless once it is over."""
        self.cancelled = True

    def create_choices(self, model: Model) -> list[Choice]:
        seed = self.request.sampling.seed
        seed = random.getrandbits(64) if seed is None else seed
        count = len(self.request.prompts) * self.request.choices
        self.unfinished = [Choice(self.request, index, seed, model) for index in range(count)]
        return self.unfinished

    def emit(self, event: Event) -> None:
        try:
            self._listener(event)
        except Exception:
            log.exception("A listener failed, so its request is cancelled")
            self.cancel()
