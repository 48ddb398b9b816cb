"""The batched sampler: turns a step's logits into tokens, and verifies draft tokens."""

import math
from collections import defaultdict

import torch
from msgspec import Struct
from msgspec.structs import replace
from torch import Tensor

from engine.backends.runner import Runner
from engine.errors import NonFiniteLogits
from engine.model import Model
from engine.request import Logprob
from engine.sampling.audio import sample_codes
from engine.sampling.logits import apply_edits
from engine.sampling.logprobs import LogprobTable, score
from engine.sampling.state import SampledToken, SamplerState
from engine.sequence import Sequence, Span


# These are made for every token, and a Struct costs a fraction of what a NamedTuple or a dataclass does.
class BatchEntry(Struct):
    span: Span
    state: SamplerState


class SpanResult(Struct):
    tokens: list[SampledToken] = []  # several if draft tokens were accepted
    prompt_logprobs: list[Logprob] = []
    error: Exception | None = None  # it fails this span's request alone


class RowToSample(Struct):
    state: SamplerState
    sequence: Sequence
    draft: list[int]  # the draft for this row's token and the next ones, whose rows follow this one
    result: SpanResult


Round = dict[int, RowToSample]  # by row of the logits


class Sampler:
    """A draft token is accepted if it is the very token that is sampled, so drafts never change a reply."""

    def __init__(self, model: Model, runner: Runner) -> None:
        self._model = model
        self._runner = runner
        self._gaps = torch.tensor(model.gaps, dtype=torch.long)

    def sample(self, logits: Tensor, batch: list[BatchEntry], results: list[SpanResult]) -> None:
        """Fill in `results`. `logits` has a row for each sampled row of each span, and is overwritten."""
        rows: Round = {}
        is_finite = self._runner.finite_rows(logits)
        first_row = 0
        for entry, result in zip(batch, results, strict=True):
            span, state = entry.span, entry.state
            if not all(is_finite[first_row : first_row + span.sampled]):
                result.error = NonFiniteLogits()
                first_row += span.sampled
                continue
            # A span's rows first score its prompt, if that was asked for. One row then gives the next token.
            end = span.end
            scored_tokens = span.sequence.tokens[end - span.sampled + 1 : end + 1]
            if scored_tokens:
                scored_logits = logits[first_row : first_row + len(scored_tokens)]
                top = state.top_logprobs or 0
                result.prompt_logprobs = score(scored_logits, scored_tokens, self._model.size, top)
            if not span.sequence.pending:
                rows[first_row + len(scored_tokens)] = RowToSample(state, span.sequence, span.draft(), result)
            first_row += span.sampled
        while rows:
            rows = self._sample_round(logits, rows)

    def _sample_round(self, logits: Tensor, rows: Round) -> Round:
        """Sample a token from each row. Returns the next rows, for sequences whose draft was accepted."""
        edits = {}
        for row, each in rows.items():
            try:
                if each.state.edits_logits:
                    edits[row] = each.state.edits()
            except Exception as error:
                each.result.error = error
        rows = {row: each for row, each in rows.items() if not each.result.error}
        if not rows:
            return {}

        tables = self._logprob_tables(logits, rows)
        size = self._model.size
        candidates = logits if logits.shape[1] == size else logits[:, :size]
        if edits:
            apply_edits(candidates, edits)
        self._mask_gaps(candidates, list(rows))
        params = [each.state.params(size) for each in rows.values()]
        drawn = zip(rows, self._runner.sample(candidates, list(rows), params), strict=True)
        tokens = {row: rows[row].state.unless_forced(token) for row, token in drawn}

        logprobs: dict[int, Logprob] = {}
        for top, members, table in tables:
            logprobs.update(zip(members, table.look_up([tokens[row] for row in members], top), strict=True))

        next_rows = {}
        for row, each in rows.items():
            try:
                sampled = self._advance(row, each, tokens[row], logprobs.get(row))
            except Exception as error:
                each.result.error = error
                continue
            each.result.tokens.append(sampled)
            if each.draft and each.draft[0] == sampled.token and not sampled.ends_reply:
                next_rows[row + 1] = replace(each, draft=each.draft[1:])
        return next_rows

    def _logprob_tables(self, logits: Tensor, rows: Round) -> list[tuple[int, list[int], LogprobTable]]:
        """A table for each value of `top_logprobs`, because the order of tied tokens depends on it."""
        by_top: defaultdict[int, list[int]] = defaultdict(list)
        for row, each in rows.items():
            if each.state.top_logprobs is not None:
                by_top[each.state.top_logprobs].append(row)
        return [
            (top, members, LogprobTable(logits[members], self._model.size)) for top, members in by_top.items()
        ]

    def _mask_gaps(self, logits: Tensor, rows: list[int]) -> None:
        if self._model.gaps:
            logits[torch.tensor(rows)[:, None], self._gaps] = -math.inf

    def _advance(self, row: int, each: RowToSample, token: int, logprob: Logprob | None) -> SampledToken:
        codes = []
        if self._model.codes:
            codes = sample_codes(self._model.codes, self._runner, token, row, each.state, each.sequence)
        return SampledToken(token, logprob, codes, ends_reply=each.state.advance(token))
