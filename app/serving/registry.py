"""Finds a served model by the name in a request, and leases it to that request."""

from collections.abc import Iterator, Sequence

from app.errors import ApiError
from app.serving.generation import Generation
from app.serving.served_model import ServedModel
from app.serving.stats import RequestStats
from engine import Request


class Lease:
    """One request's use of a model. Whatever it started on the model ends when the lease is released."""

    def __init__(self, served: ServedModel, name: str) -> None:
        self.served = served
        self.name = name  # the one that the request used, which its reply repeats
        self.generation: Generation | None = None

    def generate(self, request: Request, arrived: float) -> Generation:
        stats = RequestStats(self.served.metrics, arrived, sum(map(len, request.prompts)))
        self.generation = Generation(self.served.engine, request, stats)
        return self.generation

    def release(self) -> None:
        if self.generation:
            self.generation.cancel()


class ModelRegistry:
    def __init__(self, models: Sequence[ServedModel]) -> None:
        self.default = models[0]
        self._models = models
        self._by_name = {name: served for served in models for name in served.names}

    def __iter__(self) -> Iterator[ServedModel]:
        return iter(self._models)

    def find(self, name: str) -> ServedModel:
        if name not in self._by_name:
            names = " or ".join(map(repr, self._by_name))
            message = f"The model {name[:200]!r} is not served here. Use {names}."
            raise ApiError(message, status=404, param="model", code="model_not_found")
        return self._by_name[name]

    def lease(self, name: str | None) -> Lease:
        name = name or self.default.names[0]
        return Lease(self.find(name), name)
