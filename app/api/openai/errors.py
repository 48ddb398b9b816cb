"""Errors in OpenAI's format."""

from collections.abc import Mapping

from msgspec import Struct

from app.errors import ApiError, Subject
from app.http.errors import ErrorFormat

TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class ErrorDetail(Struct):
    message: str
    type: str
    param: str | None
    code: str | None


class ErrorResponse(Struct):
    error: ErrorDetail


def error_body(error: ApiError) -> ErrorResponse:
    kind = "server_error" if error.status >= 500 else TYPES.get(error.status, "invalid_request_error")
    return ErrorResponse(ErrorDetail(error.message, kind, error.param, error.code))


def openai_errors(fields: Mapping[Subject, str] | None = None) -> ErrorFormat:
    return ErrorFormat(ErrorResponse, error_body, fields or {})
