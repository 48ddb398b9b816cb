"""Model families of the hub, each a short description over the one decoder."""

from collections.abc import Mapping
from typing import Any

import msgspec
import torch

from engine.errors import LoadError
from engine.models.architecture import Architecture, Layer, Part, Rotary
from engine.models.hub_config import HubConfig
from engine.models.weights import Layout

LLAMA_LAYOUT = Layout(
    {
        "embedding": "model.embed_tokens",
        "attention_norm": "model.layers.{}.input_layernorm",
        "qkv": " ".join(f"model.layers.{{}}.self_attn.{part}_proj" for part in "qkv"),
        "attention_out": "model.layers.{}.self_attn.o_proj",
        "mlp_norm": "model.layers.{}.post_attention_layernorm",
        "mlp_in": "model.layers.{}.mlp.gate_proj model.layers.{}.mlp.up_proj",
        "mlp_out": "model.layers.{}.mlp.down_proj",
        "final_norm": "model.norm",
        "head": "lm_head",
    },
    ignored=r"rotary_emb\.inv_freq$",
)


def describe(raw: Mapping[str, Any]) -> tuple[Architecture, Layout]:
    if raw.get("model_type") != "llama":
        raise LoadError(f"The architecture {raw.get('model_type')!r} is not supported. Serve a Llama model.")
    try:
        config = msgspec.convert(raw, HubConfig)
    except msgspec.ValidationError as error:
        raise LoadError(f"config.json is not valid: {error}.") from None
    rope = {"rope_theta": config.rope_theta, **(config.rope_scaling or config.rope_parameters or {})}
    unsupported = {
        "hidden_act": config.hidden_act != "silu",
        "quantization_config": config.quantization_config,
        "rope_interleaved": config.rope_interleaved,
        "rope_scaling": rope.get("rope_type", rope.get("type", "default")) != "default",
    }
    for key, is_set in unsupported.items():
        if is_set:
            raise LoadError(f"config.json sets {key} to a value that is not supported.")

    exponents = torch.arange(0, config.head_width, 2) / config.head_width
    rotary = Rotary(tuple((1 / rope["rope_theta"] ** exponents).tolist()))
    biased: list[Part] = ["qkv", "attention_out"] if config.attention_bias else []
    biased += ["mlp_in", "mlp_out"] if config.mlp_bias else []
    architecture = Architecture(
        vocab_size=config.vocab_size,
        context=config.max_position_embeddings,
        width=config.hidden_size,
        mlp_width=config.intermediate_size,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads or config.num_attention_heads,
        head_width=config.head_width,
        layers=(Layer(rotary),) * config.num_hidden_layers,
        norm_epsilon=config.rms_norm_eps,
        tied_head=config.tie_word_embeddings,
        biased=frozenset(biased),
    )
    return architecture, LLAMA_LAYOUT
