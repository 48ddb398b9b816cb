"""Sizes each step's prefill budget from how fast recent chunks were prefilled."""

# A decoding sequence waits for the whole step. With none, only a new request does, for two steps at most.
DECODING_STEP_SECONDS = 0.1
QUIET_STEP_SECONDS = 0.5
# Below this, a step costs what reading the weights costs, so a smaller chunk would be no quicker.
MIN_TOKENS = 16
# When decoding alone fills the step's time, prefill still gets most of its rows, so that it makes progress.
MIN_TOKENS_PER_DECODE = 3


class Pacer:
    def __init__(self, max_tokens: int) -> None:
        self._max_tokens = max_tokens
        self._tokens_per_second = 8.0 * MIN_TOKENS  # a cautious guess, until a chunk has been timed

    def prefill_budget(self, decoding: int) -> int:
        seconds = DECODING_STEP_SECONDS if decoding else QUIET_STEP_SECONDS
        floor = max(MIN_TOKENS, MIN_TOKENS_PER_DECODE * decoding)
        return min(max(int(self._tokens_per_second * seconds), floor), self._max_tokens)

    def record(self, prefill_tokens: int, seconds: float) -> None:
        if prefill_tokens >= MIN_TOKENS:
            self._tokens_per_second = prefill_tokens / max(seconds, 1e-6)
