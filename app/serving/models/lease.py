"""One request's use of a model."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import Future

from msgspec.structs import replace

from app.config.settings import Settings
from app.serving.models.deployment import Deployment
from app.serving.models.listing import Listing
from app.serving.models.served_model import ServedModel
from app.serving.requests.generation import Generation
from app.serving.requests.stats import RequestStats
from engine import Engine, Model, Request


class Lease:
    """It keeps the model loaded. Whatever it started on the model ends when it is released."""

    def __init__(
        self, listing: Listing, name: str, settings: Settings, on_release: Callable[["Lease"], None]
    ) -> None:
        self.listing = listing
        self.name = name  # the one that the request used, which its reply repeats
        self.settings = settings
        self.asked_at = time.monotonic()
        self.deployment: Deployment | None = None  # until the model has loaded
        self.generation: Generation | None = None
        self._on_release = on_release
        self._answer: Future[None] = Future()
        self._answer.set_running_or_notify_cancel()  # so that a cancelled request cannot cancel it

    @property
    def is_waiting(self) -> bool:
        return not self._answer.done()

    @property
    def needs_engine(self) -> bool:
        """A finished reply does not, however long its client takes to read it."""
        return self.deployment is not None and not (self.generation and self.generation.outcome)

    @property
    def engine(self) -> Engine:
        assert self.deployment
        return self.deployment.engine

    @property
    def model(self) -> Model:
        return self.engine.models[self.listing.adapter]

    @property
    def served(self) -> ServedModel:
        """Only for a model that generates."""
        assert self.deployment
        return self.deployment.models[self.listing.adapter]

    def grant(self, deployment: Deployment) -> None:
        self.deployment = deployment
        self._answer.set_result(None)

    def refuse(self, error: Exception) -> None:
        self._answer.set_exception(error)

    async def wait_until_loaded(self) -> None:
        if not self.deployment:
            await asyncio.wrap_future(self._answer)

    def generate(self, request: Request, arrived: float) -> Generation:
        stats = RequestStats(self.listing.metrics, arrived, sum(map(len, request.prompts)))
        self.generation = Generation(self.engine, replace(request, adapter=self.listing.adapter), stats)
        return self.generation

    def release(self) -> None:
        if self.generation:
            self.generation.cancel()
        self._on_release(self)
