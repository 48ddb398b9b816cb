"""litgpt's one network, whose config makes it a Llama, a Qwen, a Gemma and many others."""

import re
from dataclasses import replace
from functools import partial
from typing import Annotated, Any, Literal

import msgspec
import torch
from msgspec import Meta

from engine.errors import LoadError
from engine.models.architecture import Activation, Architecture, AttentionShape, ExpertsShape, Layer, Part
from engine.models.families.hub_config import Size
from engine.models.families.hyperparameters import Hyperparameters
from engine.models.families.layouts import OWN_CLASS, gpt_with
from engine.models.families.trainers import Heads, Keys, Sizes, Trainer
from engine.models.rotary import Positive, Rope, rotary
from engine.models.stored_tensor import StoredTensor
from engine.models.weights import Tensors, Weights

KEYS = Keys(
    layers="n_layer", width="n_embd", heads="n_head", kv_heads="n_query_groups", head_width="head_size",
    context="block_size", epsilon="norm_eps", vocab_size="padded_vocab_size",
)  # fmt: skip
LAYER: dict[Part, str] = {
    "attention_norm": "norm_1",
    "qkv": "attn.qkv | attn.attn",
    "query_norm": "attn.norm_q",
    "key_norm": "attn.norm_k",
    "attention_out": "attn.proj",
    "post_attention_norm": "post_attention_norm",
    "mlp_norm": "norm_2",
    "mlp_in": "mlp.fc_1 mlp.fc_2 | mlp.fc",
    "mlp_out": "mlp.proj",
    "post_mlp_norm": "post_mlp_norm",
    "router": "mlp.gate",
    "experts_in": "mlp.experts.{expert}.fc_1 mlp.experts.{expert}.fc_2",
    "experts_out": "mlp.experts.{expert}.proj",
}
LAYOUT = replace(gpt_with(LAYER), way_out=OWN_CLASS)
# Options that the decoder lacks, each with the value that leaves it off.
LACKING = {
    "latent_attention": None,
    "rope_interleave": False,
    "n_expert_groups": None,
    "n_shared_expert": 0,
    "first_k_dense_replace": 0,
    "routed_scaling_factor": 1,
}
LLAMA3_STRETCH = {"factor", "low_freq_factor", "high_freq_factor", "original_max_seq_len"}
MlpClass = Literal["GptNeoxMLP", "LLaMAMLP", "GemmaMLP", "LLaMAMoE"]


def lacking(key: str, value: object) -> LoadError:
    return LoadError(
        f"litgpt's {key}={str(value)[:60]} is not built in. "
        "Serve it with litgpt's own class: --model-class litgpt/model.py:GPT."
    )


def litgpt(settings: Hyperparameters, state: Tensors) -> Weights:
    for key, off in LACKING.items():
        if (value := settings.find(key, object)) not in (None, off):
            raise lacking(key, value)
    sizes = Sizes(settings, state, LAYOUT, KEYS)
    heads = sizes.heads()
    is_parallel = settings.require(
        "parallel_residual", bool, "whether attention and the MLP run side by side"
    )
    if not sizes.has("final_norm"):
        raise lacking("norm_class_name", "LayerNorm without weights")

    biased = sizes.biased()
    if "lm_head.bias" in state:
        biased |= {"head"}
    is_plain = "transformer.h.0.mlp.fc.weight" in state
    mlp_class = settings.assume("mlp_class_name", MlpClass, "GptNeoxMLP" if is_plain else "LLaMAMLP")
    experts = None
    if sizes.experts:
        active = settings.require("n_expert_per_token", Size, "how many experts a token uses")
        experts = ExpertsShape(count=sizes.experts, active=active, width=sizes.mlp_width)
    mlp_width = 0 if experts else sizes.mlp_width
    shape = Architecture(
        vocab_size=sizes.vocab_size,
        context=sizes.context(4096),
        width=sizes.width,
        layers=tuple(Layer(mixer, mlp_width, experts) for mixer in attention_shapes(settings, sizes, heads)),
        norm_epsilon=sizes.epsilon(1e-5),
        tied_head=sizes.tied_head,
        activation=activation(settings, mlp_class),
        gated=not is_plain,
        biased=biased,
        layer_norm="final_norm" in biased,  # its LayerNorm always has a bias, and its RMSNorm never
        pre_norms=sizes.has("attention_norm", 0),
        post_norms=sizes.has("post_attention_norm", 0),
        embedding_scale=sizes.width**0.5 if settings.get("scale_embeddings", bool, False) else 1.0,
        logit_cap=settings.find("final_logit_softcapping", Positive),
        parallel_residual=is_parallel,
    )
    # litgpt itself goes by the model's name.
    has_unit_offset = "Gemma" in settings.get("name", str, "") and not shape.layer_norm
    layout = replace(LAYOUT, norm_offset=1.0 if has_unit_offset else 0.0)
    if is_parallel and not sizes.has("mlp_norm", 0):  # the two branches share a norm
        layout = replace(layout, names={**layout.names, "mlp_norm": layout.names["attention_norm"]})
        shape = replace(shape, biased=biased | {"mlp_norm"} if "attention_norm" in biased else biased)
    return Weights(shape, layout, {name: ungrouped(name, each, heads) for name, each in state.items()})


