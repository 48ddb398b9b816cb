"""A state dict with transformers' tensor names, but with no `config.json`, or only part of one."""

from dataclasses import replace
from typing import Any

from engine.errors import LoadError
from engine.models.families.hub import FAMILIES, check_window_read, describe, keys_of, overridden
from engine.models.families.hub_config import Size
from engine.models.families.hyperparameters import FLAG, ROPE_INTERLEAVED, Hyperparameters
from engine.models.families.layouts import OWN_CLASS
from engine.models.families.trainers import Keys, Sizes, Trainer
from engine.models.rotary import Positive
from engine.models.weights import Tensors, Weights

GPT2_KEYS = Keys(
    layers="n_layer", width="n_embd", mlp_width="n_inner", heads="n_head", context="n_positions",
    epsilon="layer_norm_epsilon", activation="activation_function",
)  # fmt: skip
# The families whose layers all have the first one's sizes. Any other needs its whole config.
UNIFORM = (
    "llama", "mistral", "ministral", "ministral3", "smollm3", "phi3", "olmo3", "qwen2", "qwen3", "qwen3_moe",
    "granite", "gemma2", "gemma3_text",
)  # fmt: skip


def gpt2(settings: Hyperparameters, state: Tensors) -> Weights:
    sizes = Sizes(settings, state, FAMILIES["gpt2"].layout, GPT2_KEYS)
    config = {
        **settings.saved,
        **settings.given,
        **settings.measured,
        "model_type": "gpt2",
        "n_positions": sizes.positions(),
        "n_head": sizes.heads().queries,
        "activation_function": sizes.activation("gelu_new"),
        "layer_norm_epsilon": sizes.epsilon(1e-5),
    }
    settings.asked.update(keys_of("gpt2"))
    return Weights(*describe(config), state)


def model_type_of(settings: Hyperparameters, state: Tensors) -> str:
    """Where families share their tensors' names, the plainest is assumed."""

    def has(name: str) -> bool:
        return f"model.layers.0.{name}" in state or f"layers.0.{name}" in state

    declared = settings.find("model_type", str)
    if declared in FAMILIES:
        return str(declared)
    if declared:
        raise LoadError(
            f"The model_type {declared!r} is not built in. Serve the folder that `save_pretrained` writes, "
            "or name the model's class with --model-class."
        )
    if has("post_feedforward_layernorm.weight") or not has("input_layernorm.weight"):
        settings.require("model_type", str, "which of transformers' families they belong to")
    if has("self_attn.q_norm.weight"):
        usual = "qwen3_moe" if has("mlp.gate.weight") else "qwen3"
    elif has("self_attn.qkv_proj.weight"):
        usual = "phi3"
    elif settings.find("sliding_window", Size) and not has("self_attn.q_proj.bias"):
        usual = "mistral"
    else:
        usual = "qwen2" if has("self_attn.q_proj.bias") and not has("self_attn.o_proj.bias") else "llama"
    return str(settings.assume("model_type", str, usual))


def measured_config(settings: Hyperparameters, state: Tensors, model_type: str) -> dict[str, Any]:
    family = FAMILIES[model_type]
    sizes = Sizes(settings, state, family.layout, Keys())
    heads = sizes.heads()
    biased = sizes.biased()
    usual = {"max_position_embeddings": 2048, "rms_norm_eps": 1e-6, "rope_theta": 10_000.0, **family.defaults}
    config = {
        **settings.measured,
        "num_attention_heads": heads.queries,
        "tie_word_embeddings": sizes.tied_head,
        "attention_bias": "attention_out" in biased,
        "mlp_bias": "mlp_out" in biased,
        "max_position_embeddings": sizes.context(usual["max_position_embeddings"]),
        "rms_norm_eps": sizes.epsilon(usual["rms_norm_eps"]),
    }
    if not settings.find("rope_parameters", dict) and "rope_parameters" not in usual:
        config["rope_theta"] = settings.assume("rope_theta", Positive, usual["rope_theta"])
    if not model_type.startswith("gemma"):  # which has another key for it
        config["hidden_act"] = settings.assume("hidden_act", str, "silu")
    if sizes.experts:
        config |= {
            "num_experts": sizes.experts,
            "moe_intermediate_size": sizes.mlp_width,
            "num_experts_per_tok": settings.require(
                "num_experts_per_tok", Size, "the experts for each token"
            ),
            "norm_topk_prob": settings.require("norm_topk_prob", bool, "whether their weights add up to 1"),
        }
    return config


def family(settings: Hyperparameters, state: Tensors) -> Weights:
    model_type = model_type_of(settings, state)
    config = overridden(settings.saved, settings.given) | {"model_type": model_type}
    config.pop(ROPE_INTERLEAVED, None)  # `with_rotary_layout` reads it, for every trainer
    if model_type in UNIFORM:
        config |= measured_config(settings, state, model_type)
    settings.asked.update(keys_of(model_type))
    architecture, layout = describe(config, settings.wanted_context)
    check_window_read(settings.given, model_type, architecture)
    way_out = f"If it is not a {model_type}, name its family with {FLAG} model_type=NAME. {OWN_CLASS}"
    return Weights(architecture, replace(layout, way_out=way_out), state)


GPT2 = Trainer("transformers", "transformer.h.0.attn.c_attn.weight", gpt2, has_activation_key=True)
FAMILY = Trainer("transformers", "model.layers.0.self_attn.o_proj.weight", family, has_activation_key=True)
