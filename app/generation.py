"""A running request, as the event loop sees it."""

import asyncio
from collections.abc import AsyncIterator

from app.errors import ApiError
from app.tally import Tally
from engine import Engine, Event, Failed, Output, Queued, Request, Started


class Generation:
    def __init__(self, engine: Engine, request: Request, tally: Tally) -> None:
        self.tally = tally
        self.outcome: str | None = None  # set by whatever ends it first
        self._unfinished = len(request.prompts) * request.choices
        self._failure: str | None = None
        self._unread: list[Output | Queued] = []
        self._news = asyncio.Event()
        loop = asyncio.get_running_loop()
        self._job = engine.submit(request, lambda event: loop.call_soon_threadsafe(self._receive, event))

    def cancel(self) -> None:
        self._end("cancelled")

    def fail(self) -> None:
        """The reply could not be delivered, however the engine fared."""
        self._end("failed")
        self.outcome = "failed"

    async def events(self) -> AsyncIterator[list[Output | Queued]]:
        """All that has come since the last batch, so that a slow reader gets fewer, larger writes."""
        while self._unread or not self.outcome:
            if self._unread:
                batch, self._unread = self._unread, []
                yield batch
            else:
                self._news.clear()
                await self._news.wait()
        if self._failure:
            raise ApiError(self._failure, status=500, code="generation_failed")

    def _receive(self, event: Event) -> None:
        if isinstance(event, Started):
            self.tally.start(event)
            return
        if isinstance(event, Failed):
            self._end("failed", event.message)
            return
        self._unread.append(event)
        self._news.set()
        if isinstance(event, Output):
            self.tally.count(event)
            self._unfinished -= event.finish_reason is not None
            if not self._unfinished:
                self._end("completed")

    def _end(self, outcome: str, failure: str | None = None) -> None:
        if not self.outcome:
            self.outcome, self._failure = outcome, failure
            self._job.cancel()
            self._news.set()