def activation(settings: Hyperparameters, mlp_class: MlpClass) -> Activation:
    approximation = settings.get("gelu_approximate", Literal["none", "tanh"], "none")
    if mlp_class.startswith("LLaMA"):
        return "silu"
    return "gelu_tanh" if approximation == "tanh" else "gelu"


def attention_shapes(settings: Hyperparameters, sizes: Sizes, heads: Heads) -> list[AttentionShape]:
    rope = global_rope(settings)
    # Positions are divided by this ratio.
    condensing = settings.get("rope_condense_ratio", Positive, 1)

    def shape_with(rope: Rope) -> AttentionShape:
        turning = rotary(rope, heads.width)
        frequencies = tuple(frequency / condensing for frequency in turning.frequencies)
        norms_rows = settings.find("norm_qk_type", str) == "olmo2"
        qk_norm: Literal["head", "row"] = "row" if norms_rows else "head"
        return AttentionShape(
            heads=heads.queries,
            kv_heads=heads.keys,
            head_width=heads.width,
            rotary=replace(turning, frequencies=frequencies) if frequencies else None,
            scale=settings.get("attention_scores_scalar", Positive, heads.width) ** -0.5,
            soft_cap=settings.find("attention_logit_softcapping", Positive),
            qk_norm=qk_norm if sizes.has("query_norm", 0) else None,
        )

    shapes = [shape_with(rope)] * sizes.layers
    local_layers = marked_layers(settings, "rope_indices", sizes.layers)
    if local_base := settings.find("rope_local_base_freq", Positive):
        local = shape_with(Rope(rope_theta=local_base, partial_rotary_factor=rope.partial_rotary_factor))
        for layer in local_layers:
            shapes[layer] = local
    sliding_layers = marked_layers(settings, "sliding_window_indices", sizes.layers)
    if window := settings.find("sliding_window_size", Size):
        for layer in sliding_layers:
            shapes[layer] = replace(shapes[layer], window=window)
    return shapes


def marked_layers(settings: Hyperparameters, key: str, layers: int) -> list[int]:
    marks = settings.get(key, Annotated[list[int | bool], Meta(min_length=layers)], [1] * layers)
    return [layer for layer in range(layers) if marks[layer]]


def global_rope(settings: Hyperparameters) -> Rope:
    share = settings.require("rotary_percentage", Positive, "how much of each head is rotated")
    values = {"rope_theta": settings.assume("rope_base", Positive, 10_000), "partial_rotary_factor": share}
    stretch = settings.get("rope_adjustments", dict[str, Any], {})
    if stretch.keys() == LLAMA3_STRETCH:
        original = stretch["original_max_seq_len"]
        values |= {**stretch, "rope_type": "llama3", "original_max_position_embeddings": original}
    elif stretch.keys() == {"factor"}:
        values |= {**stretch, "rope_type": "linear"}
    elif stretch:
        raise lacking("rope_adjustments", stretch)
    try:
        return msgspec.convert(values, Rope)
    except msgspec.ValidationError as error:
        raise LoadError(f"litgpt's rotary settings are not valid: {error}.") from None


def ungrouped(name: str, tensor: StoredTensor, heads: Heads) -> StoredTensor:
    """Under its earlier name, the projection has each group's queries, key and value together."""
    rows = (heads.queries + 2 * heads.keys) * heads.width
    if not re.search(r"\.attn\.attn\.(weight|bias)$", name) or tensor.shape[:1] != (rows,):
        return tensor
    return tensor._replace(read=partial(read_ungrouped, tensor, heads))


def read_ungrouped(tensor: StoredTensor, heads: Heads) -> torch.Tensor:
    groups = torch.unflatten(tensor.read(), 0, (heads.keys, -1))
    widths = [heads.queries // heads.keys * heads.width, heads.width, heads.width]
    return torch.cat([part.flatten(0, 1) for part in groups.split(widths, dim=1)])


LITGPT = Trainer(
    "litgpt",
    "transformer.h.0.attn.proj.weight",
    litgpt,
    (
        "hf_config", "vocab_size", "padding_multiple", "norm_class_name", "norm_qk", "norm_1", "norm_2",
        "post_attention_norm", "post_mlp_norm", "shared_attention_norm", "bias", "attn_bias", "n_expert",
        "n_expert_per_token", "moe_intermediate_size", "norm_topk_prob", "lm_head_bias",
    ),
)  # fmt: skip
