"""What goes into the engine, and the events that come out."""

from collections.abc import Callable, Mapping, Sequence
from typing import Literal

from msgspec import Struct

from engine.sampling.grammar import Grammar


class Sampling(Struct, frozen=True, kw_only=True):
    """How tokens are chosen and when a reply ends. The defaults are OpenAI's."""

    max_tokens: int | None = None  # 0 only reads the prompt
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    seed: int | None = None
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    repetition_penalty: float = 1.0
    repeat_last_n: int | None = None  # None: the reply; -1: prompt and reply; 0: off
    no_repeat_ngram_size: int = 0
    logit_bias: Mapping[int, float] = {}
    stop: Sequence[str] = ()
    ignore_eos: bool = False


class Thinking(Struct, frozen=True):
    """A `<think>` block at the start of the reply is to be parted from the answer."""

    is_open: bool = False  # the prompt has opened it
    budget: int | None = None  # after this many tokens of it, `closing` is forced
    closing: Sequence[int] = ()


class Request(Struct, frozen=True, kw_only=True):
    prompts: Sequence[Sequence[int]]
    sampling: Sampling = Sampling()
    choices: int = 1  # for each prompt
    top_logprobs: int | None = None  # None: no logprobs at all
    scores_prompt: bool = False  # give logprobs for the prompts' tokens too
    drops_space: bool = False  # a space that starts the reply is only padding
    prediction: Sequence[int] = ()  # what the reply is expected to be; it only makes it faster
    spoken: frozenset[int] = frozenset()  # control tokens that are spelt out in the reply
    thinking: Thinking | None = None
    grammar: Grammar | None = None
    cache_salt: str = ""  # blocks are shared only among requests with the same
    # If set, a reply goes on past the window: this many first tokens stay, and the older half of the rest go.
    keeps: int | None = None


class Logprob(Struct, frozen=True):
    token: int
    value: float
    top: Sequence[tuple[int, float]]


FinishReason = Literal["stop", "length"]


class Queued(Struct, frozen=True):
    """The request has to wait for its turn."""


class Started(Struct, frozen=True):
    """The engine has begun to read a prompt."""

    time: float  # on the `time.perf_counter` clock, as in every event
    prompt_tokens: int
    cached_tokens: int


class Output(Struct):
    """One generated token, with the text and logprobs that it releases, which may be none."""

    choice: int  # counted through all the prompts
    time: float
    token: int | None  # None if none was asked for
    text: str
    logprobs: Sequence[Logprob]
    finish_reason: FinishReason | None
    codes: Sequence[int] = ()  # one for each codebook; they come after the text
    own_logprob: Logprob | None = None
    prompt_logprobs: Sequence[Logprob] | None = (
        None  # from its second token, in its first choice's first output
    )
    reasoning: str = ""  # it comes before the text
    reasoning_tokens: int = 0  # so far, the markers included
    met_stop: bool = False  # a stop text has ended the reply
    accepted: bool = False  # the token had been drafted
    rejected: int = 0  # drafted tokens that this one proved wrong, or left over


class Failed(Struct, frozen=True):
    """The request is over, and no further event follows."""

    message: str
    cause: Literal["fault", "grammar", "engine_stopped"] = "fault"


Event = Queued | Started | Output | Failed
# Called on the engine's thread, so it must only hand the event on.
Listener = Callable[[Event], object]
