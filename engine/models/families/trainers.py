"""The models of well-known training scripts, each a short description over the one decoder."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import msgspec
import torch
from msgspec import Struct

from engine.errors import LoadError
from engine.models.architecture import Architecture, Part
from engine.models.families import layouts
from engine.models.families.family import llama
from engine.models.families.gpt2 import Gpt2Config, gpt2
from engine.models.families.hub_config import HubConfig, Size
from engine.models.rotary import Positive
from engine.models.weights import Tensors, Weights


class GptArguments(Struct, kw_only=True):
    n_layer: Size
    n_head: Size
    block_size: Size
    bias: bool | None = None


class LlamaArguments(Struct, kw_only=True):
    n_layers: Size
    n_heads: Size
    n_kv_heads: Size | None = None
    max_seq_len: Size
    norm_eps: float = 1e-5
    rope_theta: Positive = 10_000.0


def shape_of(state: Tensors, name: str) -> tuple[int, int]:
    """Some sizes are not among the saved arguments, so they are read off the weights."""
    if name not in state or len(state[name].shape) != 2:
        raise LoadError(f"The weights lack the tensor {name}. {layouts.OWN_CLASS}")
    return state[name].shape[0], state[name].shape[1]


def gpt_shape(arguments: GptArguments, state: Tensors, mlp: str) -> Architecture:
    vocab_size, width = shape_of(state, "transformer.wte.weight")
    config = Gpt2Config(
        vocab_size=vocab_size, n_embd=width, n_inner=shape_of(state, f"transformer.h.0.{mlp}.weight")[0],
        n_positions=arguments.block_size, n_layer=arguments.n_layer, n_head=arguments.n_head,
    )  # fmt: skip
    return gpt2(config)


def nanogpt(config: Mapping[str, Any], state: Tensors) -> Architecture:
    arguments = msgspec.convert(config, GptArguments)
    shape = replace(gpt_shape(arguments, state, "mlp.c_fc"), activation="gelu")
    has_bias = "transformer.ln_f.bias" in state if arguments.bias is None else arguments.bias
    return shape if has_bias else replace(shape, biased=frozenset())


def smolgpt(config: Mapping[str, Any], state: Tensors) -> Architecture:
    """Its `use_rotary` rotates queries and keys by head, not by position, so it has no effect."""
    shape = gpt_shape(msgspec.convert(config, GptArguments), state, "ffd.w1")
    linears: dict[Part, str] = {
        "qkv": "attn.c_attn",
        "attention_out": "attn.c_proj",
        "mlp_in": "ffd.w1",
        "mlp_out": "ffd.w2",
    }
    return replace(
        shape,
        activation="silu",
        gated=True,
        layer_norm=False,
        norm_epsilon=torch.finfo(torch.float32).eps,
        biased=frozenset(part for part, name in linears.items() if f"transformer.h.0.{name}.bias" in state),
        learned_positions=shape.context if "transformer.wpe.weight" in state else 0,
    )


def llama2c(config: Mapping[str, Any], state: Tensors) -> Architecture:
    arguments = msgspec.convert(config, LlamaArguments)
    vocab_size, width = shape_of(state, "tok_embeddings.weight")
    described = HubConfig(
        vocab_size=vocab_size, hidden_size=width, num_hidden_layers=arguments.n_layers,
        intermediate_size=shape_of(state, "layers.0.feed_forward.w1.weight")[0],
        num_attention_heads=arguments.n_heads, num_key_value_heads=arguments.n_kv_heads,
        max_position_embeddings=arguments.max_seq_len, rms_norm_eps=arguments.norm_eps,
        rope_theta=arguments.rope_theta, tie_word_embeddings=True,
    )  # fmt: skip
    return llama(described)


# Each script has its own name for the model's width.
TRAINERS = {
    "n_embd": ("nanoGPT", nanogpt, layouts.NANOGPT),
    "n_embed": ("smolGPT", smolgpt, layouts.SMOLGPT),
    "dim": ("llama2.c", llama2c, layouts.LLAMA2C),
}


def recognise(config: Mapping[str, Any], state: Tensors) -> tuple[str, Weights]:
    """The script that wrote a checkpoint, and its weights."""
    for key, (name, architecture, layout) in TRAINERS.items():
        if key in config:
            try:
                shape = architecture(config, state)
            except msgspec.ValidationError as error:
                raise LoadError(
                    f"The checkpoint's config is not {name}'s: {error}. {layouts.OWN_CLASS}"
                ) from None
            return name, Weights(shape, layout, state)
    raise LoadError(
        "The checkpoint's architecture is unknown: it is not from nanoGPT, smolGPT or llama2.c. "
        "Name its class with --model-class, as in model.py:GPT."
    )
