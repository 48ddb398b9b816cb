"""GPT-2."""

from dataclasses import replace

from msgspec import Struct

from engine.models.architecture import Architecture, AttentionShape, Layer, Part
from engine.models.families.family import Family
from engine.models.families.hub_config import Size, activation
from engine.models.families.layouts import gpt_with

BIASES = frozenset[Part](
    {"attention_norm", "qkv", "attention_out", "mlp_norm", "mlp_in", "mlp_out", "final_norm"}
)


class Gpt2Config(Struct, kw_only=True):
    vocab_size: Size = 50257
    n_positions: Size = 1024
    n_embd: Size = 768
    n_layer: Size = 12
    n_head: Size = 12
    n_inner: Size | None = None
    activation_function: str = "gelu_new"
    layer_norm_epsilon: float = 1e-5
    scale_attn_weights: bool = True
    scale_attn_by_inverse_layer_idx: bool = False
    tie_word_embeddings: bool = True


def gpt2(config: Gpt2Config) -> Architecture:
    attention = AttentionShape(
        heads=config.n_head, kv_heads=config.n_head, head_width=config.n_embd // config.n_head
    )
    scale = attention.head_width**-0.5 if config.scale_attn_weights else 1.0
    layers = []
    for index in range(config.n_layer):
        divisor = index + 1 if config.scale_attn_by_inverse_layer_idx else 1
        layers.append(Layer(replace(attention, scale=scale / divisor), config.n_inner or 4 * config.n_embd))
    return Architecture(
        vocab_size=config.vocab_size,
        context=config.n_positions,
        width=config.n_embd,
        layers=tuple(layers),
        norm_epsilon=config.layer_norm_epsilon,
        tied_head=config.tie_word_embeddings,
        activation=activation(config, "activation_function"),
        gated=False,
        biased=BIASES,
        layer_norm=True,
        learned_positions=config.n_positions,
    )


FAMILIES = {"gpt2": Family(gpt2, replace(gpt_with({}), transposed=True), config=Gpt2Config)}
