"""The JSON that several protocols share: usage, timings, logprobs and audio codes.

In any struct, a field that is UNSET is left out of the JSON.
"""

from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import Annotated, TypeVar, cast

import msgspec
from msgspec import Meta, Struct

from app.chat.reply import AudioFrame, Content, Part
from app.serving.requests.stats import RequestStats
from engine import Logprob, Tokenizer

T = TypeVar("T")
Metadata = Annotated[dict[str, Annotated[str, Meta(max_length=512)]], Meta(max_length=16)]
ToolName = Annotated[str, Meta(min_length=1, max_length=128)]

Codes = list[list[int]]  # a list for each codebook


class StreamOptions(Struct):
    include_usage: bool | None = None


def encoded(value: T) -> T:
    """A value as its JSON, which msgspec later copies into the reply as it is. Nothing else may read it.

    A reply can have millions of logprobs or floats. As objects they take several times the memory, and
    encoding them all at the end would pause every stream.
    """
    return cast(T, msgspec.Raw(msgspec.json.encode(value)))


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


class TopLogprob(Struct, gc=False):
    token: str
    logprob: float
    bytes: list[int]


class TokenLogprob(TopLogprob):
    top_logprobs: list[TopLogprob]


def token_logprobs(logprobs: Sequence[Logprob], tokenizer: Tokenizer) -> list[TokenLogprob]:
    def spell(token: int, logprob: float, shown: str | None = None) -> tuple[str, float, list[int]]:
        spelt = shown.encode() if shown else tokenizer.token_bytes(token)
        return spelt.decode(errors="backslashreplace"), logprob, list(spelt)

    def entry(sampled: Logprob) -> TokenLogprob:
        shown = sampled.shown
        top = [
            TopLogprob(*spell(token, value, shown if token == sampled.token else None))
            for token, value in sampled.top
        ]
        return TokenLogprob(*spell(sampled.token, sampled.value, shown), top)

    return [encoded(entry(each)) for each in logprobs]


class TextPart(Struct, tag="text"):
    text: str


class CodesPart(Struct, tag="codes"):
    codes: Codes


def by_codebook(frames: Iterable[Sequence[int]]) -> Codes:
    return [list(codebook) for codebook in zip(*frames, strict=True)]


def interleaved(parts: list[Part]) -> list[TextPart | CodesPart]:
    """A choice's text and audio in their order, with neighbours of one kind merged."""
    merged: list[TextPart | CodesPart] = []
    for kind, run in groupby((part for part in parts if isinstance(part, Content | AudioFrame)), key=type):
        if kind is Content:
            merged.append(TextPart("".join(part.text for part in run if isinstance(part, Content))))
        else:
            merged.append(CodesPart(by_codebook(part.codes for part in run if isinstance(part, AudioFrame))))
    return merged
