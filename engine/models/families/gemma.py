"""Gemma 2, 3 and 4."""

from dataclasses import replace

from msgspec import Struct

from engine.errors import LoadError
from engine.models.architecture import Architecture, AttentionShape, ExpertsShape, Layer, Part
from engine.models.families.family import Family, llama, with_attention, with_windows
from engine.models.families.hub_config import HubConfig, Size, activation, unsupported
from engine.models.families.layouts import llama_with
from engine.models.rotary import Positive, rotary


class GemmaConfig(HubConfig, kw_only=True):
    hidden_activation: str = "gelu_pytorch_tanh"
    query_pre_attn_scalar: Positive = 256
    sliding_window_pattern: Size = 6
    attn_logit_softcapping: Positive | None = None
    final_logit_softcapping: Positive | None = None


class LayerOverrides(Struct, kw_only=True, forbid_unknown_fields=True):
    head_dim: Size | None = None
    num_key_value_heads: Size | None = None


class Gemma4Config(GemmaConfig, kw_only=True):
    hidden_size_per_layer_input: int = 256
    vocab_size_per_layer_input: Size = 262144
    num_kv_shared_layers: int = 0
    use_double_wide_mlp: bool = False
    attention_k_eq_v: bool = False
    enable_moe_block: bool = False
    num_experts: Size | None = None
    top_k_experts: Size | None = None
    moe_intermediate_size: Size | None = None
    # transformers now writes the first, in place of the other two.
    per_layer_config: dict[str, LayerOverrides] | None = None
    global_head_dim: Size = 512
    num_global_key_value_heads: Size | None = None

    def is_sliding(self, index: int) -> bool:
        if index == self.num_hidden_layers - 1:
            return False
        return self.layer_types[index] == "sliding_attention" if self.layer_types else (index + 1) % 6 > 0

    def overrides(self, index: int) -> LayerOverrides:
        if self.per_layer_config is not None:
            by_layer = {key.lstrip("0") or "0": each for key, each in self.per_layer_config.items()}
            return by_layer.get(str(index), LayerOverrides())
        if self.is_sliding(index):
            return LayerOverrides()
        kv_heads = self.num_global_key_value_heads if self.attention_k_eq_v else None
        return LayerOverrides(head_dim=self.global_head_dim, num_key_value_heads=kv_heads)

    def kv_source(self, index: int) -> int | None:
        """A shared layer reads the last layer of its kind that is not shared."""
        first_shared = self.num_hidden_layers - self.num_kv_shared_layers
        if index < first_shared:
            return None
        sources = [each for each in range(first_shared) if self.is_sliding(each) == self.is_sliding(index)]
        if not sources:
            raise LoadError(
                f"Layer {index} has no earlier layer to share keys with. Check the model's config."
            )
        return sources[-1]


def gemma(config: GemmaConfig, shape: Architecture) -> Architecture:
    return replace(
        shape,
        activation=activation(config, "hidden_activation"),
        post_norms=True,
        embedding_scale=config.hidden_size**0.5,
        logit_cap=config.final_logit_softcapping,
    )


def gemma2(config: GemmaConfig) -> Architecture:
    shape = with_windows(gemma(config, llama(config)), config, lambda index: index % 2 == 0)
    return with_attention(
        shape, scale=config.query_pre_attn_scalar**-0.5, soft_cap=config.attn_logit_softcapping
    )


def gemma3(config: GemmaConfig) -> Architecture:
    every = config.sliding_window_pattern
    shape = with_windows(
        gemma(config, llama(config)), config, lambda index: (index + 1) % every > 0, has_own_rope=True
    )
    return with_attention(shape, scale=config.query_pre_attn_scalar**-0.5, qk_norm="head")


def gemma4(config: Gemma4Config) -> Architecture:
    if config.hidden_size_per_layer_input and config.vocab_size_per_layer_input != config.vocab_size:
        raise unsupported("vocab_size_per_layer_input", config.vocab_size_per_layer_input)
    shape = gemma(config, llama(config, config.rope()))
    layers = tuple(gemma4_layer(config, index) for index in range(config.num_hidden_layers))
    return replace(
        shape, layers=layers, layer_embedding_width=config.hidden_size_per_layer_input, layer_scales=True
    )


