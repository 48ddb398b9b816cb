"""Scores how well a network predicts a few passages of plain English."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from engine.backends.runner import Runner
from engine.batch import Batch
from engine.errors import UnknownCharacter
from engine.sequence import Sequence, Span, blocks_for
from engine.text.tokenizer import Tokenizer

PASSAGE_TOKENS = 256
CHUNK_TOKENS = 32


class Scores(NamedTuple):
    """Each has a value for each predicted token, and lower is better."""

    losses: Tensor
    # Unlike the loss, the token's rank does not improve when a model merely becomes less sure of itself.
    log_ranks: Tensor
    # Of a token from elsewhere in the text. A model that knows only which tokens are common ranks both alike.
    decoy_log_ranks: Tensor

    @classmethod
    def joined(cls, parts: "list[Scores]") -> "Scores":
        return cls(*map(torch.cat, zip(*parts, strict=True)))


def sample_passages(tokenizer: Tokenizer, vocab_size: int) -> list[list[int]]:
    """What the model has no token for is left out, as a character-level model may need."""
    text = Path(__file__).with_suffix(".txt").read_text(encoding="utf-8")
    known = set()
    for character in set(text):
        with suppress(UnknownCharacter):
            tokenizer.encode_plain(character)
            known.add(character)
    passages = ("".join(filter(known.__contains__, passage)) for passage in text.split("\n\n"))
    encoded = ([token for token in tokenizer.encode_plain(each) if token < vocab_size] for each in passages)
    return [tokens[:PASSAGE_TOKENS] for tokens in encoded]


class Scorer:
    def __init__(self, runner: Runner, start: list[int], vocab_size: int) -> None:
        """`start` precedes each text, as a BOS does."""
        self._runner = runner
        self._start = [token for token in start if token < vocab_size]
        self._vocab_size = vocab_size
        self._blocks = list(range(blocks_for(PASSAGE_TOKENS + len(start))))
        runner.allocate_cache(dict.fromkeys(runner.cache_costs.block_bytes, len(self._blocks)))

    def score(self, texts: list[list[int]]) -> Scores:
        return Scores.joined([chunk for text in texts for chunk in self.score_in_chunks(text)])

    def score_in_chunks(self, text: list[int]) -> Iterator[Scores]:
        """Each chunk is run only when it is asked for."""
        tokens = self._start + text
        sequence, targets = Sequence(tokens), torch.tensor(tokens[1:])
        decoys = targets.roll(len(targets) // 2)
        for first in range(0, len(targets), CHUNK_TOKENS):
            rows = slice(first, min(first + CHUNK_TOKENS, len(targets)))
            span = Span(tokens[rows], first, self._blocks, rows.stop - first, sequence, self._blocks, [])
            # A wrong activation may overflow, and then predicts nothing.
            logits = self._runner.forward(Batch([span]))[:, : self._vocab_size].cpu().nan_to_num(0, 0, 0)
            losses = cross_entropy(logits, targets[rows], reduction="none")
            yield Scores(losses, log_ranks(logits, targets[rows]), log_ranks(logits, decoys[rows]))


def log_ranks(logits: Tensor, tokens: Tensor) -> Tensor:
    return (logits >= logits.gather(1, tokens[:, None])).sum(dim=1).log()
