"""A request's statistics, as the `usage` and `timings` of its reply."""

from msgspec import Struct

from app.serving.requests.stats import RequestStats


class PromptTokensDetails(Struct):
    cached_tokens: int


class CompletionTokensDetails(Struct):
    """Drafts from the conversation count as predictions too. Rejected ones are not completion tokens."""

    reasoning_tokens: int
    accepted_prediction_tokens: int
    rejected_prediction_tokens: int


class Usage(Struct):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptTokensDetails
    completion_tokens_details: CompletionTokensDetails


class Timings(Struct):
    """The keys that chat UIs read. `prompt_n` leaves out the cached tokens, which are `cache_n`."""

    time_to_first_token_ms: float
    prompt_n: int
    prompt_ms: float
    cache_n: int
    predicted_n: int
    predicted_ms: float
    predicted_per_second: float


def usage_of(stats: RequestStats) -> Usage:
    return Usage(
        prompt_tokens=stats.prompt_tokens,
        completion_tokens=stats.generated_tokens,
        total_tokens=stats.prompt_tokens + stats.generated_tokens,
        prompt_tokens_details=PromptTokensDetails(stats.cached_tokens),
        completion_tokens_details=CompletionTokensDetails(
            stats.reasoning_tokens, stats.accepted_draft_tokens, stats.rejected_draft_tokens
        ),
    )


def timings_of(stats: RequestStats) -> Timings:
    return Timings(
        time_to_first_token_ms=milliseconds(stats.time_to_first_token),
        prompt_n=stats.prompt_tokens - stats.cached_tokens,
        prompt_ms=milliseconds(stats.prefill_time),
        cache_n=stats.cached_tokens,
        predicted_n=stats.generated_tokens,
        predicted_ms=milliseconds(stats.decode_time),
        predicted_per_second=round(stats.decode_rate, 2),
    )


def milliseconds(seconds: float) -> float:
    return round(seconds * 1000, 2)
