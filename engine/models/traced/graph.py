"""A network as a graph of operations on rows.

Every value that is computed for a token is a column with an id of its own. A node reads lists of such ids,
and gives new ones. So reshaping, slicing and concatenating need no nodes: they only change the lists.
"""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from engine.models.architecture import KVLayer
from engine.models.operations import Index
from engine.models.traced.primitives import Function, RowFunction

Columns = Tensor  # ids, in one dimension
# The id of the token itself, which only a `Lookup` can use.
TOKEN_COLUMN = 0


@dataclass(frozen=True)
class Constant:
    values: Tensor


@dataclass(frozen=True)
class Lookup:
    table: Tensor
    index: Index


@dataclass(frozen=True)
class Linear:
    """Several weights, each [outputs, inputs], make one product."""

    weights: tuple[Tensor, ...]
    biases: tuple[Tensor | None, ...]


@dataclass(frozen=True)
class Norm:
    weight: Tensor
    bias: Tensor | None
    epsilon: float
    center: bool


@dataclass(frozen=True)
class Elementwise:
    function: Function


@dataclass(frozen=True)
class Sums:
    slices: int


@dataclass(frozen=True)
class InTorch:
    name: str
    arguments: str  # those that are not tensors, for the fingerprint
    function: RowFunction = field(compare=False)  # the two fields above stand for it


@dataclass(frozen=True)
class Attention:
    """Causal. Its inputs are queries, keys and values. Neighbouring query heads share a KV head."""

    head_width: int
    scale: float
    soft_cap: float | None
    window: int | None


Operation = Constant | Lookup | Linear | Norm | Elementwise | Sums | InTorch | Attention


@dataclass(frozen=True, eq=False)
class Node:
    operation: Operation
    inputs: tuple[Columns, ...]
    outputs: Columns


@dataclass(frozen=True)
class Graph:
    nodes: list[Node]  # each after those that it reads
    logits: Columns

    @property
    def kv_layers(self) -> dict[int, KVLayer]:
        """A layer's number is its node's index."""
        return {
            index: KVLayer(
                len(node.inputs[1]) // attention.head_width, attention.head_width, attention.window
            )
            for index, node in enumerate(self.nodes)
            if isinstance(attention := node.operation, Attention)
        }


class GraphBuilder:
    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self._next_column = TOKEN_COLUMN + 1

    def add(self, operation: Operation, *inputs: Columns, width: int) -> Columns:
        outputs = torch.arange(self._next_column, self._next_column + width)
        self._next_column += width
        self.nodes.append(Node(operation, inputs, outputs))
        return outputs

    def constant(self, values: Tensor) -> Columns:
        return self.add(Constant(values.float()), width=len(values))

    def lookup(self, table: Tensor, index: Index) -> Columns:
        """Equal tables share a node, since each layer of a class may compute the same rotary angles."""
        for node in self.nodes:
            earlier = node.operation
            if isinstance(earlier, Lookup) and earlier.index == index and earlier.table.equal(table):
                return node.outputs
        return self.add(Lookup(table, index), width=table.shape[1])


class Producers:
    """Tells which node gives a column, and where among its outputs."""

    def __init__(self, nodes: list[Node]) -> None:
        count = max(int(node.outputs.max()) for node in nodes) + 1
        self.node_index = torch.full((count,), -1)
        self.offset = torch.zeros(count, dtype=torch.long)
        for index, node in enumerate(nodes):
            self.node_index[node.outputs] = index
            self.offset[node.outputs] = torch.arange(len(node.outputs))

    def of(self, *inputs: Columns) -> list[int]:
        """The indices of the nodes that give these columns, in order."""
        return sorted({index for columns in inputs for index in self.node_index[columns].unique().tolist()})
