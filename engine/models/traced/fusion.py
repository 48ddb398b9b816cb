"""Merges the nodes that can run as one. A class may project and attend one head at a time."""

from collections import defaultdict
from collections.abc import Hashable

import torch

from engine.models.traced.graph import Attention, Columns, Graph, Linear, Node, Producers


def fuse(graph: Graph) -> Graph:
    """Nodes at the same depth cannot depend on each other, so any of them may be merged."""
    nodes = needed_nodes(graph)
    producers = Producers(nodes)
    depths: list[int] = []
    groups: defaultdict[tuple[int, Hashable], list[Node]] = defaultdict(list)
    for node in nodes:
        depths.append(max((depths[index] + 1 for index in producers.of(*node.inputs)), default=0))
        groups[depths[-1], merging_key(node)].append(node)
    by_depth = sorted(groups, key=lambda key: key[0])
    fused = [node for key in by_depth for node in merged(groups[key])]
    return Graph(with_leaves_late(fused, graph.logits), graph.logits)


def needed_nodes(graph: Graph) -> list[Node]:
    producers = Producers(graph.nodes)
    needed = set(producers.of(graph.logits))
    for index in reversed(range(len(graph.nodes))):
        if index in needed:
            needed.update(producers.of(*graph.nodes[index].inputs))
    return [graph.nodes[index] for index in sorted(needed)]


def merging_key(node: Node) -> Hashable:
    match node.operation:
        case Linear():
            return key_of(*node.inputs)
        case Attention():
            return node.operation
        case _:
            return node


def key_of(*inputs: Columns) -> bytes:
    content: bytes = torch.cat(inputs).numpy().tobytes()
    return content


def merged(nodes: list[Node]) -> list[Node]:
    if isinstance(nodes[0].operation, Attention):
        return merged_heads(nodes)
    products = [node.operation for node in nodes if isinstance(node.operation, Linear)]
    if not products:
        return nodes
    weights = tuple(weight for product in products for weight in product.weights)
    biases = tuple(bias for product in products for bias in product.biases)
    return [Node(Linear(weights, biases), nodes[0].inputs, torch.cat([node.outputs for node in nodes]))]


def merged_heads(heads: list[Node]) -> list[Node]:
    """Heads with the same keys and values are grouped, so that the cache holds those once."""
    by_kv: defaultdict[bytes, list[Node]] = defaultdict(list)
    for head in heads:
        by_kv[key_of(*head.inputs[1:])].append(head)
    by_size: defaultdict[int, list[list[Node]]] = defaultdict(list)
    for group in by_kv.values():
        by_size[len(group)].append(group)

    layers = []
    for groups in by_size.values():
        members = [head for group in groups for head in group]
        queries = torch.cat([head.inputs[0] for head in members])
        keys = torch.cat([group[0].inputs[1] for group in groups])
        values = torch.cat([group[0].inputs[2] for group in groups])
        outputs = torch.cat([head.outputs for head in members])
        layers.append(Node(heads[0].operation, (queries, keys, values), outputs))
    return layers


def with_leaves_late(nodes: list[Node], logits: Columns) -> list[Node]:
    """Move each node without inputs to just before its first use, so that it holds no buffer until then."""
    producers = Producers(nodes)
    order: dict[int, None] = {}
    for index, node in enumerate(nodes):
        if node.inputs:
            order |= dict.fromkeys([*producers.of(*node.inputs), index])
    order |= dict.fromkeys(producers.of(logits))
    return [nodes[index] for index in order]
