"""The sample on which an embedder or a reranker is calibrated for w8a8, and checked against int8.

Such a model cannot write a sample of its own. These texts differ in subject, form and script.
"""

import torch
from torch import Tensor

from engine.backends.runner import Runner
from engine.batch import Batch
from engine.loading.checkpoint import PoolingTrial
from engine.sequence import EMPTY_STATE, Sequence, Span, blocks_for
from engine.text.framing import Framed, Framing

TEXTS = (
    "When does the night ferry leave in winter?",
    "From November to March the last ferry leaves the harbour at 9:40 p.m., weather permitting.",
    "bread recipe without yeast",
    "Rub the butter into the flour, add baking soda and sour milk, and bake it for half an hour.",
    "Why does my function return None?",
    "def total(prices): return sum(price * 1.2 for price in prices if price > 0)  # with tax",
    "The committee's report, published in 1987, found that rents had doubled while wages stood still. "
    "It recommended three reforms, none of which became law.",
    "I loved the first half, but honestly the ending made no sense at all!",
    "Enzymes lower the activation energy of a reaction without being used up by it.",
    "¿Dónde puedo comprar un billete de tren para mañana?",
    "Der Fluss ist im Frühjahr über die Ufer getreten. Река вышла из берегов.",
    "图书馆星期一不开门。",
    "Hi",
    "(1) ... ?",
)
TEXT_TOKENS = 48
# Of the pooled hidden states, on average. int8 is itself this close to float32 several times over.
MIN_COSINE = 0.999


def sample_inputs(framing: Framing, in_pairs: bool) -> list[Framed]:
    if not in_pairs:
        return [framing.single(text, TEXT_TOKENS) for text in TEXTS]
    return [
        pair
        for query, document in zip(TEXTS[::2], TEXTS[1::2], strict=True)
        for pair in framing.pairs(query, [document, TEXTS[-4]], TEXT_TOKENS)
    ]


def hidden_states(runner: Runner, framed: Framed) -> Tensor:
    """Call this only before the runner gets its real cache."""
    sequence, blocks = Sequence(framed.tokens), list(range(blocks_for(len(framed.tokens))))
    sequence.second_segment = framed.second_segment
    runner.allocate_cache(dict.fromkeys(runner.cache_costs.block_bytes, len(blocks)))
    states = [EMPTY_STATE] + [0] * len(framed.tokens)
    span = Span(framed.tokens, 0, blocks, len(framed.tokens), sequence, blocks, states)
    return runner.forward(Batch([span])).cpu()


class PoolingSample:
    def __init__(self, runner: Runner, trial: PoolingTrial) -> None:
        self._trial = trial
        self._expected = self._pooled(runner)

    def objection_to(self, runner: Runner) -> str | None:
        cosine = torch.cosine_similarity(self._expected, self._pooled(runner)).mean().item()
        return None if cosine >= MIN_COSINE else f"a cosine of {cosine:.4f}"

    def _pooled(self, runner: Runner) -> Tensor:
        inputs, pooler = self._trial
        return torch.stack([pooler.pool(hidden_states(runner, each)) for each in inputs])
