"""What is known about the model being served, apart from its weights."""

from collections.abc import Mapping
from dataclasses import dataclass

from engine.request import Sampling
from engine.text.tokenizer import Tokenizer


@dataclass(frozen=True, kw_only=True)
class Model:
    name: str
    parameters: int
    context: int
    tokenizer: Tokenizer
    end_tokens: frozenset[int]
    sampling: Sampling  # the model's own defaults
    chat_template: str | None
    named_tokens: Mapping[str, str]  # `bos_token` and the like, for the template
    precision: str
    runs_on: str  # the back end, and its device or instruction set
    notices: tuple[str, ...] = ()  # what the user should be told at start-up
