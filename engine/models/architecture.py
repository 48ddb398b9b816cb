"""The options that tell one decoder from another."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from engine.errors import LoadError

Activation = Literal["silu", "gelu", "gelu_tanh", "relu"]
# The parts of the network that have weights. Those from `attention_norm` on exist once a layer.
Part = Literal[
    "embedding", "positions", "final_norm", "head",
    "attention_norm", "qkv", "query_norm", "key_norm", "attention_out", "post_attention_norm",
    "mlp_norm", "mlp_in", "mlp_out", "post_mlp_norm",
]  # fmt: skip


@dataclass(frozen=True)
class Rotary:
    frequencies: tuple[float, ...]  # radians per position, for each pair of dimensions that is rotated
    scale: float = 1.0


@dataclass(frozen=True)
class Layer:
    """The options of one layer's attention."""

    rotary: Rotary | None = None
    window: int | None = None  # the positions that a token sees, itself included
    attention_scale: float | None = None  # by default, head_width ** -0.5


class KVShape(NamedTuple):
    """What the KV cache stores for each token."""

    layers: int
    heads: int
    head_width: int


@dataclass(frozen=True, kw_only=True)
class Architecture:
    vocab_size: int
    context: int
    width: int
    mlp_width: int
    heads: int
    kv_heads: int
    head_width: int
    layers: tuple[Layer, ...]
    norm_epsilon: float
    tied_head: bool
    activation: Activation = "silu"
    gated: bool = True
    biased: frozenset[Part] = frozenset()
    layer_norm: bool = False  # or else RMS norm
    head_norms: bool = False  # on each head's query and key
    post_norms: bool = False  # on what attention and the MLP add to the residual stream
    learned_positions: int = 0  # the rows of the position table, if there is one
    embedding_scale: float = 1.0

    def __post_init__(self) -> None:
        if self.heads % self.kv_heads or not self.head_width:
            raise LoadError(
                f"{self.heads} heads do not fit a width of {self.width} and {self.kv_heads} key-value heads. "
                "Check the model's config."
            )

    @property
    def matrix_parameters(self) -> int:
        """All but the norms and biases, which weigh next to nothing."""
        attention = sum(self.qkv_widths) + self.qkv_widths[0]
        mlp = self.mlp_width * (3 if self.gated else 2)
        tables = self.vocab_size * (1 if self.tied_head else 2) + self.learned_positions
        return self.width * (tables + len(self.layers) * (attention + mlp))

    @property
    def kv_shape(self) -> KVShape:
        return KVShape(len(self.layers), self.kv_heads, self.head_width)

    @property
    def qkv_widths(self) -> tuple[int, int, int]:
        kv_width = self.kv_heads * self.head_width
        return self.heads * self.head_width, kv_width, kv_width
