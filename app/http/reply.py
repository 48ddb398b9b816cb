"""Sends a generation to its client, streamed or whole, and cancels it if the client leaves."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Iterable
from functools import partial
from typing import Any

import msgspec
from litestar.types import ASGIApp, Receive, Scope, Send
from msgspec import Struct

from app.errors import ApiError, as_api_error
from app.http.sending import send_body, send_head, send_whole
from app.serving.generation import Generation
from engine import Output

KEEP_ALIVE_SECONDS = 3.0
STREAM_HEADERS = {
    "content-type": "text/event-stream; charset=utf-8",
    "cache-control": "no-cache",
    "x-accel-buffering": "no",
}
# JSON allows these raw, but some clients split lines on them.
LINE_BREAKS = {c.encode(): b"\\u%04x" % ord(c) for c in "\u2028\u2029\u0085"}
CLIENT_LEFT = 499  # nginx's code; only the log ever sees it


class Writer(ABC):
    """Puts a generation's outputs into one endpoint's words."""

    names_events = False  # each chunk's `type` is its event's name, and no [DONE] follows

    def first_chunks(self) -> Iterable[Struct]:
        return ()

    @abstractmethod
    def chunks(self, output: Output) -> Iterable[Struct]: ...

    @abstractmethod
    def last_chunks(self) -> Iterable[Struct]:
        """Like `whole`, it is called off the event loop, and may take its time."""

    def failure(self, error: ApiError) -> Iterable[Struct]:
        return [error.body]

    @abstractmethod
    def whole(self, outputs: list[Output]) -> Struct: ...


def reply(generation: Generation, writer: Writer, streamed: bool) -> ASGIApp:
    async def respond(scope: Scope, receive: Receive, send: Send) -> None:
        watcher = asyncio.create_task(cancel_on_disconnect(generation, receive))
        try:
            await (stream if streamed else collect)(generation, writer, send)
        except Exception:
            generation.fail()
            raise
        finally:
            watcher.cancel()

    return respond


async def cancel_on_disconnect(generation: Generation, receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    generation.cancel()


async def collect(generation: Generation, writer: Writer, send: Send) -> None:
    outputs = [event async for batch in generation.events() for event in batch if isinstance(event, Output)]
    if generation.outcome == "completed":
        await send_whole(send, 200, msgspec.json.encode(await asyncio.to_thread(writer.whole, outputs)))
    else:
        await send_whole(send, CLIENT_LEFT, b"")


async def stream(generation: Generation, writer: Writer, send: Send) -> None:
    await send_head(send, 200, STREAM_HEADERS)
    frames = partial(encode_frames, named=writer.names_events)
    silent = True

    async def keep_alive() -> None:
        nonlocal silent
        while True:
            await asyncio.sleep(KEEP_ALIVE_SECONDS)
            if silent:
                await send_body(send, b": keep-alive\n\n", more=True)
            silent = True

    heartbeat = asyncio.create_task(keep_alive())
    try:
        if opening := frames(writer.first_chunks()):
            await send_body(send, opening, more=True)
        async for batch in generation.events():
            lines = (frames(writer.chunks(e)) if isinstance(e, Output) else b": queued\n\n" for e in batch)
            if body := b"".join(lines):
                silent = silent and not body.endswith(b"}\n\n")
                await send_body(send, body, more=True)
        ending = b""
        if generation.outcome == "completed":
            ending = frames(await asyncio.to_thread(writer.last_chunks)) + (
                b"" if writer.names_events else b"data: [DONE]\n\n"
            )
    except Exception as error:
        # The status has been sent, and clients take a silent end for success.
        generation.fail()
        ending = frames(writer.failure(as_api_error(error)))
    finally:
        heartbeat.cancel()
    await send_body(send, ending)


def encode_frames(chunks: Iterable[Any], named: bool) -> bytes:
    lines = []
    for chunk in chunks:
        lines += [f"event: {chunk.type}\n".encode()] if named else []
        lines += [b"data: ", msgspec.json.encode(chunk), b"\n\n"]
    data = b"".join(lines)
    if not data.isascii():
        for raw, escaped in LINE_BREAKS.items():
            data = data.replace(raw, escaped)
    return data
