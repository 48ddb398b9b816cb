"""A model as it is stored, whatever the format."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from engine.models.weights import Weights
from engine.request import Sampling
from engine.text.tokenizer import Tokenizer


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    weights: Weights
    tokenizer: Tokenizer
    end_tokens: frozenset[int]
    sampling: Sampling = field(default_factory=Sampling)
    chat_template: str | None = None
    named_tokens: Mapping[str, str] = field(default_factory=dict)
