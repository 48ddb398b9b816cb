"""Logprobs, as chat completions and responses spell them."""

from collections.abc import Sequence

from msgspec import Struct

from app.api.openai.structs import encoded
from engine import Logprob, Tokenizer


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
