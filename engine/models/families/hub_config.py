"""The keys of a transformers `config.json` that bear on the mathematics, in old and new spellings."""

from typing import Annotated, Any, ClassVar, Literal

import msgspec
from msgspec import Meta, Struct

from engine.errors import LoadError
from engine.models.architecture import Activation
from engine.models.rotary import Positive, Rope

Size = Annotated[int, Meta(ge=1)]
LayerType = Literal["full_attention", "sliding_attention"]
ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu", "swish": "silu", "relu": "relu", "relu2": "relu_squared", "gelu": "gelu",
    "gelu_new": "gelu_tanh", "gelu_fast": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh",
}  # fmt: skip


class UnsupportedOption(LoadError):
    """The decoder lacks something that a config asks for."""


def unsupported(key: str, value: object) -> UnsupportedOption:
    return UnsupportedOption(f"The config sets {key} to {str(value)[:60]}, which is not supported.")


class HubConfig(Struct, kw_only=True):
    """The keys that most families have. A family declares its others in a subclass."""

    LAYER_TYPES: ClassVar[tuple[str, ...]] = ("full_attention", "sliding_attention")
    wanted_context: int = 0  # the setting, and no key of the file

    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Size
    num_attention_heads: Size
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    max_position_embeddings: Size = 2048
    rms_norm_eps: float = 1e-6
    hidden_act: str = "silu"
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False

    # transformers 5 writes `rope_parameters`; earlier releases wrote the others.
    rope_parameters: dict[str, Any] | None = None
    rope_scaling: dict[str, Any] | None = None
    rope_theta: Positive = 10_000.0
    rope_local_base_freq: Positive = 10_000.0
    partial_rotary_factor: float | None = None
    original_max_position_embeddings: Size | None = None

    # transformers 5 writes `layer_types`; before, each family had a rule of its own.
    layer_types: list[str] | None = None
    sliding_window: Annotated[int, Meta(ge=0)] | None = None
    use_sliding_window: bool = False

    def __post_init__(self) -> None:
        for key in ("layer_types", "no_rope_layers"):
            if (values := getattr(self, key, None)) is not None and len(values) < self.num_hidden_layers:
                raise ValueError(f"{key} has fewer entries than there are layers")
        for layer_type in set(self.layer_types or ()).difference(self.LAYER_TYPES):
            raise unsupported("layer_types", layer_type)

    @property
    def head_width(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    def rope(self, layer_type: LayerType = "full_attention") -> Rope:
        new = self.rope_parameters or {}
        given = dict(new.get(layer_type) or new)
        if layer_type == "full_attention":
            given |= self.rope_scaling or {}
        original = self.original_max_position_embeddings or given.get("original_max_position_embeddings")
        given["original_max_position_embeddings"] = original = original or self.max_position_embeddings
        defaults = {
            "rope_type": given.get("type"),
            "rope_theta": self.rope_theta if layer_type == "full_attention" else self.rope_local_base_freq,
            "partial_rotary_factor": self.partial_rotary_factor,
            "factor": self.max_position_embeddings / msgspec.convert(original, Positive),
        }
        return msgspec.convert({k: v for k, v in (*defaults.items(), *given.items()) if v is not None}, Rope)


def activation(config: Struct, key: str) -> Activation:
    if (name := getattr(config, key)) not in ACTIVATIONS:
        raise unsupported(key, name)
    return ACTIVATIONS[name]
