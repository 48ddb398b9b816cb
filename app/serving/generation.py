"""A running request, as the event loop sees it."""

import asyncio
from collections.abc import AsyncIterator

from app.errors import ApiError
from app.serving.stats import Tally
from engine import Engine, Event, Failed, Output, Queued, Request, Started

# Tokens that may wait for a client, beyond what the socket's buffers hold.
MOST_UNREAD = 4096
TOO_SLOW = "The reply was read too slowly, so it was ended."
# For each cause, the outcome that is counted, the status and the code.
FAILURES = {
    "fault": ("failed", 500, "generation_failed"),
    "grammar": ("rejected", 400, "invalid_json_schema"),
    "engine_stopped": ("failed", 503, "unavailable"),
}


class Generation:
    def __init__(self, engine: Engine, request: Request, tally: Tally) -> None:
        self.tally = tally
        self.outcome: str | None = None  # set by whatever ends it first
        self._unfinished = len(request.prompts) * request.choices
        self.failure: ApiError | None = None
        self._unread: list[Output | Queued] = []
        self._news = asyncio.Event()
        loop = asyncio.get_running_loop()
        self._job = engine.submit(request, lambda event: loop.call_soon_threadsafe(self._receive, event))

    def cancel(self) -> None:
        self._end("cancelled")

    def fail(self) -> None:
        """The reply could not be delivered, however the engine fared."""
        if not self.failure:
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
        if self.failure:
            raise self.failure

    def _receive(self, event: Event) -> None:
        match event:
            case Started():
                self.tally.start(event)
            case Failed():
                outcome, status, code = FAILURES[event.cause]
                self._end(outcome, ApiError(event.message, status=status, code=code))
            case Queued():
                self._deliver(event)
            case Output():
                self.tally.count(event)
                self._unfinished -= event.finish_reason is not None
                self._deliver(event)

    def _deliver(self, event: Output | Queued) -> None:
        if self.outcome:
            return
        self._unread.append(event)
        self._news.set()
        if not self._unfinished:
            self._end("completed")
        elif len(self._unread) > MOST_UNREAD:
            self._unread.clear()
            self._end("cancelled", ApiError(TOO_SLOW, status=408, code="slow_reader"))

    def _end(self, outcome: str, failure: ApiError | None = None) -> None:
        if not self.outcome:
            self.outcome, self.failure = outcome, failure
            self._job.cancel()
            self._news.set()
