"""Everything that is known about the settings of a user's class, and what its tensors add."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any

from engine.loading.files.pickles import StandIn, fields_of
from engine.models.families.hyperparameters import CONTEXT, LAYERS, VAGUE_WIDTH, WIDTH
from engine.models.weights import Tensors

TOKEN_TABLE = re.compile(r"(^|\.)(wte|tok\w*emb\w*|word_?emb\w*|embed_tokens|emb|embed|embeddings?)\.weight$")
POSITION_TABLE = re.compile(r"(^|\.)(wpe|pos\w*emb\w*|pos|positions?)(\.weight)?$")
NUMBERED = re.compile(r"(.*?)\.([0-9]+)\.(.+)")
DROPOUT = ("dropout", "drop_rate", "dropout_rate", "dropout_p", "attn_pdrop", "resid_pdrop", "embd_pdrop")


class ClassConfig(dict[str, Any]):
    """As a mapping, it holds what the files and --model-config say. Its parts keep their ranks."""

    def __init__(
        self,
        saved: Mapping[str, Any] | StandIn,
        *,
        beside: Mapping[str, Any],
        given: Mapping[str, Any],
        must_be_read: Collection[str],
        tensors: Tensors,
        measured: Mapping[str, Any],
    ) -> None:
        """`measured` is what a built-in family made of the tensors, if one knows their names."""
        self.saved, self.beside, self.given, self.must_be_read = saved, beside, given, must_be_read
        sizes = sizes_in(tensors)
        # These outrank the class's defaults.
        self.inferred = {**sizes, **measured}
        # These only fill an argument that has no default. Dropout has no effect on a served model.
        self.last_resort: dict[str, Any] = dict.fromkeys(DROPOUT, 0.0)
        if WIDTH[0] in sizes:
            self.last_resort |= dict.fromkeys(VAGUE_WIDTH, sizes[WIDTH[0]])
        window = {"context": sizes["context"]} if "context" in sizes else {}
        super().__init__({**window, **beside, **fields_of(saved), **given})


def sizes_in(tensors: Tensors) -> dict[str, int]:
    """The sizes that any model's tensors show, under all their usual names."""
    sizes: dict[str, int] = {}
    if tokens := only_table(tensors, TOKEN_TABLE):
        sizes |= {"vocab_size": tokens[0], **dict.fromkeys(WIDTH, tokens[1])}
    if positions := only_table(tensors, POSITION_TABLE):
        sizes |= dict.fromkeys(CONTEXT, positions[0])
    if layers := count_layers(tensors):
        sizes |= dict.fromkeys(LAYERS, layers)
    return sizes


def only_table(tensors: Tensors, pattern: re.Pattern[str]) -> tuple[int, int] | None:
    shapes = {tensor.shape for name, tensor in tensors.items() if pattern.search(name)}
    if len(shapes) != 1:
        return None
    [shape] = shapes
    # A bare parameter often has a leading dimension for the batch.
    return (shape[-2], shape[-1]) if len(shape) >= 2 and set(shape[:-2]) <= {1} else None


def count_layers(tensors: Tensors) -> int | None:
    """The length of the model's only list of like blocks."""
    lists: dict[str, dict[int, set[str]]] = defaultdict(lambda: defaultdict(set))
    for name in tensors:
        if numbered := NUMBERED.fullmatch(name):
            lists[numbered[1]][int(numbered[2])].add(numbered[3])
    lengths = [
        len(blocks)
        for blocks in lists.values()
        if sorted(blocks) == list(range(len(blocks)))
        and any("." in name for name in set.intersection(*blocks.values()))
    ]
    return lengths[0] if len(lengths) == 1 else None
