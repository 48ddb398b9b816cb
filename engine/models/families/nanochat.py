"""nanochat's first network, which is the one that transformers has. `nanochat_releases.py` has the rest."""

from dataclasses import replace

from engine.models.architecture import Architecture, Rotary
from engine.models.families.family import Family, llama, with_attention
from engine.models.families.hub_config import HubConfig
from engine.models.families.layouts import llama_with
from engine.models.rotary import Positive, rotary


class NanochatConfig(HubConfig, kw_only=True):
    final_logit_softcapping: Positive | None = 15.0


def nanochat(config: NanochatConfig) -> Architecture:
    usual = rotary(config.rope(), config.head_width)
    backwards = Rotary(tuple(-frequency for frequency in usual.frequencies))
    # nanochat norms queries and keys after it rotates them. Without weights the two steps commute,
    # except that the norm undoes any scale of the rotation.
    shape = with_attention(llama(config), rotary=backwards, qk_norm="head")
    return replace(
        shape, gated=False, norm_weights=False, embedding_norm=True, logit_cap=config.final_logit_softcapping
    )


FAMILIES = {
    "nanochat": Family(
        nanochat,
        llama_with({"mlp_in": "mlp.fc1", "mlp_out": "mlp.fc2"}),
        {"hidden_act": "relu2"},
        NanochatConfig,
    )
}
