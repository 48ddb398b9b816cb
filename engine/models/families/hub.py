"""Model families of the hub, each a short description over the one decoder."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import msgspec
from msgspec import structs

from engine.errors import LoadError
from engine.models.architecture import Architecture, Layer, Part
from engine.models.families import layouts
from engine.models.families.hub_config import NOT_IMPLEMENTED, Gpt2Config, HubConfig, activation, refusal
from engine.models.rotary import Rope, rotary
from engine.models.weights import Layout

GPT2_BIASES = frozenset[Part](
    {"attention_norm", "qkv", "attention_out", "mlp_norm", "mlp_in", "mlp_out", "final_norm"}
)


def llama(config: HubConfig, rope: Rope | None = None) -> Architecture:
    if rope is None:
        rope = config.rope()
        if rope.partial_rotary_factor != 1:
            raise refusal("partial_rotary_factor", rope.partial_rotary_factor)
    biased: list[Part] = ["qkv", "attention_out"] if config.attention_bias else []
    biased += ["mlp_in", "mlp_out"] if config.mlp_bias else []
    context = config.max_position_embeddings
    if rope.rope_type == "longrope":
        # Past this length the frequencies change for earlier positions too, which invalidates cached keys.
        context = min(context, int(rope.original_max_position_embeddings))
    return Architecture(
        vocab_size=config.vocab_size,
        context=context,
        width=config.hidden_size,
        mlp_width=config.intermediate_size,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads or config.num_attention_heads,
        head_width=config.head_width,
        layers=(Layer(rotary(rope, config.head_width)),) * config.num_hidden_layers,
        norm_epsilon=config.rms_norm_eps,
        tied_head=config.tie_word_embeddings,
        activation=activation(config, "hidden_act"),
        biased=frozenset(biased),
    )


def with_windows(shape: Architecture, config: HubConfig, slides: Callable[[int], bool]) -> Architecture:
    """`slides` is the family's rule for a config that does not list its layers' types."""
    layers = list(shape.layers)
    for index, layer in enumerate(layers):
        is_sliding = config.layer_types[index] == "sliding_attention" if config.layer_types else slides(index)
        if is_sliding:
            layers[index] = replace(layer, window=config.sliding_window or None)
    return replace(shape, layers=tuple(layers))


def mistral(config: HubConfig) -> Architecture:
    return with_windows(llama(config), config, lambda _: True)


def qwen(config: HubConfig) -> Architecture:
    if not config.use_sliding_window:
        return llama(config)
    return with_windows(llama(config), config, lambda index: index >= config.max_window_layers)


def qwen2(config: HubConfig) -> Architecture:
    return replace(qwen(config), biased=frozenset({"qkv"}))


def qwen3(config: HubConfig) -> Architecture:
    return replace(qwen(config), head_norms=True)


def smollm3(config: HubConfig) -> Architecture:
    shape, every = llama(config), config.no_rope_layer_interval
    # Despite its name, the list has a 1 for each layer that does use RoPE.
    has_rope = config.no_rope_layers or [(index + 1) % every != 0 for index in range(len(shape.layers))]
    layers = tuple(layer if has_rope[index] else Layer() for index, layer in enumerate(shape.layers))
    return with_windows(
        replace(shape, layers=layers), config, lambda index: config.use_sliding_window and not has_rope[index]
    )


def phi3(config: HubConfig) -> Architecture:
    if (rope := config.rope()).rope_type in (
        "su",
        "yarn",
    ):  # early Phi-3 configs use these names for longrope
        rope = structs.replace(rope, rope_type="longrope")
    return with_windows(llama(config, rope), config, lambda _: True)


def gemma3(config: HubConfig) -> Architecture:
    shape = with_windows(llama(config), config, lambda index: (index + 1) % config.sliding_window_pattern > 0)
    local = rotary(config.rope("sliding_attention"), config.head_width)
    scale = config.query_pre_attn_scalar**-0.5
    return replace(
        shape,
        layers=tuple(
            Layer(local if each.window else each.rotary, each.window, scale) for each in shape.layers
        ),
        activation=activation(config, "hidden_activation"),
        head_norms=True,
        post_norms=True,
        embedding_scale=config.hidden_size**0.5,
    )


def gpt2(config: Gpt2Config) -> Architecture:
    head_width = config.n_embd // config.n_head
    scale = head_width**-0.5 if config.scale_attn_weights else 1.0
    divisors = (
        range(1, config.n_layer + 1) if config.scale_attn_by_inverse_layer_idx else [1] * config.n_layer
    )
    return Architecture(
        vocab_size=config.vocab_size,
        context=config.n_positions,
        width=config.n_embd,
        mlp_width=config.n_inner or 4 * config.n_embd,
        heads=config.n_head,
        kv_heads=config.n_head,
        head_width=head_width,
        layers=tuple(Layer(attention_scale=scale / divisor) for divisor in divisors),
        norm_epsilon=config.layer_norm_epsilon,
        tied_head=config.tie_word_embeddings,
        activation=activation(config, "activation_function"),
        gated=False,
        biased=GPT2_BIASES,
        layer_norm=True,
        learned_positions=config.n_positions,
    )


class Family(NamedTuple):
    architecture: Callable[[Any], Architecture]
    layout: Layout
    defaults: Mapping[str, Any] = {}  # transformers' defaults for the family, where they differ from Llama's
    config: type[HubConfig | Gpt2Config] = HubConfig


QWEN = {"max_position_embeddings": 32768, "sliding_window": 4096}
MISTRAL = {"max_position_embeddings": 131072, "sliding_window": 4096, "num_key_value_heads": 8}
SMOLLM3 = {
    "max_position_embeddings": 32768,
    "rope_theta": 2e6,
    "tie_word_embeddings": True,
    "num_key_value_heads": 4,
}
PHI3 = {"max_position_embeddings": 4096, "original_max_position_embeddings": 4096, "rms_norm_eps": 1e-5}
GEMMA3 = {
    "max_position_embeddings": 131072, "rope_theta": 1e6, "tie_word_embeddings": True, "sliding_window": 4096,
    "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "vocab_size": 262208,
}  # fmt: skip
FAMILIES = {
    "llama": Family(llama, layouts.LLAMA),
    "mistral": Family(mistral, layouts.LLAMA, MISTRAL),
    "qwen2": Family(qwen2, layouts.LLAMA, QWEN),
    "qwen3": Family(qwen3, layouts.LLAMA, QWEN | {"head_dim": 128}),
    "smollm3": Family(smollm3, layouts.LLAMA, SMOLLM3),
    "phi3": Family(phi3, layouts.PHI3, PHI3),
    "gemma3_text": Family(gemma3, layouts.GEMMA3, GEMMA3),
    "gpt2": Family(gpt2, layouts.GPT2, config=Gpt2Config),
}


def describe(raw: Mapping[str, Any]) -> tuple[Architecture, Layout]:
    for key, off in NOT_IMPLEMENTED.items():
        if raw.get(key) not in (None, off):
            raise refusal(key, raw[key])
    family = FAMILIES[raw["model_type"]]
    try:
        return family.architecture(msgspec.convert({**family.defaults, **raw}, family.config)), family.layout
    except msgspec.ValidationError as error:
        raise LoadError(f"The model's config is not valid: {error}.") from None
