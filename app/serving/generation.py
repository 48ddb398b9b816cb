"""A running request, as the event loop sees it."""

import asyncio
from collections.abc import AsyncIterator

from app.errors import ApiError
from app.serving.stats import RequestStats
from engine import Engine, Event, Failed, Output, Queued, Request, Started

# The tokens that may wait for a slow client, beyond what the socket's buffers hold.
MAX_UNREAD = 4096
TOO_SLOW = "The reply was read too slowly, so it was ended."
# For each cause of failure: the outcome that is counted, the status and the code.
FAILURES = {
    "fault": ("failed", 500, "generation_failed"),
    "grammar": ("rejected", 400, "invalid_json_schema"),
    "engine_stopped": ("failed", 503, "unavailable"),
}


def outcome_of(error_status: int) -> str:
    if error_status in (429, 503):
        return "overloaded"
    return "rejected" if 400 <= error_status < 500 else "failed"


class Generation:
    def __init__(self, engine: Engine, request: Request, stats: RequestStats) -> None:
        self.request = request
        self.stats = stats
        self.waits_for_client = True  # if not, its events are gathered as fast as the event loop can
        self.outcome: str | None = None  # set by whatever ends it first
        self._failure: ApiError | None = None
        self._unfinished_choices = len(request.prompts) * request.choices
        self._unread: list[Output | Queued] = []
        self._changed = asyncio.Event()
        loop = asyncio.get_running_loop()
        self._job = engine.submit(request, lambda event: loop.call_soon_threadsafe(self._receive, event))

    def cancel(self) -> None:
        self._end("cancelled")

    def fail(self, error: Exception) -> None:
        """The reply could not be delivered. That is its outcome, even if the engine completed it."""
        if not self._failure:
            outcome = outcome_of(error.status) if isinstance(error, ApiError) else "failed"
            self._end(outcome)
            self.outcome = outcome

    async def events(self) -> AsyncIterator[list[Output | Queued]]:
        """Yields all that has come since the last batch, so that a slow client gets fewer, larger writes."""
        while self._unread or not self.outcome:
            if self._unread:
                batch, self._unread = self._unread, []
                yield batch
            else:
                self._changed.clear()
                await self._changed.wait()
        if self._failure:
            raise self._failure

    def _receive(self, event: Event) -> None:
        match event:
            case Started():
                self.stats.record_start(event)
            case Failed():
                outcome, status, code = FAILURES[event.cause]
                self._end(outcome, ApiError(event.message, status=status, code=code))
            case Queued():
                self._deliver(event)
            case Output():
                self.stats.record_output(event)
                if event.finish_reason:
                    self._unfinished_choices -= 1
                self._deliver(event)

    def _deliver(self, event: Output | Queued) -> None:
        if self.outcome:
            return
        self._unread.append(event)
        self._changed.set()
        if not self._unfinished_choices:
            self._end("completed")
        elif self.waits_for_client and len(self._unread) > MAX_UNREAD:
            self._unread.clear()
            self._end("cancelled", ApiError(TOO_SLOW, status=408, code="slow_reader"))

    def _end(self, outcome: str, failure: ApiError | None = None) -> None:
        if not self.outcome:
            self.outcome = outcome
            self._failure = failure
            self._job.cancel()
            self._changed.set()
