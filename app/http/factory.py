"""Builds the ASGI app around a service, which holds the settings and the engine."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

from litestar import Litestar, Request, Response
from litestar.di import Provide
from litestar.types import ASGIApp

from app import limits
from app.api import operations, page
from app.api.chat_completions import routes as chat
from app.api.completions import routes as completions
from app.api.conversations import routes as conversations
from app.api.models import routes as models
from app.api.openai.structs import ErrorResponse
from app.api.responses import routes as responses
from app.errors import ApiError, as_api_error
from app.history.store import Store
from app.http.access import Access
from app.http.exchange import POLLED_PATHS, Accounting, Exchange
from app.http.reply import CLIENT_LEFT
from app.serving.service import Service

ROUTES = [
    chat.create_chat_completion,
    completions.create_completion,
    responses.create_response,
    responses.retrieve_response,
    responses.delete_response,
    conversations.create_conversation,
    conversations.retrieve_conversation,
    conversations.delete_conversation,
    conversations.list_items,
    conversations.create_items,
    conversations.delete_item,
    models.list_models,
    models.retrieve_model,
    operations.health,
    operations.ready,
    operations.metrics,
    operations.openapi,
]
EXPIRY_SECONDS = 3600


def create_app(service: Service) -> ASGIApp:
    def store(request: Request[Any, Any, Any]) -> Store:
        return Store(service.database, Exchange.of(request.scope).owner)

    @asynccontextmanager
    async def expiring(_: Litestar) -> AsyncIterator[None]:
        task = asyncio.create_task(expire_history(service))
        yield
        task.cancel()

    routes = Litestar(
        [*ROUTES, *map(page.file_route, page.FILES)],
        dependencies={
            "service": Provide(lambda: service, sync_to_thread=False),
            "store": Provide(store, sync_to_thread=False),
        },
        exception_handlers={Exception: error_response},
        lifespan=[expiring],
        request_max_body_size=limits.BODY_BYTES,
        openapi_config=None,
        logging_config=None,
    )
    return Accounting(Access(routes, service.settings, [*POLLED_PATHS, *page.FILES]), service.metrics)


async def expire_history(service: Service) -> None:
    """For a server that nobody calls. Any use of the history does the same."""
    while True:
        await asyncio.sleep(EXPIRY_SECONDS)
        with suppress(ApiError):  # it has been logged
            await asyncio.to_thread(service.database.forget_expired)


def error_response(request: Request[Any, Any, Any], error: Exception) -> Response[ErrorResponse | None]:
    if Exchange.of(request.scope).client_left:
        return Response(None, status_code=CLIENT_LEFT)
    failure = as_api_error(error)
    return Response(failure.body, status_code=failure.status, headers=failure.headers)
