"""A GGUF file of the Llama or Qwen families."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy
import torch

from engine.errors import LoadError
from engine.loading.checkpoint import Checkpoint, Conventions, DecoderNetwork
from engine.loading.stable_file import StableFile
from engine.loading.tokenizers.gguf import gguf_vocabulary
from engine.models.architecture import Architecture, AttentionShape, Rotary
from engine.models.families import layouts
from engine.models.families.family import with_attention
from engine.models.families.hub import describe
from engine.models.weights import StoredTensor, Tensors, Weights
from engine.options import EngineOptions

# The header holds the tokenizer. With a vocabulary of 262,144 tokens, it is about a quarter of this.
MAX_HEADER_BYTES = 64 << 20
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


class TensorEntry(NamedTuple):
    name: str
    kind: gguf.GGMLQuantizationType
    shape: tuple[int, ...]
    offset: int
    size: int  # in bytes


class Reader(gguf.GGUFReader):
    """Parses a copy of the header. The library's memory map is slow, and fatal if the file shrinks."""

    @property
    def data(self) -> Any:
        return self._copy

    @data.setter
    def data(self, mapped: Any) -> None:
        # The zeros beyond the header stand for the tensors. They are never touched, so they take no memory.
        self._copy = numpy.zeros(len(mapped), numpy.uint8)
        with Path(mapped.filename).open("rb") as file:
            file.readinto(self._copy[:MAX_HEADER_BYTES].data)


def open_gguf(path: Path, options: EngineOptions) -> Checkpoint:
    if options.model_class:
        raise LoadError("--model-class cannot load a GGUF file. Leave it out.")
    file = StableFile(path)
    with file.reading():
        fields, entries = read_header(path)
    if (family := fields.get("general.architecture")) not in ARCHITECTURES:
        raise LoadError(
            f"The architecture {family!r} is not supported in GGUF, only {', '.join(ARCHITECTURES)}. "
            "Serve the model's original weights."
        )
    if fields.get("split.count", 1) > 1:
        raise LoadError(f"{path} is one part of several. Join them with `llama-gguf-split --merge`.")
    return Checkpoint(
        network=partial(describe_network, file, fields, entries),
        vocabulary=partial(gguf_vocabulary, fields),
        conventions=Conventions(
            chat_template=fields.get("tokenizer.chat_template"),
            tool_template=fields.get("tokenizer.chat_template.tool_use"),
        ),
    )


def read_header(path: Path) -> tuple[dict[str, Any], list[TensorEntry]]:
    try:
        reader = Reader(path)
        if reader.data_offset > MAX_HEADER_BYTES:
            raise ValueError(f"its header is larger than {MAX_HEADER_BYTES >> 20} MiB")
        fields = {name: field.contents() for name, field in reader.fields.items()}
    except Exception as error:  # the library raises whatever numpy does
        raise LoadError(f"{path} is cut off or damaged ({error}). Download it again.") from None
    entries = [
        TensorEntry(
            each.name, each.tensor_type, tuple(each.shape.tolist()[::-1]), each.data_offset, each.n_bytes
        )
        for each in reader.tensors
    ]
    return fields, entries


def describe_network(
    file: StableFile, fields: Mapping[str, Any], entries: list[TensorEntry]
) -> DecoderNetwork:
    family = fields["general.architecture"]
    own = {key.removeprefix(f"{family}."): value for key, value in fields.items()}
    tensors = {entry.name: StoredTensor(entry.shape, partial(dequantize, file, entry)) for entry in entries}
    vocab_size = next((entry.shape[0] for entry in entries if entry.name == "token_embd.weight"), 1)
    # Llama's converter puts the two dimensions of each rotary pair side by side.
    layout = replace(layouts.GGUF, adjacent_pairs=family == "llama")
    weights = Weights(architecture(family, own, vocab_size, tensors), layout, tensors)
    return DecoderNetwork(weights, family, low_bit_format(entries))


def low_bit_format(entries: list[TensorEntry]) -> str | None:
    """The commonest format among the tensors of under 8 bits a weight."""
    formats = Counter(
        f"{8 * entry.size // math.prod(entry.shape)}-bit weights ({entry.kind.name})"
        for entry in entries
        if entry.size < math.prod(entry.shape)
    )
    return max(formats, key=formats.__getitem__, default=None)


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
    attention = shape.layers[0].mixer
    assert isinstance(attention, AttentionShape)
    if own.get("rope.dimension_count", attention.head_width) != attention.head_width:
        unsupported.append("rope.dimension_count")
    if unsupported:
        raise LoadError(
            f"The file sets {unsupported[0]}, which is not supported. Serve the original weights."
        )
    if "rope_freqs.weight" in tensors and (plain := attention.rotary):
        # Llama 3's scaling, stored as a divisor for each pair.
        frequencies = torch.tensor(plain.frequencies) / tensors["rope_freqs.weight"].read()
        scaled = Rotary(tuple(frequencies.tolist()), plain.scale)
        return with_attention(shape, rotary=scaled)
    return shape


def dequantize(file: StableFile, entry: TensorEntry) -> torch.Tensor:
    rows_of_bytes = file.read_bytes(entry.offset, entry.size).reshape(*entry.shape[:-1], -1)
    try:
        return torch.from_numpy(gguf.dequantize(rows_of_bytes, entry.kind))
    except NotImplementedError:
        raise LoadError(f"{entry.kind.name} weights are not supported. Serve a Q8_0 file.") from None
