"""One reply in the making."""

import hashlib
import math
import struct
import time

from torch import Tensor

from engine.backends.runner import Draw, Runner
from engine.core.drafter import Drafter
from engine.model import Model
from engine.request import FinishReason, Logprob, Output, Request
from engine.sampling.grammar import Constraint
from engine.sampling.penalties import Penalties
from engine.sequence import Sequence
from engine.text.detokenizer import Detokenizer, Released

# Below this, dividing by the temperature only risks overflow.
GREEDY_TEMPERATURE = 1e-5
LOGPROB_FLOOR = -9999.0


class Choice(Sequence):
    def __init__(self, request: Request, index: int, seed: int, model: Model) -> None:
        """`index` counts through the choices of all the request's prompts."""
        self.prompt, sampling = request.prompts[index // request.choices], request.sampling
        super().__init__(self.prompt, request.cache_salt)
        self._whole = list(self.prompt)  # with what has been dropped from the window
        self.request, self.index = request, index
        self.leads = index % request.choices == 0  # it is the first to read its prompt
        self._seed, self._model = seed % 2**64, model
        limit = model.context if sampling.max_tokens is None else sampling.max_tokens
        self._max_length = len(self.prompt) + limit
        if request.keeps is None:
            self._max_length = min(self._max_length, model.context)
        self._ends = model.ends_for(sampling)
        self._penalties = Penalties(sampling, len(self.prompt)) if Penalties.needed(sampling) else None
        self._detokenizer = Detokenizer(model.tokenizer, request)
        self._constraint = Constraint(request.grammar, self._ends) if request.grammar else None
        self._closing: list[int] = []  # what is left to force of the end of its thinking
        self._drafter = Drafter(self.prompt, request.prediction)
        self._scores: list[Logprob] | None = [] if request.scores_prompt and self.leads else None
        self._logprobs: Tensor | None = None

    @property
    def first_sampled(self) -> int:
        return super().first_sampled if self._scores is None else len(self._scores)

    @property
    def fills_window(self) -> bool:
        return len(self.tokens) >= self._model.context

    def drop_older_half(self) -> None:
        keeps = min(self.request.keeps or 0, 3 * len(self.tokens) // 4)
        self.drop(keeps, -(-(len(self.tokens) - keeps) // 2))

    def score(self, logits: Tensor) -> None:
        """Take the rows that predict the prompt's next unscored tokens."""
        assert self._scores is not None
        for row in logits:
            self._scores.append(self._logprob(row.log_softmax(dim=0), self.prompt[len(self._scores) + 1]))

    def draft(self, limit: int, least_chance: float) -> list[int]:
        # The reply's last token is never run.
        room = min(self._max_length - len(self._whole), self._model.context - len(self.tokens))
        limit = max(min(limit, room - 1), 0)
        certain = self._constraint.certain_tokens()[:limit] if self._constraint else []
        return certain or self._drafter.draft(self._whole, limit, least_chance)

    def prepare(self, logits: Tensor, row: int) -> Draw:
        """Ready this choice's row of logits for drawing, and say how to draw."""
        if self.request.top_logprobs is not None:
            self._logprobs = logits[row].log_softmax(dim=0)
        if self._penalties:
            self._penalties.apply(logits[row], self._whole)
        if self._model.gaps:
            logits[row, self._model.gaps] = -math.inf
        if self._must_stop_thinking():
            logits[row].fill_(-math.inf)[self._closing[0]] = 0
        elif self._constraint:
            self._constraint.restrict(logits[row])
        return self._how_to_draw(self._model.size)

    def accept(self, token: int, runner: Runner, row: int) -> Output:
        scores, self._scores = self._scores, None
        if len(self._whole) == self._max_length:
            return Output(self.index, time.perf_counter(), None, "", [], "length", prompt_logprobs=scores)
        codes = self._codes(token, runner, row)
        self.tokens.append(token)
        self._whole.append(token)
        logprob = None if self._logprobs is None else self._logprob(self._logprobs, token)
        if ended := token in self._ends:
            released = Released()
        else:
            released = self._detokenizer.interrupt() if codes else self._detokenizer.push(token, logprob)
            ended = self._follow(token)
        reason: FinishReason | None = None
        if ended or self._detokenizer.stopped or len(self._whole) >= self._max_length:
            released = released.then(self._detokenizer.finish())
            reason = "stop" if ended or self._detokenizer.stopped else "length"
        return Output(
            self.index, time.perf_counter(), token, released.text, released.logprobs, reason,
            codes=codes, own_logprob=logprob, prompt_logprobs=scores, reasoning=released.reasoning,
            reasoning_tokens=self._detokenizer.reasoning_tokens, met_stop=self._detokenizer.stopped,
        )  # fmt: skip

    def _must_stop_thinking(self) -> bool:
        thinking, detokenizer = self.request.thinking, self._detokenizer
        if not thinking or thinking.budget is None or not detokenizer.thinking:
            return False
        # A grammar would not let a character be left unfinished.
        may_close = not (self._constraint and detokenizer.in_mid_character)
        if not self._closing and may_close and detokenizer.reasoning_tokens >= thinking.budget:
            self._closing = list(thinking.closing)
        return bool(self._closing)

    def _follow(self, token: int) -> bool:
        """Returns whether the grammar ends the reply here."""
        del self._closing[:1]
        if self._constraint:
            self._constraint.advance(token)
        return bool(self._constraint and self._constraint.complete)

    def _codes(self, token: int, runner: Runner, row: int) -> list[int]:
        if not (codes := self._model.codes) or token not in codes.tokens or token in self._ends:
            return []
        if not codes.codebooks:
            return [token - codes.tokens.start]
        if (frame := runner.frame(row)).is_floating_point():
            logits, books = codes.own_logits(frame), range(codes.codebooks)
            drawn = runner.draw(
                logits, books, [self._how_to_draw(logits.shape[1], 1 + book) for book in books]
            )
        else:
            drawn = codes.without_offsets(frame.tolist())
        self.frames[len(self.tokens)] = codes.with_offsets(drawn)
        return drawn

    def _how_to_draw(self, candidates: int, slot: int = 0) -> Draw:
        """The draw is a function of seed, choice and position alone, so scheduling cannot change a reply."""
        key = struct.pack("<QQII", self._seed, self.index % self.request.choices, len(self._whole), slot)
        uniform = (int.from_bytes(hashlib.blake2b(key, digest_size=8).digest()) >> 11) / 2**53
        sampling = self.request.sampling
        greedy = sampling.temperature < GREEDY_TEMPERATURE or sampling.top_k == 1 or sampling.top_p == 0
        top_k = sampling.top_k if sampling.top_k < candidates else 0
        return Draw(0.0 if greedy else sampling.temperature, top_k, sampling.top_p, sampling.min_p, uniform)

    def _logprob(self, logprobs: Tensor, token: int) -> Logprob:
        known = logprobs[: self._model.size].nan_to_num(LOGPROB_FLOOR).clamp(min=LOGPROB_FLOOR)
        values, ids = known.topk(min(self.request.top_logprobs or 0, len(known)))
        return Logprob(token, known[token].item(), list(zip(ids.tolist(), values.tolist(), strict=True)))
