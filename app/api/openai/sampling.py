"""The request fields that every generating endpoint takes. Null means absent."""

from typing import Annotated

from msgspec import Meta, Struct

from app import limits

Temperature = Annotated[float, Meta(ge=0, le=2)]
Share = Annotated[float, Meta(ge=0, le=1)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
RepetitionPenalty = Annotated[float, Meta(ge=0.01, le=100)]
NgramSize = Annotated[int, Meta(ge=0, le=limits.NGRAM_SIZE)]
Stop = Annotated[str, Meta(max_length=limits.STOP_LENGTH)]
TopLogprobs = Annotated[int, Meta(ge=0, le=20)]


class GenerationRequest(Struct, kw_only=True):
    model: str | None = None
    stream: bool | None = None
    n: Annotated[int, Meta(ge=1, le=limits.CHOICES)] | None = None
    max_tokens: int | None = None
    temperature: Temperature | None = None
    top_p: Share | None = None
    top_k: int | None = None
    min_p: Share | None = None
    seed: int | None = None
    stop: Stop | Annotated[list[Stop], Meta(max_length=limits.STOPS)] | None = None
    frequency_penalty: Penalty | None = None
    presence_penalty: Penalty | None = None
    repetition_penalty: RepetitionPenalty | None = None
    repeat_penalty: RepetitionPenalty | None = None
    repeat_last_n: Annotated[int, Meta(ge=-1)] | None = None
    no_repeat_ngram_size: NgramSize | None = None
    logit_bias: dict[str, Annotated[float, Meta(ge=-100, le=100)]] | None = None
    ignore_eos: bool | None = None
    cache_salt: Annotated[str, Meta(max_length=1024)] | None = None
