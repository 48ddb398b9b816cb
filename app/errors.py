"""Errors, and the one place where they become HTTP."""

import logging
from collections.abc import Mapping

from litestar.exceptions import HTTPException

from app import limits
from app.api.openai.structs import ErrorDetail, ErrorResponse
from engine import PromptTooLong, QueueFull, Unavailable, UnknownCharacter

log = logging.getLogger("rushlight")
TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class StartupError(Exception):
    """The server cannot start. The message is all that the user sees."""


class ApiError(Exception):
    def __init__(
        self,
        message: str,
        *,
        status: int = 400,
        param: str | None = None,
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.headers = dict(headers or {})
        kind = "server_error" if status >= 500 else TYPES.get(status, "invalid_request_error")
        self.body = ErrorResponse(ErrorDetail(message, kind, param, code))

    @staticmethod
    def too_long(error: PromptTooLong, param: str) -> "ApiError":
        return ApiError(
            f"The prompt is too long: {error.tokens} tokens. This model's maximum context length is "
            f"{error.context} tokens, the reply included. Shorten the {param}.",
            param=param,
            code="context_length_exceeded",
        )


def required(param: str) -> ApiError:
    return ApiError(f"'{param}' is required.", param=param, code="missing_required_parameter")


def unsupported(param: str, message: str) -> ApiError:
    return ApiError(message, param=param, code="unsupported_parameter")


def refuse_unsupported(asked: Mapping[str, object]) -> None:
    for name, is_asked in asked.items():
        if is_asked:
            raise unsupported(name, f"This server does not support that value of '{name}'. Leave it out.")


def as_api_error(error: Exception) -> ApiError:
    match error:
        case ApiError():
            return error
        case PromptTooLong():
            return ApiError.too_long(error, "messages")
        case UnknownCharacter():
            message = f"This model has no token for the character {error.character!r}. Leave it out."
            return ApiError(message, code="unknown_character")
        case QueueFull():
            message = "The server's queue is full. Try again shortly."
            return ApiError(message, status=429, code="queue_full", headers={"Retry-After": "1"})
        case Unavailable():
            return ApiError(
                "The server is shutting down, or its engine has stopped.", status=503, code="unavailable"
            )
        case HTTPException(status_code=404):
            message = "There is no such route. The API is under /v1, and /openapi.json describes it."
            return ApiError(message, status=404, code="unknown_url")
        case HTTPException(status_code=405):
            message = "This route does not take that method. /openapi.json describes it."
            return ApiError(message, status=405, code="method_not_allowed", headers=error.headers)
        case HTTPException(status_code=413):
            message = f"The body is larger than {limits.BODY_BYTES >> 20} MiB. Send less."
            return ApiError(message, status=413, code="request_too_large")
        case HTTPException() if error.status_code < 500:
            return ApiError(error.detail, status=error.status_code)
    log.error("A request failed", exc_info=error)
    return ApiError("The server failed. Its log has the cause.", status=500, code="internal_error")
