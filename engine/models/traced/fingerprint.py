"""A hash of a traced graph and its weights. KV block files are named after it."""

from collections.abc import Iterator
from dataclasses import fields

from torch import Tensor
from xxhash import xxh3_128

from engine.models.traced.graph import Graph


def graph_fingerprint(graph: Graph) -> str:
    digest = xxh3_128()
    for node in graph.nodes:
        settings = [getattr(node.operation, each.name) for each in fields(node.operation) if each.repr]
        for part in parts_of((type(node.operation).__name__, *settings, node.inputs, node.outputs)):
            digest.update(part)
    return digest.hexdigest()


def parts_of(value: object) -> Iterator[bytes]:
    if isinstance(value, tuple):
        for item in value:
            yield from parts_of(item)
    elif isinstance(value, Tensor):
        yield f"{value.dtype}{list(value.shape)}".encode()
        yield value.numpy().tobytes()
    else:
        yield f"{value!r};".encode()
