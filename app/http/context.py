"""What a route's handler is given: its request, and the means to act on it."""

from collections.abc import Callable
from typing import Any, Protocol, TypeVar, TypeVarTuple

import msgspec
from litestar import Request as HttpRequest
from litestar.di import NamedDependency
from msgspec import Struct

from app.history.store import Store
from app.http.body import decode, name_field
from app.http.exchange import Exchange
from app.serving.generation import Generation
from app.serving.registry import Lease
from app.serving.service import Service
from engine import Request


class NamesModel(Protocol):
    model: str | None


Body = TypeVar("Body", bound=NamesModel)
Query = TypeVar("Query", bound=Struct)
T = TypeVar("T")
Ts = TypeVarTuple("Ts")


class RequestContext:
    def __init__(self, http: HttpRequest[Any, Any, Any], service: Service) -> None:
        self.http = http
        self.service = service
        self._exchange = Exchange.of(http.scope)

    @property
    def store(self) -> Store:
        """The stored history of the caller's API key."""
        return Store(self.service.database, self._exchange.owner)

    def query(self, kind: type[Query]) -> Query:
        try:
            return msgspec.convert(dict(self.http.query_params), kind, strict=False)
        except msgspec.ValidationError as error:
            raise name_field(str(error)) from None

    async def admit(self, kind: type[Body]) -> tuple[Body, Lease]:
        """Decode a request to generate, and lease the model that it names until the request ends."""
        raw = await self.http.body()
        # A request that would be refused anyway is not worth decoding.
        self.service.models.default.engine.check_room()
        body = await self.prepare(decode, raw, kind)
        self._exchange.lease = self.service.models.lease(body.model)
        return body, self._exchange.lease

    async def prepare(self, work: Callable[[*Ts], T], *arguments: *Ts) -> T:
        """Run work that grows with the size of the request, off the event loop."""
        return await self.service.workers.prepare(work, *arguments)

    def generate(self, lease: Lease, request: Request, dropped_tokens: int | None) -> Generation:
        generation = lease.generate(request, self._exchange.arrived)
        if dropped_tokens is not None:
            self._exchange.headers["x-dropped-prompt-tokens"] = str(dropped_tokens)
        return generation


# A handler's parameter of this type must be called `context`.
Context = NamedDependency[RequestContext]
