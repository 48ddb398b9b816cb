"""Builds the ASGI app from its settings and a running engine."""

from typing import Any

from litestar import Litestar, Request, Response
from litestar.di import Provide
from litestar.types import ASGIApp

from app import limits
from app.errors import as_api_error
from app.http.access import Access
from app.http.exchange import Accounting, Exchange
from app.http.reply import CLIENT_LEFT
from app.routes import chat, completions, models, operations
from app.service import Service
from app.settings import Settings
from app.wire.common import ErrorResponse
from engine import Engine


def create_app(settings: Settings, engine: Engine) -> ASGIApp:
    service = Service(settings, engine)
    routes = Litestar(
        [
            chat.create_chat_completion,
            completions.create_completion,
            models.list_models,
            models.retrieve_model,
            operations.health,
            operations.metrics,
            operations.openapi,
        ],
        dependencies={"service": Provide(lambda: service, sync_to_thread=False)},
        exception_handlers={Exception: error_response},
        request_max_body_size=limits.BODY_BYTES,
        openapi_config=None,
        logging_config=None,
    )
    return Accounting(Access(routes, settings), service.metrics)


def error_response(request: Request[Any, Any, Any], error: Exception) -> Response[ErrorResponse | None]:
    if Exchange.of(request.scope).client_left:
        return Response(None, status_code=CLIENT_LEFT)
    failure = as_api_error(error)
    return Response(failure.body, status_code=failure.status, headers=failure.headers)
