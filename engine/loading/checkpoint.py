"""A model as it is stored, whatever the format."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from engine.backends.runner import Runner
from engine.request import Sampling
from engine.text.tokenizer import Tokenizer


@dataclass(frozen=True, kw_only=True)
class Conventions:
    """How a model is talked to, as far as some of its files say."""

    chat_template: str | None = None
    tool_template: str | None = None
    named_tokens: Mapping[str, str] = field(default_factory=dict)
    end_tokens: frozenset[int] = frozenset()

    def over(self, other: "Conventions") -> "Conventions":
        return Conventions(
            chat_template=self.chat_template or other.chat_template,
            tool_template=self.tool_template or other.tool_template,
            named_tokens={**other.named_tokens, **self.named_tokens},
            end_tokens=self.end_tokens | other.end_tokens,
        )


@dataclass(frozen=True)
class Vocabulary:
    tokenizer: Tokenizer
    conventions: Conventions
    notices: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Network:
    """Weights that are loaded, and ready to run."""

    runner: Runner
    parameters: int
    vocab_size: int
    window: int
    precision: str
    runs_on: str
    identity: str | None = None  # names all that its blocks' bits depend on, if it has blocks
    notices: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    """The two costly parts are read on demand, since settings may replace one."""

    network: Callable[[], Network]
    vocabulary: Callable[[], Vocabulary]
    conventions: Conventions = field(default_factory=Conventions)
    sampling: Sampling = field(default_factory=Sampling)
    start_is_end: bool = False  # it was trained on texts that only a BOS parts
