"""Walking an autograd graph."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor, nn

GraphNode = Any
"""An autograd node. Those of custom functions share no class with torch's own."""

_SMALL_GRAPH = 16


def nodes_behind(tensors: Iterable[Tensor]) -> Iterator[GraphNode]:
    """Each node of these tensors' graphs, once."""
    pending = [tensor.grad_fn for tensor in tensors]
    seen = set()
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            yield node
            pending += [parent for parent, _ in node.next_functions]


def reaches_parameter(loss: Tensor) -> bool:
    """False only if the whole graph of a loss is small, and has no parameter in it."""
    for count, node in enumerate(nodes_behind([loss])):
        if count == _SMALL_GRAPH or isinstance(getattr(node, "variable", None), nn.Parameter):
            return True
    return isinstance(loss, nn.Parameter)
