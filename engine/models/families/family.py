"""What a family is made of, and the plain decoder that most families are a change to."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from msgspec import Struct, structs

from engine.models.architecture import Architecture, AttentionShape, Layer, Part
from engine.models.families.hub_config import HubConfig, activation, unsupported
from engine.models.layout import Layout
from engine.models.rotary import Rope, rotary


class Family(NamedTuple):
    architecture: Callable[[Any], Architecture]
    layout: Layout
    defaults: Mapping[str, Any] = {}  # transformers' defaults for the family, where they differ from Llama's
    config: type[Struct] = HubConfig


def llama(config: HubConfig, rope: Rope | None = None) -> Architecture:
    if rope is None:
        rope = config.rope()
        if rope.partial_rotary_factor != 1:
            raise unsupported("partial_rotary_factor", rope.partial_rotary_factor)
    context = config.max_position_embeddings
    original_context = int(rope.original_max_position_embeddings)
    if rope.rope_type == "longrope":
        # Cached keys cannot change their frequencies in mid-sequence, so one set serves throughout.
        if config.wanted_context > original_context:
            rope = structs.replace(rope, short_factor=rope.long_factor)
        else:
            context = min(context, original_context)

    attention = AttentionShape(
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads or config.num_attention_heads,
        head_width=config.head_width,
        rotary=rotary(rope, config.head_width),
    )
    biased: list[Part] = ["qkv", "attention_out"] if config.attention_bias else []
    biased += ["mlp_in", "mlp_out"] if config.mlp_bias else []
    return Architecture(
        vocab_size=config.vocab_size,
        context=context,
        stretched_context=int(original_context * rope.factor) if rope.rope_type == "yarn" else 0,
        width=config.hidden_size,
        layers=(Layer(attention, config.intermediate_size),) * config.num_hidden_layers,
        norm_epsilon=config.rms_norm_eps,
        tied_head=config.tie_word_embeddings,
        activation=activation(config, "hidden_act"),
        biased=frozenset(biased),
    )


def with_layers(shape: Architecture, applies: Callable[[int], bool], **changes: Any) -> Architecture:
    layers = [
        replace(layer, **changes) if applies(index) else layer for index, layer in enumerate(shape.layers)
    ]
    return replace(shape, layers=tuple(layers))


def with_attention(
    shape: Architecture, applies: Callable[[int], bool] = lambda _: True, **changes: Any
) -> Architecture:
    """Change the attention of the layers with these numbers."""
    layers = list(shape.layers)
    for index, layer in enumerate(layers):
        if isinstance(layer.mixer, AttentionShape) and applies(index):
            layers[index] = replace(layer, mixer=replace(layer.mixer, **changes))
    return replace(shape, layers=tuple(layers))


def with_windows(
    shape: Architecture, config: HubConfig, slides: Callable[[int], bool], has_own_rope: bool = False
) -> Architecture:
    """`slides` is the family's rule for a config that does not list its layers' types."""

    def is_sliding(index: int) -> bool:
        return config.layer_types[index] == "sliding_attention" if config.layer_types else slides(index)

    if has_own_rope:
        shape = with_attention(
            shape, is_sliding, rotary=rotary(config.rope("sliding_attention"), config.head_width)
        )
    return with_attention(shape, is_sliding, window=config.sliding_window or None)
