"""Granite 3, and the Granite 4 models that have attention only."""

from dataclasses import replace

from msgspec import structs

from engine.models.architecture import Architecture
from engine.models.families.family import Family, llama, with_attention
from engine.models.families.hub_config import HubConfig, Size, unsupported
from engine.models.families.layouts import LLAMA, llama_with
from engine.models.rotary import Positive


class GraniteConfig(HubConfig, kw_only=True):
    embedding_multiplier: Positive = 1.0
    attention_multiplier: Positive = 1.0
    residual_multiplier: Positive = 1.0
    logits_scaling: Positive = 1.0


class Granite4Config(GraniteConfig, kw_only=True):
    LAYER_TYPES = ("attention", "full_attention")
    shared_intermediate_size: Size = 1024
    num_local_experts: int = 8
    position_embedding_type: str | None = None


def granite(config: GraniteConfig) -> Architecture:
    return replace(
        with_attention(llama(config), scale=config.attention_multiplier),
        embedding_scale=config.embedding_multiplier,
        residual_scale=config.residual_multiplier,
        logit_scale=1 / config.logits_scaling,
    )


def granite4(config: Granite4Config) -> Architecture:
    if not config.layer_types:
        raise unsupported("layer_types", "mamba")
    if config.num_local_experts:
        raise unsupported("num_local_experts", config.num_local_experts)
    shape = granite(
        structs.replace(config, intermediate_size=config.shared_intermediate_size, mlp_bias=False)
    )
    return shape if config.position_embedding_type == "rope" else with_attention(shape, rotary=None)


GRANITE4_LAYOUT = llama_with({"mlp_in": "shared_mlp.input_linear", "mlp_out": "shared_mlp.output_linear"})
FAMILIES = {
    "granite": Family(granite, LLAMA, config=GraniteConfig),
    "granitemoehybrid": Family(granite4, GRANITE4_LAYOUT, config=Granite4Config),
}
