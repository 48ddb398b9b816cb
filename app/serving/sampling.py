"""Layers sampling values: a request's own over the server's settings, and those over the model's."""

from msgspec import Struct
from msgspec.structs import replace

from engine import Sampling

# The settings and the requests both have these fields, under the engine's own names.
SHARED = (
    "temperature", "top_p", "top_k", "min_p", "max_tokens", "frequency_penalty", "presence_penalty",
    "repetition_penalty", "repeat_last_n", "no_repeat_ngram_size",
)  # fmt: skip
ABSENT_UNLESS_POSITIVE = ("max_tokens", "top_k")


def overridden(base: Sampling, source: Struct, stops: list[str]) -> Sampling:
    """`base`, with the values that `source` gives. The stops are added to its own."""
    given = {}
    for name in SHARED:
        value = getattr(source, name)
        if value is not None and not (name in ABSENT_UNLESS_POSITIVE and value <= 0):
            given[name] = value
    return replace(base, **given, stop=(*base.stop, *filter(None, stops)))
