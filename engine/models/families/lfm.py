"""LFM2 and LFM3, in which most layers mix tokens with a short convolution."""

from collections.abc import Callable
from dataclasses import replace

from msgspec import structs

from engine.models.architecture import Architecture, ConvolutionShape, Part
from engine.models.families.family import Family, llama, with_attention, with_layers, with_windows
from engine.models.families.hub_config import HubConfig, Size
from engine.models.families.layouts import QKV, llama_with


class LfmConfig(HubConfig, kw_only=True):
    LAYER_TYPES = ("full_attention", "sliding_attention", "conv")
    norm_eps: float = 1e-5
    conv_L_cache: Size = 3  # noqa: N815
    conv_bias: bool = False


class Lfm2Config(LfmConfig, kw_only=True):
    full_attn_idxs: list[int] | None = None
    tie_embedding: bool | None = None
    block_ff_dim: Size | None = None
    block_auto_adjust_ff_dim: bool = True
    block_ffn_dim_multiplier: float | None = 1.0
    block_multiple_of: Size = 256

    @property
    def mlp_width(self) -> int:
        width = self.block_ff_dim or self.intermediate_size
        if not self.block_auto_adjust_ff_dim:
            return width
        width = 2 * width // 3
        if self.block_ffn_dim_multiplier is None:
            return width
        width = int(self.block_ffn_dim_multiplier * width)
        return width + -width % self.block_multiple_of


class Lfm3Config(LfmConfig, kw_only=True):
    use_sandwich_norm: bool = True
    use_attention_gate: bool = True


def lfm(config: LfmConfig, convolves: Callable[[int], bool]) -> Architecture:
    """`convolves` is the family's rule for a config that does not list its layers' types."""

    def is_convolution(index: int) -> bool:
        return config.layer_types[index] == "conv" if config.layer_types else convolves(index)

    shape = with_attention(llama(config, config.rope()), qk_norm="head")
    shape = with_layers(shape, is_convolution, mixer=ConvolutionShape(config.conv_L_cache))
    biased: set[Part] = {"recurrent_in", "convolution", "recurrent_out"} if config.conv_bias else set()
    return replace(shape, norm_epsilon=config.norm_eps, activation="silu", biased=shape.biased | biased)


def lfm2(config: Lfm2Config) -> Architecture:
    tied = config.tie_word_embeddings if config.tie_embedding is None else config.tie_embedding
    config = structs.replace(config, intermediate_size=config.mlp_width, tie_word_embeddings=tied)
    return lfm(config, lambda index: config.full_attn_idxs is not None and index not in config.full_attn_idxs)


def lfm3(config: Lfm3Config) -> Architecture:
    shape = lfm(config, lambda index: index % 2 == 1 or index == 0)
    shape = with_windows(shape, config, lambda index: index % 4 == 0, has_own_rope=True)
    shape = with_attention(shape, gate="head" if config.use_attention_gate else None)
    return replace(shape, post_norms=config.use_sandwich_norm)


LFM = {"max_position_embeddings": 128000, "tie_word_embeddings": True, "rope_theta": 1e6}
LFM2 = LFM | {"intermediate_size": 12288, "num_key_value_heads": 8}
LFM3 = LFM | {
    "conv_L_cache": 7, "head_dim": 128, "num_key_value_heads": 4, "sliding_window": 256,
    "rope_local_base_freq": 1e6,
    "rope_parameters": {
        "sliding_attention": {"rope_theta": 1e4},
        "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.5, "rope_theta": 1e6},
    },
}  # fmt: skip

LFM_LAYER: dict[Part, str] = {
    "attention_norm": "operator_norm", "mlp_norm": "ffn_norm",
    "recurrent_in": "conv.in_proj", "convolution": "conv.conv", "recurrent_out": "conv.out_proj",
    "mlp_in": "feed_forward.w1 feed_forward.w3", "mlp_out": "feed_forward.w2",
}  # fmt: skip
LFM2_LAYER: dict[Part, str] = {
    "query_norm": "self_attn.q_layernorm",
    "key_norm": "self_attn.k_layernorm",
    "attention_out": "self_attn.out_proj",
}
LFM3_LAYER: dict[Part, str] = {
    "qkv": f"{QKV} self_attn.gate_proj | {QKV} self_attn.g_proj",
    "post_attention_norm": "post_operator_norm",
    "post_mlp_norm": "post_ffn_norm",
}
LFM_OUTER: dict[Part, str] = {"final_norm": "model.embedding_norm"}
FAMILIES = {
    "lfm2": Family(lfm2, llama_with(LFM_LAYER | LFM2_LAYER, LFM_OUTER), LFM2, Lfm2Config),
    "lfm3": Family(lfm3, llama_with(LFM_LAYER | LFM3_LAYER, LFM_OUTER), LFM3, Lfm3Config),
}
