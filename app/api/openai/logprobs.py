"""Logprobs, as chat completions and responses spell them."""

from collections.abc import Sequence

from msgspec import Struct

from engine import Logprob, Tokenizer


class TopLogprob(Struct):
    token: str
    logprob: float
    bytes: list[int]


class TokenLogprob(TopLogprob):
    top_logprobs: list[TopLogprob]


def token_logprobs(logprobs: Sequence[Logprob], tokenizer: Tokenizer) -> list[TokenLogprob]:
    def spell(token: int, logprob: float) -> tuple[str, float, list[int]]:
        spelt = tokenizer.token_bytes(token)
        return spelt.decode(errors="backslashreplace"), logprob, list(spelt)

    return [
        TokenLogprob(*spell(each.token, each.value), [TopLogprob(*spell(*other)) for other in each.top])
        for each in logprobs
    ]
