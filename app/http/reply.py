"""Sends a generation to its client, streamed or whole, and cancels it if the client leaves."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Iterable
from functools import partial

import msgspec
from litestar.types import ASGIApp, Receive, Scope, Send
from msgspec import Struct

from app.errors import ApiError
from app.http.exchange import Exchange
from app.http.sending import send_whole
from app.http.sse import EventStream, encode_frames
from app.serving.generation import Generation
from engine import Output

CLIENT_LEFT = 499  # nginx's status for this; only the log ever sees it


class Writer(ABC):
    """Puts a generation's outputs into one protocol's JSON."""

    names_events = False  # each chunk's `type` is its event's name, and no [DONE] ends the stream

    def first_chunks(self) -> Iterable[Struct]:
        return ()

    @abstractmethod
    def chunks(self, output: Output) -> Iterable[Struct]: ...

    @abstractmethod
    def last_chunks(self) -> Iterable[Struct]: ...

    @abstractmethod
    def failure_chunks(self, error: ApiError) -> Iterable[Struct]: ...

    @abstractmethod
    def whole(self, outputs: list[Output]) -> Struct:
        """The unstreamed reply. It is called off the event loop."""

    async def conclude(self) -> None:  # noqa: B027
        """Called once every output has been written, before the client is told that the reply is over."""


def reply(generation: Generation, writer: Writer, streamed: bool) -> ASGIApp:
    async def respond(scope: Scope, receive: Receive, send: Send) -> None:
        watcher = asyncio.create_task(cancel_on_disconnect(generation, receive))
        try:
            if streamed:
                await send_stream(generation, writer, Exchange.of(scope), send)
            else:
                await send_unstreamed(generation, writer, send)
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


async def send_unstreamed(generation: Generation, writer: Writer, send: Send) -> None:
    outputs = [event async for batch in generation.events() for event in batch if isinstance(event, Output)]
    if generation.outcome != "completed":
        await send_whole(send, CLIENT_LEFT, b"")
        return
    body = await asyncio.to_thread(writer.whole, outputs)
    await writer.conclude()
    await send_whole(send, 200, msgspec.json.encode(body))


async def send_stream(generation: Generation, writer: Writer, exchange: Exchange, send: Send) -> None:
    frames = partial(encode_frames, named=writer.names_events)
    async with EventStream(send) as stream:
        ending = b""
        try:
            await stream.send(frames(writer.first_chunks()))
            async for batch in generation.events():
                outputs = [event for event in batch if isinstance(event, Output)]
                if len(outputs) < len(batch):
                    await stream.comment("queued")
                await stream.send(b"".join(frames(writer.chunks(output)) for output in outputs))
            if generation.outcome == "completed":
                await writer.conclude()
                ending = frames(writer.last_chunks())
                if not writer.names_events:
                    ending += b"data: [DONE]\n\n"
        except Exception as error:
            # The status has been sent already, and clients take a silent end for success.
            generation.fail()
            ending = frames(writer.failure_chunks(exchange.explain(error)))
        await stream.end(ending)
