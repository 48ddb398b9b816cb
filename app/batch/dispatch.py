"""Sends a batch's lines through the server's own routes, in this process, many at a time."""

import asyncio
from collections.abc import Callable, Iterator
from typing import Any

import httpx
import msgspec

from app.api.table import ROUTES
from app.batch.ledger import Line
from app.batch.lines import LineError, LineResponse, RequestLine, ResultLine, custom_id_in, parse_request
from app.batch.throttle import Throttle
from app.errors import ApiError, StartupError
from app.http.factory import create_app
from app.serving.service import Service

# A second batch's worth waits in the queue, so a place that falls free is taken in the next step.
REQUESTS_PER_PLACE = 2
# A line that is refused with nothing else in flight gets this many tries, and then fails.
TRIES_ALONE = 5
RETRY_SECONDS = 0.2
# A conversation is left out, since a batch's lines run in no order.
URLS = [route.path for route in ROUTES.routes if route.request and "/conversations" not in route.path]


class LocalClient:
    """Calls the server's routes with no socket."""

    def __init__(self, service: Service, most_in_flight: int) -> None:
        self.throttle = Throttle(most_in_flight)
        self._service = service
        self._app: Any = create_app(service, ROUTES)

    @property
    def engines_are_idle(self) -> bool:
        """They have work of their own at times, such as the prefill of the system prompt."""
        return not any(load.running or load.waiting for load in self._service.models.loads().values())

    async def post(self, url: str, body: bytes) -> httpx.Response:
        request = httpx.Request("POST", f"http://localhost{url}", content=body)
        reply = await httpx.ASGITransport(self._app).handle_async_request(request)
        await reply.aread()
        return reply


async def run_lines(
    service: Service, lines: Iterator[Line], on_result: Callable[[int, ResultLine], None]
) -> None:
    most_in_flight = REQUESTS_PER_PLACE * service.models.engines()[0].max_batch
    client = LocalClient(service, most_in_flight)

    async def keep_sending() -> None:
        for line in lines:
            on_result(line.number, await result_of(line, client))
            await asyncio.sleep(0)  # a run of bad lines never waits, and Ctrl-C must get through

    senders = [asyncio.create_task(keep_sending()) for _ in range(most_in_flight)]
    try:
        await asyncio.gather(*senders)
    finally:
        for sender in senders:
            sender.cancel()


async def result_of(line: Line, client: LocalClient) -> ResultLine:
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


async def send_when_there_is_room(client: LocalClient, url: str, body: bytes) -> httpx.Response:
    refusals_alone = 0
    while True:
        async with client.throttle.attempt() as attempt:
            reply = await client.post(url, body)
            attempt.was_refused = lacked_room(reply)
        if not attempt.was_refused:
            break
        if attempt.was_alone:
            refusals_alone += client.engines_are_idle
            if refusals_alone == TRIES_ALONE:
                return reply
            await asyncio.sleep(RETRY_SECONDS)
    if reply.status_code == 503:
        raise StartupError("The engine has stopped. Run the same command again to go on from here.")
    return reply


def lacked_room(reply: httpx.Response) -> bool:
    return "retry-after" in reply.headers


def error_in(reply: httpx.Response) -> LineError | None:
    if reply.is_success:
        return None
    error = reply.json()["error"]
    preface = "It was refused even with no other line in flight. " if lacked_room(reply) else ""
    return LineError(error.get("code") or error["type"], preface + error["message"])