def gemma4_layer(config: Gemma4Config, index: int) -> Layer:
    is_sliding, overrides = config.is_sliding(index), config.overrides(index)
    head_width = overrides.head_dim or config.head_width
    attention = AttentionShape(
        heads=config.num_attention_heads,
        kv_heads=overrides.num_key_value_heads or config.num_key_value_heads or config.num_attention_heads,
        head_width=head_width,
        rotary=rotary(config.rope("sliding_attention" if is_sliding else "full_attention"), head_width),
        window=config.sliding_window if is_sliding else None,
        scale=1.0,
        qk_norm="head",
        value_norm=True,
        values_from_keys=config.attention_k_eq_v and not is_sliding,
        kv_source=config.kv_source(index),
    )
    mlp_width = config.intermediate_size
    if config.use_double_wide_mlp and attention.kv_source is not None:
        mlp_width *= 2
    experts = None
    if config.enable_moe_block:
        experts = ExpertsShape(
            count=config.num_experts or 0,
            active=config.top_k_experts or 0,
            width=config.moe_intermediate_size or 0,
            is_own_branch=True,
        )
    return Layer(attention, mlp_width, experts)


GEMMA = {
    "tie_word_embeddings": True, "sliding_window": 4096, "max_position_embeddings": 131072,
    "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26,
    "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256,
}  # fmt: skip
GEMMA2 = GEMMA | {
    "vocab_size": 256000, "max_position_embeddings": 8192,
    "attn_logit_softcapping": 50, "final_logit_softcapping": 30,
}  # fmt: skip
GEMMA3 = GEMMA | {"vocab_size": 262208, "rope_theta": 1e6}
GEMMA4 = GEMMA | {
    "vocab_size": 262144, "num_hidden_layers": 30, "sliding_window": 512,
    "rope_parameters": {
        "sliding_attention": {"rope_theta": 1e4},
        "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
    },
}  # fmt: skip
GEMMA4_UNIFIED = GEMMA4 | {
    "hidden_size_per_layer_input": 0,
    "sliding_window": 1024,
    "max_position_embeddings": 262144,
}

FOUR_NORMS: dict[Part, str] = {
    "post_attention_norm": "post_attention_layernorm",
    "mlp_norm": "pre_feedforward_layernorm",
    "post_mlp_norm": "post_feedforward_layernorm",
}
GEMMA4_LAYER: dict[Part, str] = {
    "layer_input_gate": "per_layer_input_gate", "layer_input_out": "per_layer_projection",
    "post_layer_input_norm": "post_per_layer_input_norm", "layer_scale": "layer_scalar",
    "router": "router.proj", "router_scale": "router.scale", "expert_scale": "router.per_expert_scale",
    "experts_in": "experts.gate_up_proj", "experts_out": "experts.down_proj",
    "experts_norm": "pre_feedforward_layernorm_2", "post_experts_norm": "post_feedforward_layernorm_2",
    "post_dense_norm": "post_feedforward_layernorm_1",
}  # fmt: skip
GEMMA4_OUTER: dict[Part, str] = {
    "layer_embedding": "model.embed_tokens_per_layer",
    "layer_embedding_projection": "model.per_layer_model_projection",
    "layer_embedding_norm": "model.per_layer_projection_norm",
}
GEMMA_LAYOUT = replace(llama_with(FOUR_NORMS), norm_offset=1.0)
GEMMA4_LAYOUT = llama_with(FOUR_NORMS | GEMMA4_LAYER, GEMMA4_OUTER)
FAMILIES = {
    "gemma2": Family(gemma2, GEMMA_LAYOUT, GEMMA2, GemmaConfig),
    "gemma3_text": Family(gemma3, GEMMA_LAYOUT, GEMMA3, GemmaConfig),
    "gemma4_text": Family(gemma4, GEMMA4_LAYOUT, GEMMA4, Gemma4Config),
    "gemma4_unified_text": Family(gemma4, GEMMA4_LAYOUT, GEMMA4_UNIFIED, Gemma4Config),
}
