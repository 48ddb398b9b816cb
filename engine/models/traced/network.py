"""Runs a traced graph on a back end. It stands where the decoder does for a built-in family."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial
from typing import Generic

import torch
from torch import Tensor

from engine.models.operations import Operations, Rows, Table
from engine.models.traced.graph import (
    Attention,
    Columns,
    Constant,
    Elementwise,
    Graph,
    InTorch,
    Linear,
    Lookup,
    Node,
    Norm,
    Producers,
    Sums,
)
from engine.models.traced.primitives import Primitives


@dataclass(frozen=True)
class Input(Generic[Rows]):
    """One input of a node, picked from the results of earlier nodes."""

    sources: list[int]
    pick: Callable[..., Rows]

    def read(self, results: dict[int, Rows]) -> Rows:
        return self.pick(*(results[source] for source in self.sources))


class TracedForward(Generic[Rows]):
    def __init__(self, ops: Operations[Rows], primitives: Primitives[Rows], graph: Graph) -> None:
        self._ops = ops
        widths = [len(node.outputs) for node in graph.nodes]
        plan = partial(plan_input, ops, primitives, Producers(graph.nodes), widths)
        self._inputs = [list(map(plan, node.inputs)) for node in graph.nodes]
        self._logits = plan(graph.logits)
        builder = StepBuilder(ops, primitives, graph)
        self._steps = [builder.step(index, node) for index, node in enumerate(graph.nodes)]
        self._last_attention = max(graph.kv_layers, default=0)

        last_reader = {
            source: index
            for index, inputs in enumerate([*self._inputs, [self._logits]])
            for each in inputs
            for source in each.sources
        }
        self._spent: list[list[int]] = [[] for _ in range(len(graph.nodes) + 1)]
        for source, index in last_reader.items():
            self._spent[index].append(source)

    def __call__(self) -> Rows:
        """The logits of the back end's current step: [sampled rows, vocab_size]."""
        results: dict[int, Rows] = {}
        for index, step in enumerate(self._steps):
            results[index] = step(*(each.read(results) for each in self._inputs[index]))
            for source in self._spent[index]:
                del results[source]  # the back end reuses its buffer
            if index == self._last_attention:
                # All KV is written, so drop the rows that need no logits.
                results = dict(zip(results, self._ops.keep_sampled(*results.values()), strict=True))
        return self._logits.read(results)


def plan_input(
    ops: Operations[Rows],
    primitives: Primitives[Rows],
    producers: Producers,
    widths: list[int],
    columns: Columns,
) -> Input[Rows]:
    sources = producers.of(columns)
    source_widths = torch.tensor([widths[source] for source in sources])
    starts = source_widths.cumsum(0) - source_widths
    places = starts[torch.searchsorted(torch.tensor(sources), producers.node_index[columns])]
    places += producers.offset[columns]

    first, count = int(places[0]), len(places)
    if len(sources) > 1 or not places.equal(torch.arange(first, first + count)):
        return Input(sources, primitives.gather(places))
    # Neighbouring columns of one result need no copy.
    pieces = [first, count, widths[sources[0]] - first - count]
    return Input(sources, lambda whole: ops.split(whole, pieces)[1])


class StepBuilder(Generic[Rows]):
    """Hands each node's weights to the back end. Weights that several nodes use are handed over once."""

    def __init__(self, ops: Operations[Rows], primitives: Primitives[Rows], graph: Graph) -> None:
        self._ops = ops
        self._primitives = primitives
        self._matrices: dict[Hashable, Callable[[Rows], Rows]] = {}
        self._head: Table[Rows] | None = None
        self._head_weight = head_weight(graph)
        if self._head_weight is not None:
            self._head = ops.table(self._head_weight)

    def step(self, index: int, node: Node) -> Callable[..., Rows]:
        match node.operation:
            case Constant(values):
                return self._primitives.constant(values)
            case Lookup(table, by):
                if self._head and self._is_head(table):
                    return partial(self._head.embed, by)
                return self._primitives.lookup(table, by)
            case Linear() as linear:
                return self._product(linear)
            case Norm(weight, bias, epsilon, center):
                return self._ops.norm(weight, bias, epsilon, center)
            case Elementwise(function):
                return self._primitives.elementwise(function)
            case Sums(slices):
                return self._primitives.sums(slices)
            case InTorch(function=function):
                return self._primitives.in_torch(function, len(node.outputs))
            case Attention() as attention:
                return partial(attend, self._ops, attention, index)

    def _is_head(self, weight: Tensor) -> bool:
        return self._head_weight is not None and weight.equal(self._head_weight)

    def _product(self, linear: Linear) -> Callable[[Rows], Rows]:
        bias = joined_bias(linear)
        if self._head and len(linear.weights) == 1 and self._is_head(linear.weights[0]):
            ops, head = self._ops, self._head
            if bias is None:
                return head
            shift = self._primitives.constant(bias)
            return lambda x: ops.add(head(x), shift())
        tensors = [each for each in (*linear.weights, *linear.biases) if each is not None]
        key = tuple((each.data_ptr(), each.shape, each.stride()) for each in tensors)
        if key not in self._matrices:
            self._matrices[key] = self._ops.matrix(torch.cat(linear.weights), bias)
        return self._matrices[key]


def attend(
    ops: Operations[Rows], attention: Attention, layer: int, queries: Rows, keys: Rows, values: Rows
) -> Rows:
    ops.store(keys, values, layer)
    return ops.attention(queries, layer, attention.scale, attention.soft_cap)


def head_weight(graph: Graph) -> Tensor | None:
    """The weight that gives the logits. A back end quantises it as it does an embedding."""
    products = [node.operation for node in graph.nodes if isinstance(node.operation, Linear)]
    if products and len(products[-1].weights) == 1 and len(products[-1].weights[0]) >= len(graph.logits):
        return products[-1].weights[0]
    return None


def joined_bias(linear: Linear) -> Tensor | None:
    if all(bias is None for bias in linear.biases):
        return None
    pairs = zip(linear.weights, linear.biases, strict=True)
    return torch.cat([torch.zeros(len(weight)) if bias is None else bias for weight, bias in pairs])
