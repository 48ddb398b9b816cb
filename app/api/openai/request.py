"""The fields that every request to generate takes. Null means absent."""

from typing import Annotated, Any

from msgspec import Meta
from msgspec.structs import replace

from app import limits
from app.api.openai.content import unreadable
from app.api.openai.reasoning import ReasoningRequest
from app.errors import ApiError, refuse_unsupported, unsupported
from app.limits import NgramSize, Penalty, RepetitionPenalty, Share, Stop, Temperature
from app.serving.models.served_model import ServedModel
from app.serving.sampling import overridden
from engine import Sampling


class GenerationRequest(ReasoningRequest, kw_only=True):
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
    stop_token_ids: Annotated[list[int], Meta(max_length=limits.STOPS)] | None = None
    cache_salt: Annotated[str, Meta(max_length=1024)] | None = None

    # Known so that they can be refused, since ignoring them would change the reply.
    prompt_logprobs: int | None = None
    min_tokens: int | None = None
    use_beam_search: bool | None = None
    include_stop_str_in_output: bool | None = None
    truncate_prompt_tokens: int | None = None
    prompt_embeds: Any = None
    images: Any = None
    image_data: Any = None


def check_supported(request: GenerationRequest) -> None:
    if request.prompt_logprobs is not None:
        advice = "To score a prompt, send it to /v1/completions with 'echo' and 'logprobs'."
        raise unsupported("prompt_logprobs", f"'prompt_logprobs' is not supported. {advice}")
    for field in ("images", "image_data"):
        if getattr(request, field):
            raise unreadable(f"This model reads only text, not images. Remove '{field}'.", field)
    refuse_unsupported(
        {
            "min_tokens": (request.min_tokens or 0) > 0 and not request.ignore_eos,
            "use_beam_search": request.use_beam_search,
            "include_stop_str_in_output": request.include_stop_str_in_output and request.stop,
            "truncate_prompt_tokens": request.truncate_prompt_tokens,
            "prompt_embeds": request.prompt_embeds,
        }
    )


def sampling_for(request: GenerationRequest, served: ServedModel) -> Sampling:
    check_supported(request)
    if request.repetition_penalty is None:
        request = replace(request, repetition_penalty=request.repeat_penalty)
    stops = [request.stop] if isinstance(request.stop, str) else request.stop
    biases = request.logit_bias or {}
    return replace(
        overridden(served.sampling, request, stops or []),
        seed=None if request.seed == -1 else request.seed,
        ignore_eos=bool(request.ignore_eos),
        end_tokens=end_tokens_of(request, served.model.size),
        logit_bias={token_id(key, served.model.size): bias for key, bias in biases.items()},
    )


def end_tokens_of(request: GenerationRequest, vocab_size: int) -> frozenset[int]:
    tokens = frozenset(request.stop_token_ids or ())
    if not all(0 <= token < vocab_size for token in tokens):
        message = f"'stop_token_ids' must be token ids from 0 to {vocab_size - 1}."
        raise ApiError(message, param="stop_token_ids", code="invalid_value")
    return tokens


def token_id(key: str, vocab_size: int) -> int:
    if not (key.isascii() and key.isdigit() and len(key) < 10 and int(key) < vocab_size):
        message = f"The keys of 'logit_bias' must be token ids from 0 to {vocab_size - 1}, not {key[:40]!r}."
        raise ApiError(message, param="logit_bias", code="invalid_value")
    return int(key)
