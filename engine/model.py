"""What is known about the model being served, apart from its weights."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from engine.audio import Codes
from engine.request import Sampling
from engine.text.tokenizer import Tokenizer


@dataclass(frozen=True, kw_only=True)
class Model:
    name: str
    parameters: int
    context: int
    tokenizer: Tokenizer
    end_tokens: frozenset[int]
    codes: Codes | None
    sampling: Sampling  # the model's own defaults
    chat_template: str | None
    tool_template: str | None
    named_tokens: Mapping[str, str]  # `bos_token` and the like, for the template
    precision: str
    runs_on: str  # the back end, and its device or instruction set
    notices: tuple[str, ...] = ()  # what the user should be told at start-up

    @cached_property
    def size(self) -> int:
        """One more than the highest token that means something. The network may have more, as padding."""
        return max(self.tokenizer.size, self.codes.tokens.stop if self.codes else 0)

    @cached_property
    def gaps(self) -> list[int]:
        """The tokens below `size` that mean nothing, and so are never drawn."""
        textless = [*self.tokenizer.gaps, *range(self.tokenizer.size, self.size)]
        return [token for token in textless if not self.codes or token not in self.codes.tokens]

    def ends_for(self, sampling: Sampling) -> frozenset[int]:
        """A control token has no text, so a stop that names one makes it an end token."""
        named = self.tokenizer.special.intersection(map(self.tokenizer.added.get, sampling.stop))
        return named if sampling.ignore_eos else named | self.end_tokens
