"""What the sampler keeps on the host, for each request and for each of its choices."""

import secrets
import struct
from collections.abc import Sequence
from hashlib import blake2b
from typing import NamedTuple

import numpy
from msgspec import Struct
from numpy.typing import NDArray

from engine.backends.runner import SampleParams
from engine.model import Model
from engine.request import Logprob, Request
from engine.sampling.calculator import Calculator
from engine.sampling.grammar import GrammarState, TimeAllowance
from engine.sampling.penalties import Penalties, TokenValues
from engine.sampling.thinking import ThinkingState

# Below this, dividing by the temperature only risks overflow.
GREEDY_TEMPERATURE = 1e-5
EMPTY_HASH = blake2b(digest_size=8)  # copying it is quicker than making a new one
RANDOM_KEY = struct.Struct("<QQII")  # the seed, the choice, the position and the stream


class SampledToken(Struct):
    token: int
    logprob: Logprob | None
    codes: Sequence[int]  # audio codes, if the token stands for sound
    ends_reply: bool  # it is an end token, or it completes the grammar


class LogitEdits(NamedTuple):
    """The changes to one row of logits, in the order in which they are made."""

    repetition_penalties: TokenValues | None
    bias: TokenValues | None
    shifts: TokenValues | None  # from the frequency and presence penalties and the n-gram ban
    banned: NDArray[numpy.bool_] | None  # a mask over the vocabulary


class SamplingPlan:
    """The part that a request's choices share, worked out once."""

    def __init__(self, request: Request, model: Model) -> None:
        sampling = request.sampling
        self.request = request
        self.model = model
        self.end_tokens = model.ends_for(sampling)
        self.bias = TokenValues.of(sampling.logit_bias)
        self.grammar_time = TimeAllowance()
        is_greedy = sampling.temperature < GREEDY_TEMPERATURE or sampling.top_k == 1 or sampling.top_p == 0
        self.temperature = 0.0 if is_greedy else sampling.temperature


class SamplerState:
    def __init__(self, plan: SamplingPlan, index: int) -> None:
        """`index` counts through the choices of all the request's prompts."""
        request = plan.request
        prompt_index, self._choice_index = divmod(index, request.choices)
        self.tokens = list(request.prompts[prompt_index])  # then the reply too, whatever the window drops
        self.top_logprobs = request.top_logprobs
        self.end_tokens = plan.end_tokens
        self._plan = plan
        self._filters = (
            plan.temperature,
            request.sampling.top_k,
            request.sampling.top_p,
            request.sampling.min_p,
        )
        # With a seed, a prompt gets the same replies wherever it stands in a batch. Without, all differ.
        seed = request.sampling.seed
        self._seed = secrets.randbits(64) if seed is None else seed % 2**64
        self._penalties = Penalties.of(request.sampling, len(self.tokens))
        self._grammar = GrammarState(request.grammar, plan.end_tokens) if request.grammar else None
        self._thinking = ThinkingState.of(request, plan.model.tokenizer)
        self._calculator = Calculator.of(request, plan.model)
        # Whether sampling takes more than `params`, so that each token must be known before the next.
        self.is_stepwise = bool(
            self._penalties or plan.bias or self._grammar or self._thinking or self._calculator
        )

    def edits(self) -> LogitEdits:
        """What to change in the next token's logits."""
        penalties = self._penalties
        return LogitEdits(
            repetition_penalties=penalties.repetition_penalties(self.tokens) if penalties else None,
            bias=self._plan.bias,
            shifts=penalties.shifts(self.tokens) if penalties else None,
            banned=self._banned_tokens(),
        )

    def params(self, candidates: int, ahead: int = 0, stream: int = 0) -> SampleParams:
        """How to sample the next token, or a later one. `stream` tells apart several samples at one position.

        The random number depends on the seed, the choice and the position alone, so scheduling cannot
        change a reply.
        """
        temperature, top_k, top_p, min_p = self._filters
        uniform = 0.0
        if temperature:
            hasher = EMPTY_HASH.copy()
            hasher.update(RANDOM_KEY.pack(self._seed, self._choice_index, len(self.tokens) + ahead, stream))
            uniform = (int.from_bytes(hasher.digest()) >> 11) * 2.0**-53
        return SampleParams(temperature, top_k if top_k < candidates else 0, top_p, min_p, uniform)

    def calculated_token(self) -> int | None:
        """A calculator's result takes the sampled token's place, so no penalty or bias can change it."""
        if self._calculator and self._calculator.forced:
            return self._calculator.forced[0]
        return None

    def advance(self, token: int) -> bool:
        """Take in a sampled token. Returns whether it ends the reply."""
        self.tokens.append(token)
        if token in self.end_tokens:
            return True
        if not self.is_stepwise:
            return False
        if self._penalties:
            self._penalties.count_last(self.tokens)
        if self._calculator:
            self._calculator.advance(token)
        if not self._grammar:
            if self._thinking:
                self._thinking.advance(token)
            return False
        self._plan.grammar_time.add_token()
        with self._plan.grammar_time:
            if self._thinking:
                self._thinking.advance(token)  # it follows the grammar too, through a call in the reasoning
            self._grammar.advance(token)
        return self._grammar.is_complete

    def forced_tokens(self) -> list[int]:
        """The next tokens, as far as the grammar or the calculator leaves no choice."""
        if self._calculator:
            return list(self._calculator.forced)
        if not self._grammar:
            return []
        with self._plan.grammar_time:
            return self._grammar.forced_tokens()

    def _banned_tokens(self) -> NDArray[numpy.bool_] | None:
        closing_token = self._thinking.forced_token() if self._thinking else None
        if closing_token is not None:
            banned = numpy.ones(self._plan.model.vocab_size, bool)
            banned[closing_token] = False
            return banned
        if not self._grammar:
            return None
        with self._plan.grammar_time:
            return self._grammar.banned_tokens(may_end=self._thinking.may_end if self._thinking else None)
