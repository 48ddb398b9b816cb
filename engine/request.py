"""What goes into the engine, and the events that come out."""

from collections.abc import Callable, Mapping, Sequence
from typing import Literal

from msgspec import Struct


class Sampling(Struct, frozen=True, kw_only=True):
    """How tokens are chosen and when a reply ends. The defaults are OpenAI's."""

    max_tokens: int | None = None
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


class Request(Struct, frozen=True, kw_only=True):
    prompt: Sequence[int]
    sampling: Sampling = Sampling()
    choices: int = 1
    top_logprobs: int | None = None  # None: no logprobs at all
    continues_text: bool = False  # the reply goes on from the prompt's text, so a first space counts
    prediction: Sequence[int] = ()  # what the reply is expected to be; it only makes it faster


class Logprob(Struct, frozen=True):
    token: int
    value: float
    top: Sequence[tuple[int, float]]


FinishReason = Literal["stop", "length"]


class Queued(Struct, frozen=True):
    """The request has to wait for its turn."""


class Started(Struct, frozen=True):
    """The engine has begun to read the prompt."""

    time: float  # on the `time.perf_counter` clock, as in every event
    cached_tokens: int


class Output(Struct):
    """One generated token, with the text and logprobs that it releases, which may be none."""

    choice: int
    time: float
    token: int
    text: str
    logprobs: Sequence[Logprob]
    finish_reason: FinishReason | None
    accepted: bool = False  # the token had been drafted
    rejected: int = 0  # drafted tokens that this one proved wrong, or left over


class Failed(Struct, frozen=True):
    """The request is over, and no further event follows."""

    message: str


Event = Queued | Started | Output | Failed
# Called on the engine's thread, so it must only hand the event on.
Listener = Callable[[Event], object]
