"""What is known of the step in which a call was observed."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn

from lightning_debugkit.probe.arrays import Arrays
from lightning_debugkit.probe.lineage import Carried, Lineage, Node, tensors_in
from lightning_debugkit.probe.sample_map import SampleMap
from lightning_debugkit.run.graphs import nodes_behind
from lightning_debugkit.run.inventory import Inventory
from lightning_debugkit.run.steps import BatchPart, Step, sample_count
from lightning_debugkit.trees import leaves

LabelCounts = Callable[[Carried, str | None], Counter[int]]
"""How often each value of a field has occurred: in a given stage, or else in the step's own data."""


class Bounds(NamedTuple):
    """The values that an operand may take: ``low..high``, both included."""

    low: float
    high: float
    integral: bool = True
    head: str | None = None
    """Set for class labels: the layer that they are scored against, or ``""`` where that is unknown."""
    ignored: int | None = None
    per_batch: bool = False
    """Whether ``high`` follows the size of the batch, as a graph's number of nodes does."""
    vocabulary: bool = False
    """Whether the labels are tokens or pixel values. They are not the dataset's classes, and some never occur."""


class Observation:
    """One step, live or rerun: its model, its batch, the lineage of its tensors and the bounds that they must keep."""

    def __init__(self, module: nn.Module, step: Step, batch: object) -> None:
        self.step = step
        self.stage: str = step.stage
        self.inventory = Inventory(module)
        self.leaves = leaves(batch)
        self.arrays = Arrays(batch)
        self.lineage = Lineage(self.inventory, self.leaves, self.arrays)
        self.sample_map = SampleMap(step.sources, self.leaves)
        self.batch_size = sample_count(step.sources[0] if step.sources else BatchPart((), None), self.leaves) or None
        self.loss: Tensor | None = None
        self.uses: list[tuple[Node, Bounds]] = []
        self.weak_tables: list[dict[int, Any]] = []
        """The tables, besides the lineage's, that hold a weak reference to a tensor under its id."""

        # Whoever runs the probe fills in what it knows of the data as a whole.
        self.label_counts: LabelCounts | None = None
        self.declared_classes: dict[str, int] = {}

    def is_data(self, tensor: Tensor) -> bool:
        """Whether it comes from the batch and not the model. Without a loader, any tensor from outside the step may."""
        node = self.lineage.node(tensor)
        is_from_outside = not self.step.sources and node.op is None and not node.weights
        return not node.learned and (bool(node.fields) or is_from_outside)

    def expect(self, tensor: Tensor, bounds: Bounds) -> None:
        """Have any later batch probed in which the field behind this tensor leaves the bounds."""
        self.uses.append((self.lineage.node(tensor), bounds))

    def rows(self, tensor: Tensor, where: Tensor) -> list[int] | None:
        """The positions in the batch of the samples behind a tensor's marked elements."""
        where = where.reshape(where.shape + (1,) * (tensor.ndim - where.ndim))
        node = self.lineage.node(tensor)
        if not node.fields and self.is_data(tensor) and tensor.shape[:1] == (self.batch_size,):
            return where.reshape(len(where), -1).any(1).nonzero().flatten().tolist() or None
        return self.sample_map.rows(node, where.expand(tensor.shape))

    def batch_field(self, carried: Carried) -> Tensor | None:
        tensor = dict(self.leaves).get(carried.path)
        return tensor if tensor is None or carried.column is None else tensor[..., carried.column]

    def reaches_loss(self, result: Tensor) -> bool:
        """Whether the step's loss has a gradient through this tensor."""
        return result.grad_fn in nodes_behind(tensors_in(self.loss))

    def forget(self, tensor: Tensor) -> None:
        for table in (self.lineage.nodes, *self.weak_tables):
            table.pop(id(tensor), None)
