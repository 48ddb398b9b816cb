"""One reply in the making."""

import hashlib
import math
import struct
import time

from torch import Tensor

from engine.generation.drafter import Drafter
from engine.generation.penalties import Penalties
from engine.model import Model
from engine.request import FinishReason, Logprob, Output, Request
from engine.scheduling.sequence import Sequence
from engine.step import Draw
from engine.text.detokenizer import Detokenizer

# Below this, dividing by the temperature only risks overflow.
GREEDY_TEMPERATURE = 1e-5
LOGPROB_FLOOR = -9999.0


class Choice(Sequence):
    def __init__(self, request: Request, index: int, seed: int, model: Model) -> None:
        super().__init__(request.prompt)
        sampling = request.sampling
        self.request, self.index = request, index
        self._seed, self._model = seed % 2**64, model
        self._max_length = min(len(request.prompt) + (sampling.max_tokens or model.context), model.context)
        self._penalties = Penalties(sampling, len(request.prompt)) if Penalties.needed(sampling) else None
        self._detokenizer = Detokenizer(model.tokenizer, sampling.stop, request.continues_text)
        self._drafter = Drafter(request.prompt, request.prediction)
        self._logprobs: Tensor | None = None

    def draft(self, limit: int, least_chance: float) -> list[int]:
        # The reply's last token is never run.
        limit = min(limit, self._max_length - len(self.tokens) - 1)
        return self._drafter.draft(self.tokens, limit, least_chance)

    def prepare(self, logits: Tensor, row: int) -> Draw:
        """Ready this choice's row of logits for drawing, and say how to draw."""
        sampling = self.request.sampling
        if self.request.top_logprobs is not None:
            self._logprobs = logits[row].log_softmax(dim=0)
        if self._penalties:
            self._penalties.apply(logits[row], self.tokens)
        if gaps := self._model.tokenizer.gaps:
            logits[row, gaps] = -math.inf
        greedy = sampling.temperature < GREEDY_TEMPERATURE or sampling.top_k == 1 or sampling.top_p == 0
        top_k = sampling.top_k if sampling.top_k < self._model.tokenizer.size else 0
        return Draw(
            0.0 if greedy else sampling.temperature, top_k, sampling.top_p, sampling.min_p, self._uniform()
        )

    def accept(self, token: int) -> Output:
        self.tokens.append(token)
        ended = token in self._model.end_tokens and not self.request.sampling.ignore_eos
        text, logprobs = ("", []) if ended else self._detokenizer.push(token, self._logprob(token))
        reason: FinishReason | None = None
        if ended or self._detokenizer.stopped or len(self.tokens) >= self._max_length:
            rest, last_logprobs = self._detokenizer.finish()
            text, logprobs = text + rest, logprobs + last_logprobs
            reason = "stop" if ended or self._detokenizer.stopped else "length"
        return Output(self.index, time.perf_counter(), token, text, logprobs, reason)

    def _uniform(self) -> float:
        """A function of seed, choice and position alone, so that scheduling cannot change a reply."""
        key = struct.pack("<QQQ", self._seed, self.index, len(self.tokens))
        return (int.from_bytes(hashlib.blake2b(key, digest_size=8).digest()) >> 11) / 2**53

    def _logprob(self, token: int) -> Logprob | None:
        if self._logprobs is None:
            return None
        known = (
            self._logprobs[: self._model.tokenizer.size].nan_to_num(LOGPROB_FLOOR).clamp(min=LOGPROB_FLOOR)
        )
        values, ids = known.topk(min(self.request.top_logprobs or 0, len(known)))
        return Logprob(token, known[token].item(), list(zip(ids.tolist(), values.tolist(), strict=True)))
