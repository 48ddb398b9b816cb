"""Sends a batch's lines through the server's own routes, in this process, many at a time."""

import asyncio
from collections.abc import Callable, Iterator
from typing import Any

import httpx
import msgspec

from app.api.table import ROUTES
from app.batch.ledger import Line
from app.batch.lines import LineError, LineResponse, RequestLine, ResultLine, custom_id_in, parse_request
from app.errors import ApiError, StartupError
from app.http.factory import create_app
from app.serving.service import Service

# A second batch's worth waits in the queue, so a place that falls free is taken in the next step.
REQUESTS_PER_PLACE = 2
RETRY_SECONDS = 0.2
# A conversation is left out, since a batch's lines run in no order.
URLS = [route.path for route in ROUTES.routes if route.request and "/conversations" not in route.path]


async def run_lines(
    service: Service, lines: Iterator[Line], on_result: Callable[[int, ResultLine], None]
) -> None:
    app: Any = create_app(service, ROUTES)
    places = service.models.engines()[0].max_batch

    async def keep_sending(client: httpx.AsyncClient) -> None:
        for line in lines:
            on_result(line.number, await result_of(line, client))
            await asyncio.sleep(0)  # a run of bad lines never waits, and Ctrl-C must get through

    async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://localhost") as client:
        senders = [asyncio.create_task(keep_sending(client)) for _ in range(REQUESTS_PER_PLACE * places)]
        try:
            await asyncio.gather(*senders)
        finally:
            for sender in senders:
                sender.cancel()


async def result_of(line: Line, client: httpx.AsyncClient) -> ResultLine:
    try:
        request = checked_request(line)
    except ApiError as error:
        failure = LineError(error.code or "invalid_request", f"Line {line.number}: {error.message}")
        return ResultLine(line.id, custom_id_in(line.text), None, failure)

    body = {name: value for name, value in request.body.items() if name not in ("stream", "stream_options")}
    reply = await send_when_there_is_room(client, request.url, msgspec.json.encode(body))
    response = LineResponse(reply.status_code, reply.headers["x-request-id"], msgspec.Raw(reply.content))
    return ResultLine(line.id, request.custom_id, response, error_in(reply))


def checked_request(line: Line) -> RequestLine:
    request = parse_request(line.text)
    if request.url not in URLS:
        raise ApiError(f"'url' must be one of {', '.join(URLS)}.", code="invalid_url")
    if line.first_number != line.number:
        raise ApiError(f"Line {line.first_number} has the same 'custom_id'.", code="duplicate_custom_id")
    return request


async def send_when_there_is_room(client: httpx.AsyncClient, url: str, body: bytes) -> httpx.Response:
    while "retry-after" in (reply := await client.post(url, content=body)).headers:
        await asyncio.sleep(RETRY_SECONDS)
    if reply.status_code == 503:
        raise StartupError("The engine has stopped. Run the same command again to go on from here.")
    return reply


def error_in(reply: httpx.Response) -> LineError | None:
    if reply.is_success:
        return None
    error = reply.json()["error"]
    return LineError(error.get("code") or error["type"], error["message"])
