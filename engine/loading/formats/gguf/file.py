"""Reads a GGUF file, or all the parts of a split one. It knows no architecture."""

import math
from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import torch

from engine.errors import LoadError
from engine.loading.formats.gguf.header import Header, TensorEntry, read_header
from engine.loading.gguf_names import parts_of
from engine.models.weights import StoredTensor, Tensors

# Gemma 4 E2B has over two billion values in this table, which would take 9 GB in float32.
HUGE_TABLE = "per_layer_token_embd.weight"
ROWS_AT_ONCE = 4096


class GgufContent(NamedTuple):
    fields: dict[str, Any]
    tensors: Tensors
    low_bit_format: str | None
    files: tuple[Path, ...]


def read_gguf(path: Path) -> GgufContent:
    """`path` may be any part of a split file. The first part holds the fields."""
    header = read_header(path)
    fields, entries = join_parts(path, header) if header.fields.get("split.count", 1) > 1 else header
    tensors = {entry.name: StoredTensor(entry.shape, partial(read_tensor, entry)) for entry in entries}
    files = tuple(dict.fromkeys(entry.file.path for entry in entries))
    return GgufContent(fields, tensors, low_bit_format(entries), files)


def join_parts(named: Path, named_header: Header) -> Header:
    count = named_header.fields["split.count"]
    paths = [named.with_name(name) for name in parts_of(named.name)]
    if len(paths) != count:
        raise LoadError(
            f"{named} is one part of several. Keep all {count} in one folder, "
            f"with names that end as -00001-of-{count:05}.gguf does."
        )
    if missing := [path for path in paths if not path.is_file()]:
        raise LoadError(f"The part {missing[0]} is missing. Download all {count} parts into one folder.")

    headers = [named_header if path == named else read_header(path) for path in paths]
    fields = headers[0].fields
    entries = [entry for header in headers for entry in header.entries]
    numbers = [header.fields.get("split.no") for header in headers]
    names = {entry.name for entry in entries}
    if numbers != list(range(count)) or not len(names) == len(entries) == fields.get("split.tensors.count"):
        raise LoadError(f"The parts of {named} do not belong together. Download them all again.")
    return Header(fields, entries)


def low_bit_format(entries: list[TensorEntry]) -> str | None:
    """The commonest format among the tensors of under 8 bits a weight."""
    formats = Counter(
        f"{8 * entry.size // math.prod(entry.shape)}-bit weights ({entry.kind.name})"
        for entry in entries
        if entry.size < math.prod(entry.shape)
    )
    return max(formats, key=formats.__getitem__, default=None)


def read_tensor(entry: TensorEntry) -> torch.Tensor:
    if entry.name != HUGE_TABLE or entry.kind == gguf.GGMLQuantizationType.F32:
        return dequantize(entry)
    # float16 rounds far more finely than any quantised format does.
    dtype = torch.bfloat16 if entry.kind == gguf.GGMLQuantizationType.BF16 else torch.float16
    table = torch.empty(entry.shape, dtype=dtype)
    row_bytes = entry.size // len(table)
    for start in range(0, len(table), ROWS_AT_ONCE):
        rows = table[start : start + ROWS_AT_ONCE]
        offset = entry.offset + start * row_bytes
        rows.copy_(dequantize(entry._replace(shape=rows.shape, offset=offset, size=len(rows) * row_bytes)))
    return table


def dequantize(entry: TensorEntry) -> torch.Tensor:
    rows_of_bytes = entry.file.read_bytes(entry.offset, entry.size).reshape(*entry.shape[:-1], -1)
    try:
        return torch.from_numpy(gguf.dequantize(rows_of_bytes, entry.kind))
    except NotImplementedError:
        raise LoadError(f"{entry.kind.name} weights are not supported. Serve a Q8_0 file.") from None
