"""The routes for those who run the server: probes, metrics and the spec."""

from typing import Any

from litestar import Response, get
from litestar.di import NamedDependency

from app.api.openai.structs import Status
from app.errors import ApiError
from app.http.openapi import specification
from app.serving.service import Service
from engine import Unavailable


@get("/health")
async def health(service: NamedDependency[Service]) -> Status:
    if not service.engine.healthy:
        raise ApiError("The engine has stopped. Restart the server.", status=503, code="unavailable")
    return Status("ok")


@get("/ready")
async def ready(service: NamedDependency[Service]) -> Status:
    if not service.engine.admitting:
        raise Unavailable
    return Status("ok")


@get("/metrics")
async def metrics(service: NamedDependency[Service]) -> Response[bytes]:
    return Response(service.metrics.exposition(), media_type="text/plain; version=0.0.4")


@get("/openapi.json")
async def openapi() -> dict[str, Any]:
    return specification()
