"""Granite 3, and the Granite 4 models that have attention only."""

from engine.loading.formats.gguf.families.family import ADJACENT_PAIRS, Config, GgufFamily, base_config
from engine.loading.formats.gguf.keys import Keys, refusal
from engine.models.weights import Tensors

# Granite 4's converter writes the Mamba sizes even if no layer uses them.
IDLE_KEYS = (
    "ssm.conv_kernel", "ssm.state_size", "ssm.group_count", "ssm.inner_size", "ssm.time_step_rank",
    "expert_used_count",
    "deepstack_mapping",  # the layers at which images enter
)  # fmt: skip


def granite(keys: Keys, tensors: Tensors) -> Config:
    if 0 in keys.per_layer("attention.head_count_kv", int, 1):
        raise refusal("The file has Mamba layers, which are not supported.")
    keys.expect("expert_count", 0)
    keys.ignore(IDLE_KEYS)
    config = base_config("granite", keys, tensors)
    config |= {
        "intermediate_size": keys.get("expert_shared_feed_forward_length", int, 0)
        or config["intermediate_size"],
        # A multiplier of 0 stands for the usual value.
        "attention_multiplier": keys.get("attention.scale", float, 0) or config["head_dim"] ** -0.5,
        "embedding_multiplier": keys.get("embedding_scale", float, 0) or 1.0,
        "residual_multiplier": keys.get("residual_scale", float, 0) or 1.0,
        "logits_scaling": keys.get("logit_scale", float, 0) or 1.0,
    }
    # For Granite, this key says whether there are rotary positions at all. Only Granite 4 can lack them.
    if keys.get("rope.scaling.finetuned", bool, True):
        return config
    return config | {
        "model_type": "granitemoehybrid",
        "position_embedding_type": "nope",
        "layer_types": ["attention"] * config["num_hidden_layers"],
        "num_local_experts": 0,
        "shared_intermediate_size": config["intermediate_size"],
    }


# An attention-only Granite 4 may have any of these names, depending on its config and the converter's age.
FAMILIES = dict.fromkeys(("granite", "granitemoe", "granitehybrid"), GgufFamily(granite, ADJACENT_PAIRS))
