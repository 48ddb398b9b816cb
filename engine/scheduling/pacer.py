"""Sizes the pieces in which prompts are read, from how long recent pieces took."""

# A live stream waits for the whole step. With none, only a cancellation or a newcomer does.
STREAMING_STEP_SECONDS = 0.1
QUIET_STEP_SECONDS = 1.0
# Below this, a step costs what reading the weights costs, so smaller pieces would buy nothing.
MIN_ROWS = 16


class Pacer:
    def __init__(self, max_rows: int) -> None:
        self._max_rows = max_rows
        self._rows_per_second = 4.0 * MIN_ROWS

    def prompt_rows(self, streaming: bool) -> int:
        rows = int(self._rows_per_second * (STREAMING_STEP_SECONDS if streaming else QUIET_STEP_SECONDS))
        return min(max(rows, MIN_ROWS), self._max_rows)

    def record(self, prompt_rows: int, seconds: float) -> None:
        if prompt_rows >= MIN_ROWS:
            self._rows_per_second = prompt_rows / max(seconds, 1e-6)
