"""Structs that several endpoints share. A field that is UNSET is left out of the JSON."""

from typing import Literal

from msgspec import Struct

FinishReason = Literal["stop", "length"]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class ErrorDetail(Struct):
    message: str
    type: str
    param: str | None
    code: str | None


class ErrorResponse(Struct):
    error: ErrorDetail


class Status(Struct):
    status: str


class StreamOptions(Struct):
    include_usage: bool | None = None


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
