"""Recording what autograd saves in a rerun, what is written to it afterwards, and which graphs backward runs over."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from lightning_debugkit import compat, source
from lightning_debugkit.findings import Location
from lightning_debugkit.probe.call import Call
from lightning_debugkit.probe.lineage import tensors_in
from lightning_debugkit.probe.observation import Observation
from lightning_debugkit.rerun.rerun import rerun
from lightning_debugkit.rerun.target import RerunTarget
from lightning_debugkit.run.graphs import GraphNode, nodes_behind
from lightning_debugkit.run.steps import Step


@dataclass(eq=False)
class Saved:
    """A tensor that autograd has saved for backward."""

    tensor: Tensor
    version: int
    location: Location | None
    written_at: Location | None = None
    written_in: str | None = None
    """The layer that has written to it."""
    by_optimizer: bool = False
    needed: bool = False
    """Whether backward has asked for it after it was written to."""


class Use(NamedTuple):
    """A call that has made ``result`` of ``operand``, with the outermost of the user's variables that held that."""

    operand: GraphNode
    result: GraphNode
    name: str | None
    location: Location | None


class Backward(NamedTuple):
    """A call of backward or of ``autograd.grad`` that has freed its graph."""

    location: Location | None
    nodes: set[GraphNode]
    is_grad: bool


class AutogradLog:
    """The records of one rerun. Its backward goes on past an overwritten tensor, so that all of those are found."""

    def __init__(self, target: RerunTarget, step: Step) -> None:
        self.overwritten: dict[Saved, None] = {}
        """In the order of the writes."""
        self.uses: list[Use] = []
        self.backwards: list[Backward] = []
        self.carried: dict[GraphNode, str] = {}
        """The graphs that the module's own tensors had at the start, with their names."""
        self.running: list[Location | None] = []
        """The forward lines that have given the node whose backward has begun and not ended. The first has made it."""
        self.first_number = compat.newest_node_number() + 1
        self._saved: dict[int, list[Saved]] = defaultdict(list)
        self.observation: Observation | None = None
        self.error = rerun(replace(target, prepare=lambda probe: probe.listen(self._on_call)), step, watcher=self).error

    @contextmanager
    def watching(self, observation: Observation, module: nn.Module) -> Iterator[None]:
        self.observation = observation
        with compat.unobserved():
            held = observation.inventory.tensors.values()
            self.carried = {tensor.grad_fn: item.name for tensor, item in held if tensor.grad_fn}
        with torch.autograd.graph.saved_tensors_hooks(self._pack, self._unpack):
            yield

    def before_update(self, parameters: list[Tensor]) -> None:
        with compat.unobserved():
            for saved in self._saved_in(item for item in parameters if item.grad is not None):
                saved.by_optimizer = True
                self._note_write(saved)

    def _on_call(self, call: Call) -> None:
        operands = list(tensors_in([*call.args, *call.kwargs.values()]))
        if call.name in ("backward", "grad") and "retain_graph" in call.kwargs:
            if not (call.kwargs["retain_graph"] or call.kwargs.get("create_graph")):
                nodes = set(nodes_behind(tensors_in(call.args[0])))
                self.backwards.append(Backward(call.location(), nodes, call.name == "grad"))
            return
        for saved in self._saved_in(operands):
            if compat.version_of(saved.tensor) != saved.version:
                saved.written_in = call.layer()
                self._note_write(saved)
        results = [tensor for tensor in tensors_in(call.result) if tensor.grad_fn]
        inputs = [tensor for tensor in operands if tensor.grad_fn]
        self.uses += [Use(one.grad_fn, other.grad_fn, *_variable(one)) for other in results for one in inputs]
        for tensor in results:
            if compat.node_number(tensor.grad_fn) >= self.first_number:  # the user's older graphs must keep no hook
                _follow(tensor.grad_fn, call.location(), self.running)

    def _saved_in(self, tensors: Iterable[Tensor]) -> list[Saved]:
        found = (saved for tensor in tensors for saved in self._saved.get(id(compat.memory_of(tensor)), ()))
        return [saved for saved in found if saved not in self.overwritten]

    def _note_write(self, saved: Saved) -> None:
        saved.written_at = source.user_line(source.stack())
        self.overwritten[saved] = None

    def _pack(self, tensor: Tensor) -> Saved:
        with compat.unobserved():
            saved = Saved(tensor.detach(), compat.version_of(tensor), source.user_line(source.stack()))
            self._saved[id(compat.memory_of(saved.tensor))].append(saved)
        return saved

    def _unpack(self, saved: Saved) -> Tensor:
        saved.needed |= saved in self.overwritten and bool(compat.backward_node())
        return saved.tensor


def _follow(node: GraphNode, location: Location | None, running: list[Location | None]) -> None:
    """The hooks do not hold the log, which holds the node: Python could not collect that cycle."""
    node.register_prehook(lambda _: running.append(location))
    node.register_hook(lambda *_: running.clear())


def _variable(tensor: Tensor) -> tuple[str | None, Location | None]:
    for frame, number in reversed(source.within_step(source.stack())):
        for name, value in frame.f_locals.items() if source.kind_of(frame) == source.USER else ():
            if value is tensor or (type(value) is tuple and any(item is tensor for item in value)):
                return name, source.place(frame, number)
    return None, source.user_line(source.stack())


def operations(nodes: Iterable[GraphNode]) -> set[GraphNode]:
    return {node for node in nodes if not hasattr(node, "variable")}
