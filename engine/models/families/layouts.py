"""The tensor names that several families share, and those of training scripts and GGUF files."""

import re
from dataclasses import replace

from engine.models.architecture import Part
from engine.models.layout import Layout

# Masks and rotary tables, which older code saved beside the weights.
BUFFERS = r"\.attn\.(bias|masked_bias|mask)$|inv_freq$|freqs_(cos|sin|cis)$"
QKV = "self_attn.q_proj self_attn.k_proj self_attn.v_proj"
OWN_CLASS = "If the model's code was changed, name its class with --model-class."


def in_layers(prefix: str, names: dict[Part, str]) -> dict[Part, str]:
    return {part: re.sub(r"[^\s|]+", rf"{prefix}.{{}}.\g<0>", own) for part, own in names.items()}


def llama_with(changes: dict[Part, str], outer_changes: dict[Part, str] | None = None) -> Layout:
    layer: dict[Part, str] = {
        "attention_norm": "input_layernorm",
        "qkv": QKV,
        "query_norm": "self_attn.q_norm",
        "key_norm": "self_attn.k_norm",
        "attention_out": "self_attn.o_proj",
        "mlp_norm": "post_attention_layernorm",
        "mlp_in": "mlp.gate_proj mlp.up_proj",
        "mlp_out": "mlp.down_proj",
    }
    outer: dict[Part, str] = {
        "embedding": "model.embed_tokens",
        "final_norm": "model.norm",
        "head": "lm_head",
        **(outer_changes or {}),
    }
    return Layout(outer | in_layers("model.layers", layer | changes), BUFFERS, optional_prefix="model.")


def gpt_with(changes: dict[Part, str]) -> Layout:
    layer: dict[Part, str] = {
        "attention_norm": "ln_1", "qkv": "attn.c_attn", "attention_out": "attn.c_proj",
        "mlp_norm": "ln_2", "mlp_in": "mlp.c_fc", "mlp_out": "mlp.c_proj",
    }  # fmt: skip
    outer: dict[Part, str] = {
        "embedding": "transformer.wte", "positions": "transformer.wpe",
        "final_norm": "transformer.ln_f", "head": "lm_head",
    }  # fmt: skip
    return Layout(
        outer | in_layers("transformer.h", layer | changes), BUFFERS, optional_prefix="transformer."
    )


LLAMA = llama_with({})

NANOGPT = replace(gpt_with({}), way_out=OWN_CLASS)
SMOLGPT = replace(gpt_with({"mlp_in": "ffd.w1 ffd.w3", "mlp_out": "ffd.w2"}), way_out=OWN_CLASS)
LLAMA2C_LAYER: dict[Part, str] = {
    "attention_norm": "attention_norm", "qkv": "attention.wq attention.wk attention.wv",
    "attention_out": "attention.wo", "mlp_norm": "ffn_norm",
    "mlp_in": "feed_forward.w1 feed_forward.w3", "mlp_out": "feed_forward.w2",
}  # fmt: skip
LLAMA2C = Layout(
    {
        "embedding": "tok_embeddings",
        "final_norm": "norm",
        "head": "output",
        **in_layers("layers", LLAMA2C_LAYER),
    },
    BUFFERS,
    adjacent_pairs=True,
    way_out=OWN_CLASS,
)

GGUF_LAYER: dict[Part, str] = {
    "attention_norm": "attn_norm", "qkv": "attn_q attn_k attn_v", "attention_out": "attn_output",
    "query_norm": "attn_q_norm", "key_norm": "attn_k_norm",
    "mlp_norm": "ffn_norm", "mlp_in": "ffn_gate ffn_up", "mlp_out": "ffn_down",
}  # fmt: skip
GGUF = Layout(
    {
        "embedding": "token_embd",
        "final_norm": "output_norm",
        "head": "output",
        **in_layers("blk", GGUF_LAYER),
    },
    ignored=r"^rope_freqs\.weight$",
    way_out="Serve the model's original weights.",
)
