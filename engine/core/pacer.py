"""Sizes the pieces in which prompts are read, from how long recent pieces took."""

# A live stream waits for the whole step. With none, only a cancellation or a newcomer does.
STREAMING_STEP_SECONDS = 0.1
QUIET_STEP_SECONDS = 1.0
# Below this, a step costs what reading the weights costs, so smaller pieces would buy nothing.
MIN_ROWS = 16
# Where the streams alone fill the step's time, prompts still get most of its rows, so that they get read.
MIN_ROWS_PER_STREAM = 3


class Pacer:
    def __init__(self, max_rows: int) -> None:
        self._max_rows = max_rows
        self._rows_per_second = 4.0 * MIN_ROWS

    def prompt_rows(self, streams: int) -> int:
        rows = int(self._rows_per_second * (STREAMING_STEP_SECONDS if streams else QUIET_STEP_SECONDS))
        return min(max(rows, MIN_ROWS, MIN_ROWS_PER_STREAM * streams), self._max_rows)

    def record(self, prompt_rows: int, seconds: float) -> None:
        if prompt_rows >= MIN_ROWS:
            self._rows_per_second = prompt_rows / max(seconds, 1e-6)
