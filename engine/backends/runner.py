"""What the engine asks of a back end."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import NamedTuple

from torch import Tensor

from engine.batch import Batch
from engine.cache.stores import CacheCosts, CacheStores, Kind
from engine.sequence import Sequence


class SampleParams(NamedTuple):
    """How to sample from one row of logits. The filters apply in the order of the fields."""

    temperature: float  # 0 is greedy
    top_k: int  # 0 is off
    top_p: float
    min_p: float
    uniform: float  # in [0, 1); it picks among the surviving tokens, laid out in order of id


class SerialPasses(NamedTuple):
    """Describes a runner that makes a forward pass for each sequence."""

    max_sampled: int  # the most rows that one pass gives logits for
    has_free_prefill: bool  # rows that need no logits cost nothing, until a pass reads them all


class Runner(ABC):
    serial: SerialPasses | None = None  # None if one pass serves the whole batch
    max_rows: int  # the most tokens that one step may hold
    cache_costs = CacheCosts({"full": 0})  # this default is for a runner that keeps no cache
    # What one more row adds to the time of a one-row step, as a share of it. From 1 up, nothing is drafted.
    row_cost = 1.0
    # Whether it queues its work on a device and returns, and fills in placeholders from `feed_back`.
    can_overlap = False
    is_encoder = False  # a token sees later ones too, so an input cannot be split into chunks

    @abstractmethod
    def forward(self, batch: Batch) -> Tensor:
        """Run one step. Returns float32 logits, [sampled rows, vocabulary], valid until the next step.

        A network with no head returns its last hidden states in their place.

        In each layer all keys and values are stored before any is read, so a span may use
        blocks that another span of the same step fills. It may start from a state that an earlier one writes.
        """

    @abstractmethod
    def sample(self, logits: Tensor, rows: list[int], params: list[SampleParams]) -> Tensor:
        """Sample a token from each of the given rows. Even a row of NaN gives a token of the vocabulary."""

    def finite_rows(self, logits: Tensor) -> Tensor:
        """Whether each row can be sampled from. A model may mask tokens with -inf, as long as one is left."""
        # The maximum is NaN if any logit is.
        return logits.amax(dim=1).isfinite()

    def feed_back(self, tokens: Tensor) -> None:
        """Keep a step's sampled tokens on the device, for the placeholders of the next step."""
        raise NotImplementedError

    def allocate_cache(self, sizes: Mapping[Kind, int]) -> CacheStores | None:
        """Called before any step. A later call starts afresh. Returns None if there is no paged KV cache."""
        return None

    def release(self, sequence: Sequence) -> None:  # noqa: B027
        """Drop any state kept for a sequence, which has finished or been preempted."""
