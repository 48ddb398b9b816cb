"""The models of the book "Build a Large Language Model (From Scratch)": its GPT, its Llama and its Qwen3."""

import re
from dataclasses import replace

from msgspec import Struct

from engine.errors import LoadError
from engine.models.architecture import Part
from engine.models.families.family import llama, with_attention
from engine.models.families.hyperparameters import Hyperparameters
from engine.models.families.layouts import OWN_CLASS, in_layers
from engine.models.families.nanogpt import gpt_shape
from engine.models.families.trainers import Keys, Sizes, Trainer
from engine.models.layout import Layout
from engine.models.rotary import Positive
from engine.models.weights import Tensors, Weights

KEYS = Keys(
    layers="n_layers", width="emb_dim", mlp_width="hidden_dim", heads="n_heads", kv_heads="n_kv_groups",
    context="context_length", epsilon="norm_eps", rope_theta="rope_base", activation="activation",
)  # fmt: skip
# The book's four sizes are GPT-2's. This is each one's head count, by its width and its layers.
GPT2_HEADS = {(768, 12): 12, (1024, 24): 16, (1280, 36): 20, (1600, 48): 25}
OUTER: dict[Part, str] = {
    "embedding": "tok_emb", "positions": "pos_emb", "final_norm": "final_norm", "head": "out_head",
}  # fmt: skip
LAYER: dict[Part, str] = {
    "attention_norm": "norm1",
    "qkv": "att.W_query att.W_key att.W_value | att.qkv",
    "query_norm": "att.q_norm",
    "key_norm": "att.k_norm",
    "attention_out": "att.out_proj | att.proj",
    "mlp_norm": "norm2",
    "mlp_in": "ff.layers.0 | ff.fc1 ff.fc2",
    "mlp_out": "ff.layers.2 | ff.fc3",
}
LAYOUT = Layout(OUTER | in_layers("trf_blocks", LAYER), r"\.att\.(mask|cos|sin)$", way_out=OWN_CLASS)


class RopeStretch(Struct):
    factor: Positive
    low_freq_factor: Positive
    high_freq_factor: Positive
    original_context_length: Positive


def with_usual_names(state: Tensors) -> Tensors:
    """The book's own norms call their parameters `scale` and `shift`."""
    return {
        re.sub(r"\.shift$", ".bias", re.sub(r"\.scale$", ".weight", name)): tensor
        for name, tensor in state.items()
    }


def gpt(settings: Hyperparameters, state: Tensors) -> Weights:
    state = with_usual_names(state)
    sizes = Sizes(settings, state, LAYOUT, KEYS)
    if sizes.has("head") and (outputs := sizes.matrix("head")[0]) < sizes.vocab_size:
        raise LoadError(f"The checkpoint is a classifier, with {outputs} outputs. It cannot write text.")
    settings.measure("qkv_bias", "qkv" in sizes.biased(), checks_saved=False)
    usual_heads = GPT2_HEADS.get((sizes.width, sizes.layers))
    return Weights(gpt_shape(sizes, sizes.positions(), "gelu_new", usual_heads=usual_heads), LAYOUT, state)


def llama_or_qwen(settings: Hyperparameters, state: Tensors) -> Weights:
    state = with_usual_names(state)
    sizes = Sizes(settings, state, LAYOUT, KEYS)
    is_qwen = sizes.has("query_norm", 0)
    settings.measure("qk_norm", is_qwen)
    heads = sizes.heads()
    if is_qwen:
        config = sizes.llama(heads, context=40_960, epsilon=1e-6, rope_theta=1e6)
        return Weights(with_attention(llama(config), qk_norm="head"), LAYOUT, state)

    # Its Llama 2, 3 and 3.2 have the same tensors.
    rope_theta = settings.require("rope_base", Positive, "the rotary base")
    config = sizes.llama(heads, context=8192, epsilon=1e-5, rope_theta=rope_theta)
    if stretch := settings.assume("rope_freq", RopeStretch, None):
        config.rope_scaling = {
            "rope_type": "llama3",
            "factor": stretch.factor,
            "low_freq_factor": stretch.low_freq_factor,
            "high_freq_factor": stretch.high_freq_factor,
            "original_max_position_embeddings": stretch.original_context_length,
        }
    return Weights(replace(llama(config), biased=sizes.biased()), LAYOUT, state)


GPT = Trainer("LLMs-from-scratch", "trf_blocks.0.ff.layers.0.weight", gpt, ("drop_rate",))
LLAMA = Trainer("LLMs-from-scratch", "trf_blocks.0.ff.fc1.weight", llama_or_qwen, ("dtype",))
