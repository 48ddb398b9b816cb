"""The fields that every request to generate takes. Null means absent."""

from typing import Annotated

from msgspec import Meta
from msgspec.structs import replace

from app import limits
from app.api.openai.guided import GuidedRequest
from app.errors import ApiError
from app.limits import NgramSize, Penalty, RepetitionPenalty, Share, Stop, Temperature
from app.serving.sampling import overridden
from app.serving.served_model import ServedModel
from engine import Sampling


class GenerationRequest(GuidedRequest, kw_only=True):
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


def sampling_for(request: GenerationRequest, served: ServedModel) -> Sampling:
    if request.repetition_penalty is None:
        request = replace(request, repetition_penalty=request.repeat_penalty)
    stops = [request.stop] if isinstance(request.stop, str) else request.stop
    biases = request.logit_bias or {}
    return replace(
        overridden(served.sampling, request, stops or []),
        seed=None if request.seed == -1 else request.seed,
        ignore_eos=bool(request.ignore_eos),
        logit_bias={token_id(key, served.model.size): bias for key, bias in biases.items()},
    )


def token_id(key: str, vocab_size: int) -> int:
    if not (key.isascii() and key.isdigit() and len(key) < 10 and int(key) < vocab_size):
        message = f"The keys of 'logit_bias' must be token ids from 0 to {vocab_size - 1}, not {key[:40]!r}."
        raise ApiError(message, param="logit_bias", code="invalid_value")
    return int(key)
