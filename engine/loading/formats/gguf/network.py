"""Describes the network in a GGUF file."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from engine.errors import LoadError
from engine.loading.checkpoint import DecoderNetwork
from engine.loading.formats.gguf.file import GgufContent
from engine.loading.formats.gguf.rope import adjusted_rotary, rope_config
from engine.models.architecture import Architecture, AttentionShape
from engine.models.families import layouts
from engine.models.families.family import with_attention
from engine.models.families.hub import describe
from engine.models.weights import Tensors, Weights

ARCHITECTURES = ("llama", "qwen2", "qwen3")
# transformers' names for the keys under the architecture's own.
CONFIG_KEYS = {
    "context_length": "max_position_embeddings", "embedding_length": "hidden_size",
    "block_count": "num_hidden_layers", "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads", "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim", "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "rope.freq_base": "rope_theta",
}  # fmt: skip
NOT_IMPLEMENTED = ("expert_count", "attention.sliding_window", "rope.scaling.alpha")


def describe_network(content: GgufContent) -> DecoderNetwork:
    family = content.fields["general.architecture"]
    own = {key.removeprefix(f"{family}."): value for key, value in content.fields.items()}
    tensors = content.tensors
    vocab_size = tensors["token_embd.weight"].shape[0] if "token_embd.weight" in tensors else 1
    # Llama's converter puts the two dimensions of each rotary pair side by side.
    layout = replace(layouts.GGUF, adjacent_pairs=family == "llama")
    weights = Weights(architecture(family, own, vocab_size, tensors), layout, tensors)
    return DecoderNetwork(weights, family, content.low_bit_format)


def architecture(family: str, own: Mapping[str, Any], vocab_size: int, tensors: Tensors) -> Architecture:
    config = {name: own[key] for key, name in CONFIG_KEYS.items() if key in own}
    config |= rope_config(own)
    shape, _ = describe(
        {
            "model_type": family,
            "vocab_size": vocab_size,
            "tie_word_embeddings": "output.weight" not in tensors,
            "attention_bias": "blk.0.attn_output.bias" in tensors,
            "mlp_bias": "blk.0.ffn_down.bias" in tensors,
            **config,
        }
    )
    unsupported = [key for key in NOT_IMPLEMENTED if own.get(key)]
    attention = shape.layers[0].mixer
    assert isinstance(attention, AttentionShape)
    if own.get("rope.dimension_count", attention.head_width) != attention.head_width:
        unsupported.append("rope.dimension_count")
    if unsupported:
        raise LoadError(
            f"The file sets {unsupported[0]}, which is not supported. Serve the original weights."
        )
    if attention.rotary:
        return with_attention(shape, rotary=adjusted_rotary(attention.rotary, own, tensors))
    return shape
