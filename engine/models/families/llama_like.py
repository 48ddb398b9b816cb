"""The families that differ from Llama in a few options."""

from dataclasses import replace

from msgspec import structs

from engine.models.architecture import Architecture, QueryGrowth
from engine.models.families.family import Family, llama, with_attention, with_windows
from engine.models.families.hub_config import HubConfig, Size
from engine.models.families.layouts import LLAMA, llama_with


def mistral(config: HubConfig) -> Architecture:
    return with_windows(llama(config), config, lambda _: True)


def ministral3(config: HubConfig) -> Architecture:
    rope = config.rope()
    if not rope.llama_4_scaling_beta:
        return mistral(config)
    growth = QueryGrowth(rope.llama_4_scaling_beta, int(rope.original_max_position_embeddings))
    return with_attention(mistral(config), query_growth=growth)


class SmolLm3Config(HubConfig, kw_only=True):
    no_rope_layers: list[int | bool] | None = None
    no_rope_layer_interval: Size = 4


def smollm3(config: SmolLm3Config) -> Architecture:
    def lacks_rope(index: int) -> bool:
        # Despite its name, the list has a 1 for each layer that does use RoPE.
        if config.no_rope_layers:
            return not config.no_rope_layers[index]
        return (index + 1) % config.no_rope_layer_interval == 0

    shape = with_attention(llama(config), lacks_rope, rotary=None)
    return with_windows(shape, config, lambda index: config.use_sliding_window and lacks_rope(index))


def phi3(config: HubConfig) -> Architecture:
    rope = config.rope()
    if rope.rope_type in ("su", "yarn"):  # early Phi-3 configs use these names for longrope
        rope = structs.replace(rope, rope_type="longrope")
    return with_windows(llama(config, rope), config, lambda _: True)


def olmo3(config: HubConfig) -> Architecture:
    shape = with_windows(llama(config), config, lambda index: (index + 1) % 4 > 0, has_own_rope=True)
    return replace(with_attention(shape, qk_norm="row"), pre_norms=False, post_norms=True)


MISTRAL = {"max_position_embeddings": 131072, "sliding_window": 4096, "num_key_value_heads": 8}
MINISTRAL3 = {
    "max_position_embeddings": 262144, "num_key_value_heads": 8, "head_dim": 128, "rms_norm_eps": 1e-5,
    "rope_parameters": {
        "rope_type": "yarn", "rope_theta": 1e6, "factor": 16, "original_max_position_embeddings": 16384,
        "mscale": 1, "mscale_all_dim": 1, "llama_4_scaling_beta": 0.1,
    },
}  # fmt: skip
SMOLLM3 = {
    "max_position_embeddings": 32768,
    "rope_theta": 2e6,
    "tie_word_embeddings": True,
    "num_key_value_heads": 4,
}
PHI3 = {"max_position_embeddings": 4096, "original_max_position_embeddings": 4096, "rms_norm_eps": 1e-5}
OLMO3 = {"rms_norm_eps": 1e-5, "rope_theta": 5e5, "rope_local_base_freq": 5e5, "sliding_window": 4096}

PHI3_LAYOUT = llama_with({"qkv": "self_attn.qkv_proj", "mlp_in": "mlp.gate_up_proj"})
OLMO3_LAYOUT = llama_with(
    {"post_attention_norm": "post_attention_layernorm", "post_mlp_norm": "post_feedforward_layernorm"}
)
FAMILIES = {
    "llama": Family(llama, LLAMA),
    "mistral": Family(mistral, LLAMA, MISTRAL),
    "ministral": Family(mistral, LLAMA, MISTRAL),
    "ministral3": Family(ministral3, LLAMA, MINISTRAL3),
    "smollm3": Family(smollm3, LLAMA, SMOLLM3, SmolLm3Config),
    "phi3": Family(phi3, PHI3_LAYOUT, PHI3),
    "olmo3": Family(olmo3, OLMO3_LAYOUT, OLMO3),
}
