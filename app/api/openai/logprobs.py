"""Logprobs, as chat completions and responses spell them."""

from collections.abc import Sequence
from typing import TypeVar, cast

import msgspec
from msgspec import Struct

from engine import Logprob, Tokenizer

T = TypeVar("T")


def encoded(value: T) -> T:
    """A value as its JSON, which msgspec later copies into the reply as it is. Nothing else may read it.

    A reply can have millions of logprobs. As objects they take several times the memory, and encoding them
    all at the end would pause every stream.
    """
    return cast(T, msgspec.Raw(msgspec.json.encode(value)))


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
