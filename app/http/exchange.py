"""Follows each request from arrival to its end, where it is counted and logged exactly once."""

import asyncio
import logging
import re
import time
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import quote

from litestar.datastructures import Headers
from litestar.enums import ScopeType
from litestar.types import ASGIApp, HTTPScope, Message, Receive, Scope, Send

from app.api.openai.structs import new_id
from app.serving.generation import Generation
from app.serving.metrics import Metrics

log = logging.getLogger("rushlight.requests")
GENERATING_PATHS = ("/v1/chat/completions", "/v1/completions", "/v1/responses")
POLLED_PATHS = ("/health", "/ready", "/metrics")


@dataclass
class Exchange:
    id: str
    arrived: float = field(default_factory=time.perf_counter)
    owner: str = ""  # stands for the API key, if one was needed
    status: int = 500
    client_left: bool = False
    generation: Generation | None = None
    headers: dict[str, str] = field(default_factory=dict)  # added to the response's

    @staticmethod
    def of(scope: Scope) -> "Exchange":
        exchange: Exchange = scope["state"]["exchange"]
        return exchange

    @property
    def outcome(self) -> str:
        if self.generation and self.generation.outcome:
            return self.generation.outcome
        if self.client_left:
            return "cancelled"
        if self.status in (429, 503):
            return "overloaded"
        return "rejected" if 400 <= self.status < 500 else "failed"


class Accounting:
    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self._app, self._metrics = app, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != ScopeType.HTTP:
            await self._app(scope, receive, send)
            return
        exchange = scope.setdefault("state", {})["exchange"] = Exchange(request_id(scope))

        async def watched_receive() -> Any:
            message = await receive()
            exchange.client_left |= message["type"] == "http.disconnect"
            return message

        async def watched_send(message: Message) -> None:
            if message["type"] == "http.response.start":
                exchange.status = message["status"]
                added = exchange.headers | {"x-request-id": exchange.id}
                message["headers"] = [
                    *message["headers"],
                    *((k.encode(), v.encode()) for k, v in added.items()),
                ]
            await send(message)

        try:
            await self._app(scope, watched_receive, watched_send)
        except asyncio.CancelledError:  # how Ray Serve says so
            exchange.client_left = True
            raise
        finally:
            self._close(exchange, scope)

    def _close(self, exchange: Exchange, scope: HTTPScope) -> None:
        seconds = time.perf_counter() - exchange.arrived
        facts: dict[str, object] = {
            "id": exchange.id,
            "status": exchange.status,
            "ms": round(seconds * 1000, 1),
        }
        if scope["method"] == "POST" and scope["path"].rstrip("/") in GENERATING_PATHS:
            facts["outcome"] = exchange.outcome
            self._metrics.requests[exchange.outcome].inc()
        if exchange.generation:
            exchange.generation.cancel()
            self._metrics.request.observe(seconds)
            tally = exchange.generation.tally
            facts |= {
                "prompt_tokens": tally.prompt_tokens,
                "cached_tokens": tally.cached_tokens,
                "generated_tokens": tally.generated_tokens,
            }
            if tally.generated_tokens:
                timings = tally.timings()
                facts |= {
                    "first_token_ms": timings.time_to_first_token_ms,
                    "tokens_per_second": timings.predicted_per_second,
                }
        level = logging.DEBUG if scope["path"] in POLLED_PATHS else logging.INFO
        log.log(
            level,
            "%s %s",
            scope["method"],
            quote(scope["path"][:200], errors="replace"),
            extra={"facts": facts},
        )


def request_id(scope: Scope) -> str:
    given = Headers.from_scope(scope).get("x-request-id", "")
    return given if re.fullmatch(r"[\w.:-]{1,128}", given, re.ASCII) else new_id("req")
