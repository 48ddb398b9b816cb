"""Settles a request's sampling: its own fields, then the server's settings, then the model's."""

from msgspec.structs import replace

from app.api.openai.sampling import GenerationRequest
from app.config.settings import Settings
from app.errors import ApiError
from engine import Sampling

# Both the settings and a request have these, under the engine's own names.
SHARED = (
    "temperature", "top_p", "top_k", "min_p", "max_tokens", "frequency_penalty", "presence_penalty",
    "repetition_penalty", "repeat_last_n", "no_repeat_ngram_size",
)  # fmt: skip


def overlay(base: Sampling, source: Settings | GenerationRequest) -> Sampling:
    given = {name: value for name in SHARED if (value := getattr(source, name)) is not None}
    for name in ("max_tokens", "top_k"):
        if given.get(name, 1) <= 0:
            del given[name]
    stops = [source.stop] if isinstance(source.stop, str) else source.stop or ()
    return replace(base, **given, stop=(*base.stop, *filter(None, stops)))


def sampling_for(request: GenerationRequest, defaults: Sampling, vocabulary: int) -> Sampling:
    if request.repetition_penalty is None:
        request = replace(request, repetition_penalty=request.repeat_penalty)
    return replace(
        overlay(defaults, request),
        seed=None if request.seed == -1 else request.seed,
        ignore_eos=bool(request.ignore_eos),
        logit_bias={token_id(key, vocabulary): bias for key, bias in (request.logit_bias or {}).items()},
    )


def token_id(key: str, vocabulary: int) -> int:
    if not (key.isascii() and key.isdigit() and len(key) < 10 and int(key) < vocabulary):
        message = f"The keys of 'logit_bias' must be token ids from 0 to {vocabulary - 1}, not {key[:40]!r}."
        raise ApiError(message, param="logit_bias", code="invalid_value")
    return int(key)
