"""Structs that several endpoints share. A field that is UNSET is left out of the JSON."""

import secrets
from typing import Annotated, Literal

from msgspec import Meta, Struct

FinishReason = Literal["stop", "length"]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Metadata = Annotated[dict[str, Annotated[str, Meta(max_length=512)]], Meta(max_length=16)]


def new_id(kind: str) -> str:
    return f"{kind}_{secrets.token_hex(16)}"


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


class ContentPart(Struct):
    type: str = "text"
    text: str | None = None
    refusal: str | None = None


class TopLogprob(Struct):
    token: str
    logprob: float
    bytes: list[int]


class TokenLogprob(TopLogprob):
    top_logprobs: list[TopLogprob]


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
