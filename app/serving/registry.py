"""Finds a served model by the name in a request, and leases it to that request."""

import threading
from collections import Counter
from collections.abc import Callable, Iterator

from msgspec.structs import replace

from app.errors import ApiError
from app.serving.deployment import Deployment
from app.serving.generation import Generation
from app.serving.served_model import ServedModel
from app.serving.stats import RequestStats
from engine import Engine, Load, Request


class Lease:
    """One request's use of a model. Whatever it started on the model ends when the lease is released."""

    def __init__(self, served: ServedModel, name: str, on_release: Callable[["Lease"], None]) -> None:
        self.served = served
        self.name = name  # the one that the request used, which its reply repeats
        self.generation: Generation | None = None
        self._on_release = on_release

    @property
    def needs_engine(self) -> bool:
        """A finished reply does not, however long its client takes to read it."""
        return not (self.generation and self.generation.outcome)

    def generate(self, request: Request, arrived: float) -> Generation:
        stats = RequestStats(self.served.metrics, arrived, sum(map(len, request.prompts)))
        self.generation = Generation(self.served.engine, replace(request, adapter=self.served.adapter), stats)
        return self.generation

    def release(self) -> None:
        if self.generation:
            self.generation.cancel()
        self._on_release(self)


class ModelRegistry:
    """New requests go to the current deployment. One that was replaced retires once its leases have ended.

    Any thread may use it.
    """

    def __init__(self, deployment: Deployment) -> None:
        self._lock = threading.Lock()  # guards all of the below
        self.current = deployment
        self._retiring: list[Deployment] = []
        self._leases: set[Lease] = set()
        self._retired_preemptions: Counter[str] = Counter()  # by model
        self._is_draining = False

    def __iter__(self) -> Iterator[ServedModel]:
        return iter(self.current.models)

    @property
    def default(self) -> ServedModel:
        return self.current.models[0]

    @property
    def retiring(self) -> int:
        return len(self._retiring)

    @property
    def healthy(self) -> bool:
        with self._lock:
            return self.current.engine.healthy

    @property
    def admitting(self) -> bool:
        with self._lock:
            return self.current.engine.admitting

    def engines(self) -> list[Engine]:
        with self._lock:
            return [deployment.engine for deployment in (self.current, *self._retiring)]

    def find(self, name: str) -> ServedModel:
        by_name = {own: served for served in self for own in served.names}
        if name not in by_name:
            names = " or ".join(map(repr, by_name))
            message = f"The model {name[:200]!r} is not served here. Use {names}."
            raise ApiError(message, status=404, param="model", code="model_not_found")
        return by_name[name]

    def check_room(self, owner: str) -> None:
        """Raise if any request of this owner would be refused now."""
        with self._lock:
            self.current.engine.check_room(owner)

    def lease(self, name: str | None) -> Lease:
        with self._lock:
            name = name or self.default.names[0]
            lease = Lease(self.find(name), name, self._forget)
            self._leases.add(lease)
        return lease

    def loads(self) -> dict[str, Load]:
        """By model. Requests that are finishing on replaced weights count too."""
        loads = {}
        with self._lock:
            for served in self:
                name = served.names[0]
                each = [
                    deployment.engine.load(served.adapter) for deployment in (self.current, *self._retiring)
                ]
                loads[name] = Load(
                    running=sum(load.running for load in each),
                    waiting=sum(load.waiting for load in each),
                    cache_usage=max(load.cache_usage for load in each),
                    preemptions=sum(load.preemptions for load in each) + self._retired_preemptions[name],
                )
        return loads

    def switch_to(self, deployment: Deployment) -> bool:
        """Returns False, and changes nothing, if the server has begun to shut down."""
        with self._lock:
            if not self._is_draining:
                self._retiring.append(self.current)
                self.current = deployment
            return not self._is_draining

    def take_unused(self) -> list[Engine]:
        """The replaced engines that no request needs any more. The caller must close them."""
        with self._lock:
            if not self._retiring:
                return []
            needed = {lease.served.engine for lease in self._leases if lease.needs_engine}
            unused = [deployment for deployment in self._retiring if deployment.engine not in needed]
            for deployment in unused:
                self._retiring.remove(deployment)
                for served in deployment.models:
                    self._retired_preemptions[served.names[0]] += served.engine.load(
                        served.adapter
                    ).preemptions
        return [deployment.engine for deployment in unused]

    def drain(self) -> None:
        """Take no more requests, and no newer deployment. The open requests go on."""
        with self._lock:
            self._is_draining = True
        for engine in self.engines():
            engine.drain()

    def _forget(self, lease: Lease) -> None:
        with self._lock:
            self._leases.discard(lease)
