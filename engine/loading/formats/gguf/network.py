"""Describes the network in a GGUF file."""

from collections.abc import Mapping
from typing import Any

from engine.loading.checkpoint import BuiltInNetwork
from engine.loading.formats.gguf.families import gemma, granite, lfm, llama_like, qwen
from engine.loading.formats.gguf.file import GgufContent
from engine.loading.formats.gguf.keys import Keys, refusal, unsupported
from engine.loading.formats.gguf.rope import with_adjusted_rotary
from engine.loading.formats.gguf.tensors import with_separate_qkv
from engine.loading.report import note
from engine.models.families.hub import LONG_FACTORS, describe
from engine.models.weights import Weights

ARCHITECTURES = gemma.FAMILIES | granite.FAMILIES | lfm.FAMILIES | llama_like.FAMILIES | qwen.FAMILIES


def describe_network(content: GgufContent, wanted_context: int | None) -> BuiltInNetwork:
    check_not_rotated(content.fields)
    keys = Keys(content.fields)
    keys.expect("attention.causal", True)
    if keys.get("block_count") > len(content.tensors):
        raise refusal("The file has fewer tensors than its block_count has layers.")

    family = ARCHITECTURES[content.fields["general.architecture"]]
    config = family.config(keys, content.tensors)
    shape, _ = describe(config, wanted_context)
    if describe(config)[0].window < shape.window:
        note(LONG_FACTORS)
    shape = with_adjusted_rotary(shape, keys, content.tensors)
    keys.check_all_read()

    tensors = family.restore(content.tensors, shape)
    if "attn_qkv" not in family.layout.names["qkv"]:
        tensors = with_separate_qkv(tensors, shape)
    weights = Weights(shape, family.layout, tensors)
    return BuiltInNetwork(weights, config["model_type"], content.low_bit_format)


def check_not_rotated(fields: Mapping[str, Any]) -> None:
    """Such weights have the usual names and shapes, but expect a Hadamard transform of their inputs."""
    for key, value in fields.items():
        if key.startswith("prism.hadamard."):
            raise unsupported(key, value)
