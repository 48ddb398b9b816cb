"""Gemma 2, 3 and 4."""

import torch

from engine.loading.formats.gguf.families.family import (
    EXPERTS,
    POST_NORMS,
    Config,
    GgufFamily,
    base_config,
    gguf_with,
    window_config,
    with_local_rope,
)
from engine.loading.formats.gguf.keys import Keys, refusal
from engine.loading.formats.gguf.tensors import has_tensor, required
from engine.models.architecture import Architecture, Part
from engine.models.stored_tensor import StoredTensor
from engine.models.weights import Tensors

LOCAL_ROPE_BASE = 10_000.0


def query_scalar(config: Config, layers_of_27b: int) -> int:
    """No file records it. It is the head's width except in the 27B models, which their depth gives away."""
    if config["num_hidden_layers"] == layers_of_27b:
        return int(config["hidden_size"] // config["num_attention_heads"])
    return int(config["head_dim"])


def gemma2(keys: Keys, tensors: Tensors) -> Config:
    config = base_config("gemma2", keys, tensors) | window_config(keys, period=2, default_window=4096)
    keys.expect("rope.freq_base_swa", config["rope_parameters"]["rope_theta"])
    return config | {
        "query_pre_attn_scalar": query_scalar(config, layers_of_27b=46),
        "attn_logit_softcapping": keys.get("attn_logit_softcapping", float, 50.0) or None,
        "final_logit_softcapping": keys.get("final_logit_softcapping", float, 30.0) or None,
    }


def gemma3(keys: Keys, tensors: Tensors) -> Config:
    config = base_config("gemma3_text", keys, tensors) | window_config(keys, period=6, default_window=0)
    return with_local_rope(config, keys, LOCAL_ROPE_BASE) | {
        "query_pre_attn_scalar": query_scalar(config, layers_of_27b=62),
        "final_logit_softcapping": keys.get("final_logit_softcapping", float, 0) or None,
    }


def gemma4(keys: Keys, tensors: Tensors) -> Config:
    required(tensors, "rope_freqs.weight")  # Only this says which pairs the full layers leave still.
    config = base_config("gemma4_text", keys, tensors) | window_config(keys)
    if config["layer_types"][-1] != "full_attention":
        raise refusal("The file's attention.sliding_window_pattern does not end with a full layer.")
    mlp_widths = keys.per_layer("feed_forward_length")
    first_full = config["layer_types"].index("full_attention")
    has_values = any(f"blk.{first_full}.attn_{name}.weight" in tensors for name in ("v", "qkv"))
    config |= {
        "per_layer_config": gemma4_heads(keys, config),
        "attention_k_eq_v": not has_values,
        "num_kv_shared_layers": keys.get("attention.shared_kv_layers", int, 0),
        "intermediate_size": mlp_widths[0],
        "use_double_wide_mlp": mlp_widths[-1] != mlp_widths[0],
        "hidden_size_per_layer_input": keys.get("embedding_length_per_layer_input", int, 0),
        "vocab_size_per_layer_input": config["vocab_size"],
        "final_logit_softcapping": keys.get("final_logit_softcapping", float, 0) or None,
        "enable_moe_block": has_tensor(tensors, "ffn_gate_inp.weight"),
        "num_experts": keys.get("expert_count", int, 0) or None,
        "top_k_experts": keys.get("expert_used_count", int, 0) or None,
        "moe_intermediate_size": max(keys.per_layer("expert_feed_forward_length", int, 0)) or None,
    }
    return with_local_rope(config, keys, LOCAL_ROPE_BASE)


def gemma4_heads(keys: Keys, config: Config) -> dict[str, Config]:
    sliding_width = keys.get("attention.key_length_swa")
    keys.expect("attention.value_length_swa", sliding_width)
    keys.expect("rope.dimension_count_swa", sliding_width)
    widths = {"sliding_attention": sliding_width, "full_attention": config["head_dim"]}
    kv_heads = keys.per_layer("attention.head_count_kv", default=config["num_attention_heads"])
    return {
        str(index): {"head_dim": widths[layer_type], "num_key_value_heads": kv_heads[index]}
        for index, layer_type in enumerate(config["layer_types"])
    }


def with_layer_scales(tensors: Tensors, shape: Architecture) -> Tensors:
    """A file may leave out a layer's scale, which is then 1."""
    one = StoredTensor((1,), lambda: torch.ones(1))
    return {f"blk.{index}.layer_output_scale.weight": one for index in range(len(shape.layers))} | dict(
        tensors
    )


GEMMA4_LAYER: dict[Part, str] = {
    "layer_input_gate": "inp_gate", "layer_input_out": "proj", "post_layer_input_norm": "post_norm",
    "layer_scale": "layer_output_scale",
    "router_scale": "ffn_gate_inp.scale", "expert_scale": "ffn_down_exps.scale",
    "experts_norm": "pre_ffw_norm_2", "post_experts_norm": "post_ffw_norm_2",
    "post_dense_norm": "post_ffw_norm_1",
}  # fmt: skip
GEMMA4_OUTER: dict[Part, str] = {
    "layer_embedding": "per_layer_token_embd",
    "layer_embedding_projection": "per_layer_model_proj",
    "layer_embedding_norm": "per_layer_proj_norm",
}
GEMMA4_LAYOUT = gguf_with(POST_NORMS | EXPERTS | GEMMA4_LAYER, GEMMA4_OUTER)
FAMILIES = {
    "gemma2": GgufFamily(gemma2, gguf_with(POST_NORMS)),
    "gemma3": GgufFamily(gemma3, gguf_with(POST_NORMS)),
    "gemma4": GgufFamily(gemma4, GEMMA4_LAYOUT, with_layer_scales),
}
