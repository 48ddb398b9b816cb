"""Llama, Qwen2 and Qwen3. The disk cache's file names hash their architectures and layouts."""

from functools import partial
from typing import Any

from engine.loading.formats.gguf.families.family import ADJACENT_PAIRS, Config, GgufFamily, implied_config
from engine.loading.formats.gguf.keys import Keys, unsupported
from engine.loading.formats.gguf.rope import rope_parameters
from engine.models.families.hub import FAMILIES as HUB_FAMILIES
from engine.models.families.layouts import GGUF
from engine.models.weights import Tensors

NOT_IMPLEMENTED = ("expert_count", "attention.sliding_window", "rope.scaling.alpha")
# transformers' names for the keys. A missing one gets transformers' default.
CONFIG_KEYS = {
    "context_length": "max_position_embeddings", "embedding_length": "hidden_size",
    "block_count": "num_hidden_layers", "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads", "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim", "attention.layer_norm_rms_epsilon": "rms_norm_eps",
}  # fmt: skip


def plain(model_type: str, keys: Keys, tensors: Tensors) -> Config:
    for key in NOT_IMPLEMENTED:
        if value := keys.get(key, Any, None):
            raise unsupported(key, value)
    config = {name: keys.values[key] for key, name in CONFIG_KEYS.items() if key in keys.values}
    head_width = keys.get("attention.key_length", default=HUB_FAMILIES[model_type].defaults.get("head_dim"))
    even_share = keys.get("embedding_length") // keys.get("attention.head_count")
    keys.expect("rope.dimension_count", head_width or even_share)
    # Many programs write these architectures, with keys of their own that llama.cpp ignores too.
    keys.ignore(keys.values)
    return (
        config
        | implied_config(tensors)
        | {"model_type": model_type, "rope_parameters": rope_parameters(keys)}
    )


FAMILIES = {
    "llama": GgufFamily(partial(plain, "llama"), ADJACENT_PAIRS),
    "qwen2": GgufFamily(partial(plain, "qwen2"), GGUF),
    "qwen3": GgufFamily(partial(plain, "qwen3"), GGUF),
}
