"""A GGUF file of the Llama or Qwen families."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import gguf
import numpy
import torch

from engine.errors import LoadError
from engine.loading.backend import load_decoder
from engine.loading.checkpoint import Checkpoint, Conventions, Network
from engine.loading.tokenizers.gguf import gguf_vocabulary
from engine.models.architecture import Architecture, Rotary
from engine.models.families import layouts
from engine.models.families.hub import describe
from engine.models.weights import Tensors, Weights
from engine.options import EngineOptions

ARCHITECTURES = ("llama", "qwen2", "qwen3")
# transformers' names for the keys under the architecture's own.
CONFIG_KEYS = {
    "context_length": "max_position_embeddings", "embedding_length": "hidden_size",
    "block_count": "num_hidden_layers", "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads", "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim", "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "rope.freq_base": "rope_theta",
}  # fmt: skip
SCALING_KEYS = {
    "rope.scaling.type": "rope_type", "rope.scaling.factor": "factor",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
}  # fmt: skip
NOT_IMPLEMENTED = (
    "expert_count",
    "attention.sliding_window",
    "rope.scaling.attn_factor",
    "rope.scale_linear",
)


class Reader(gguf.GGUFReader):
    """The library slices a memmap several times for each token, which takes most of a model's start."""

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
        ordered = numpy.dtype(dtype).newbyteorder(override_order or self.byte_order)
        return numpy.frombuffer(self.data, ordered, int(count), int(offset))


def open_gguf(path: Path, options: EngineOptions) -> Checkpoint:
    if options.model_class:
        raise LoadError("--model-class cannot load a GGUF file. Leave it out.")
    try:
        reader = Reader(path)
        fields = {name: field.contents() for name, field in reader.fields.items()}
    except Exception as error:  # the library raises whatever numpy does
        raise LoadError(f"{path} is cut off or damaged ({error}). Download it again.") from None
    if (family := fields.get("general.architecture")) not in ARCHITECTURES:
        raise LoadError(
            f"The architecture {family!r} is not supported in GGUF, only {', '.join(ARCHITECTURES)}. "
            "Serve the model's original weights."
        )
    if fields.get("split.count", 1) > 1:
        raise LoadError(f"{path} is one part of several. Join them with `llama-gguf-split --merge`.")
    return Checkpoint(
        network=partial(load_network, fields, reader.tensors, options),
        vocabulary=partial(gguf_vocabulary, fields),
        conventions=Conventions(
            chat_template=fields.get("tokenizer.chat_template"),
            tool_template=fields.get("tokenizer.chat_template.tool_use"),
        ),
    )


def load_network(
    fields: Mapping[str, Any], stored: list[gguf.ReaderTensor], options: EngineOptions
) -> Network:
    family = fields["general.architecture"]
    own = {key.removeprefix(f"{family}."): value for key, value in fields.items()}
    tensors = {tensor.name: partial(dequantize, tensor) for tensor in stored}
    vocab_size = next((int(each.shape[-1]) for each in stored if each.name == "token_embd.weight"), 1)
    # Llama's converter puts the two dimensions of each rotary pair side by side.
    layout = replace(layouts.GGUF, adjacent_pairs=family == "llama")
    network = load_decoder(Weights(architecture(family, own, vocab_size, tensors), layout, tensors), options)

    narrow = [tensor for tensor in stored if tensor.n_bytes < tensor.n_elements]
    if not narrow:
        return network
    usual = max(narrow, key=lambda one: sum(each.tensor_type == one.tensor_type for each in narrow))
    bits = 8 * usual.n_bytes // usual.n_elements
    notice = (
        f"The file's {bits}-bit weights ({usual.tensor_type.name}) are widened to "
        f"{network.precision}. A Q8_0 file would be as fast and as large in memory, and more accurate."
    )
    return replace(network, notices=(notice,))


def architecture(family: str, own: Mapping[str, Any], vocab_size: int, tensors: Tensors) -> Architecture:
    config = {name: own[key] for key, name in CONFIG_KEYS.items() if key in own}
    if own.get("rope.scaling.type", "none") != "none":
        config["rope_scaling"] = {name: own[key] for key, name in SCALING_KEYS.items() if key in own}
    shape, _ = describe(
        {
            "model_type": family,
            "vocab_size": vocab_size,
            "tie_word_embeddings": "output.weight" not in tensors,
            "attention_bias": "blk.0.attn_output.bias" in tensors,
            "mlp_bias": "blk.0.ffn_down.bias" in tensors,
            **config,
        }
    )
    unsupported = [key for key in NOT_IMPLEMENTED if own.get(key)]
    unsupported += ["rope.dimension_count"] * (
        own.get("rope.dimension_count", shape.head_width) != shape.head_width
    )
    if unsupported:
        raise LoadError(
            f"The file sets {unsupported[0]}, which is not supported. Serve the original weights."
        )
    if "rope_freqs.weight" in tensors and (plain := shape.layers[0].rotary):
        # Llama 3's scaling, stored as a divisor for each pair.
        frequencies = torch.tensor(plain.frequencies) / tensors["rope_freqs.weight"]()
        scaled = Rotary(tuple(frequencies.tolist()), plain.scale)
        return replace(shape, layers=tuple(replace(layer, rotary=scaled) for layer in shape.layers))
    return shape


def dequantize(tensor: gguf.ReaderTensor) -> torch.Tensor:
    try:
        values = gguf.dequantize(numpy.asarray(tensor.data), tensor.tensor_type)
    except NotImplementedError:
        raise LoadError(f"{tensor.tensor_type.name} weights are not supported. Serve a Q8_0 file.") from None
    return torch.from_numpy(values if values.flags.writeable else values.copy())
