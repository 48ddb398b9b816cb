"""The lines of a batch's two files."""

import codecs
from collections.abc import Iterator
from typing import Any, BinaryIO, Literal

import msgspec
from msgspec import Struct

from app import limits
from app.errors import ApiError
from app.http.body import decode

ID_PREFIX = "batch_req_"
CustomId = str | int | None


class RequestLine(Struct):
    custom_id: str | int
    url: str
    body: dict[str, Any]
    method: Literal["POST", "post"] = "POST"


class LineResponse(Struct):
    status_code: int
    request_id: str
    body: msgspec.Raw


class LineError(Struct):
    code: str | None
    message: str


class ResultLine(Struct):
    id: str  # it stands for the request's line and the run's settings, which is how a later run knows it
    custom_id: CustomId
    response: LineResponse | None  # None if the line was no request
    error: LineError | None


class Named(Struct):
    custom_id: CustomId = None


def numbered_lines(file: BinaryIO) -> Iterator[tuple[int, bytes]]:
    """Blank lines are left out. Of one that is too long to be a request, only the start is read."""
    number = 0
    while line := file.readline(limits.BODY_BYTES + 1):
        number += 1
        rest = line
        while len(rest) > limits.BODY_BYTES and not rest.endswith(b"\n"):
            rest = file.readline(limits.BODY_BYTES + 1)
        if len(line) <= limits.BODY_BYTES:
            line = line.removeprefix(codecs.BOM_UTF8).strip()
        if line:
            yield number, line


def parse_request(line: bytes) -> RequestLine:
    if len(line) > limits.BODY_BYTES:
        raise ApiError(f"It is longer than {limits.BODY_BYTES >> 20} MiB.", code="request_too_large")
    return decode(line, RequestLine)


def custom_id_in(line: bytes) -> CustomId:
    """Even a line that is no request may have one."""
    try:
        return decode(line, Named).custom_id
    except ApiError:
        return None
