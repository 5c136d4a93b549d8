"""Memory that grows from step to step."""

from __future__ import annotations

import inspect
import re
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_debugkit import compat, machine, source
from lightning_debugkit.codes import Code
from lightning_debugkit.findings import Finding, Location, listed
from lightning_debugkit.machine import megabytes
from lightning_debugkit.run.events import Monitor
from lightning_debugkit.run.graphs import GraphNode, reaches_parameter
from lightning_debugkit.run.inventory import is_users_container
from lightning_debugkit.run.progress import Progress
from lightning_debugkit.run.run import Run
from lightning_debugkit.run.steps import Stage, Step
from lightning_debugkit.trees import Tree, attributes, is_a

MEMORY_GROWTH = Code(
    "memory-growth",
    detects="Tensors that are stored or summed at every step without `.detach()`, and the variable or attribute that "
    "holds them. Also a run that, with its workers, is close to the memory limit of the machine or container.",
    matters="The run dies hours later, often by a SIGKILL that leaves no message.",
    example="total += loss",
    fix="store or add loss.detach() or loss.item() instead of the loss",
    searches=("Killed",),
)

_SERIES_EVERY = 512
_LONGEST_SERIES = 128
_LEAST_LOOKS = 3
_GROWTHS = 14
"""A holder is reported once it has grown from each look to the next so often, without letting its first graph go."""
_MAX_MEMBERS = 2000
_MAX_NODES = 20_000
_NEAR_LIMIT = 0.92


class _Holder(NamedTuple):
    """A variable or an attribute, with the frame or the class whose code changes it."""

    name: str
    value: object
    scope: FrameType | type


class _Graphs(NamedTuple):
    """The autograd graphs that a holder keeps alive."""

    size: int
    """The number of its tensors, plus the length of the way back through their graph."""
    oldest: int
    """The number of the node at the end of that way."""
    growths: int = 0


class KeptGraphMonitor(Monitor):
    """Finds what keeps the graphs of past steps. It looks at a few steps, and goes on while something grows."""

    title = "memory growth"
    section = "environment"
    order = 70
    sampled_events = ("on_batch_start", "on_loss")

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._looks: Counter[Stage] = Counter()
        self._graphs: dict[Stage, dict[str, _Graphs]] = {}
        """For each stage whose steps are being looked at, what each holder kept at the last look."""
        self._after_backward = True

    def on_loss(self, step: Step, loss: Tensor) -> None:
        self._after_backward = True

    def on_batch_start(self, step: Step) -> None:
        stage = step.stage
        place = step.number % _SERIES_EVERY
        if place == 0 and (step.training or torch.is_grad_enabled()):
            self._graphs[stage] = {}
            self._looks[stage] = 0
        if stage not in self._graphs:
            return
        # Losses that are summed for one backward pass are meant to keep their graphs until then.
        if self._after_backward or not step.training:
            self._after_backward = False
            self._graphs[stage] = self._look(self._graphs[stage])
            self._looks[stage] += 1
        is_growing = any(0 < graphs.growths < _GROWTHS for graphs in self._graphs[stage].values())
        if place < _LONGEST_SERIES and (self._looks[stage] < _LEAST_LOOKS or is_growing):
            self.run.sample_next = True
        else:
            del self._graphs[stage]

    def _look(self, earlier: dict[str, _Graphs]) -> dict[str, _Graphs]:
        found = {}
        leaking = []
        for holder in _holders(self.run):
            if (graphs := _graphs_in(holder.value)) is None:
                continue
            before = earlier.get(holder.name)
            if before and graphs.size > before.size and graphs.oldest == before.oldest:
                graphs = graphs._replace(growths=before.growths + 1)
            found[holder.name] = graphs
            if graphs.growths == _GROWTHS:
                leaking.append(holder)
        if leaking:
            self.reporter.emit(_graphs_kept(leaking))
        return found


class MemoryLimitMonitor(Monitor):
    """Warns once when the run nears the memory limit of its machine or cgroup."""

    title = "the host's memory"
    section = "environment"
    order = 80
    _warned = False

    @classmethod
    def is_on(cls, run: Run) -> bool:
        return super().is_on(run) and run.ranks.local_rank == 0

    def on_tick(self, progress: Progress) -> None:
        used, limit = machine.memory()
        if self._warned or used <= _NEAR_LIMIT * limit:
            return
        if machine.memory_of_run() * self.run.ranks.on_node > limit / 4:  # otherwise another job is filling the machine
            self._warned = True
            message = f"{megabytes(used)} of the {megabytes(limit)} memory limit are in use: the run may soon be killed"
            fix = (
                "lower num_workers or prefetch_factor, keep the dataset's index in NumPy arrays and not in lists, or "
                "ask for more memory"
            )
            self.reporter.emit(MEMORY_GROWTH.finding(message, fix, subject="limit"))


def _holders(run: Run) -> Iterator[_Holder]:
    """The attributes of the layers and the callbacks, and the variables of the user's code that is running."""
    for prefix, layer in run.module.named_modules():
        for name, value in compat.members(layer):
            yield _Holder(f"{prefix or 'self'}.{name}", value, type(layer))
    for callback in run.callbacks:
        if source.is_user_class(kind := type(callback)):
            for name, value in attributes(callback).items():
                yield _Holder(f"{kind.__name__}.{name}", value, kind)
    for frame, _ in source.stack():
        if source.kind_of(frame) == source.USER:
            for name, value in _variables(frame).items():
                if name == "self" and not is_a(value, nn.Module):
                    yield from (_Holder(f"self.{key}", item, frame) for key, item in attributes(value).items())
                else:
                    yield _Holder(name, value, frame)


def _variables(frame: FrameType) -> dict[str, object]:
    names = frame.f_locals
    variables = dict(names)
    code = frame.f_code
    # Before Python 3.13, a function's frame would keep that copy, and this step's tensors in it, until it returns.
    is_copy = type(names) is dict and code.co_flags & inspect.CO_OPTIMIZED
    if is_copy and frame.f_trace is None and {"locals", "vars", "exec"}.isdisjoint(code.co_names):
        names.clear()
    return variables


def _graphs_in(value: Any) -> _Graphs | None:
    if type(value) in (deque, set):
        value = () if getattr(value, "maxlen", None) else list(islice(value, _MAX_MEMBERS))
    if not is_a(value, Tensor) and not is_users_container(value):
        return None
    tree = Tree(value, budget=_MAX_MEMBERS, depth=3, enters=is_users_container)
    tensors = [tensor for _, tensor in tree.of_type(Tensor)]
    ways = [_way_back(tensor) for tensor in islice(filter(_has_models_graph, tensors), 4)]
    if not ways:
        return None
    return _Graphs(len(tensors) + max(way.size for way in ways), min(way.oldest for way in ways))


def _has_models_graph(tensor: Tensor) -> bool:
    try:
        return tensor.grad_fn is not None and reaches_parameter(tensor)
    except RuntimeError:  # a view whose base has changed since, as FSDP leaves them on its layers
        return False


def _way_back(tensor: Tensor) -> _Graphs:
    """Follow the oldest operand of each node. That way grows each time that a sum is added to."""
    node: GraphNode = tensor.grad_fn
    length = 0
    while length < _MAX_NODES and (parents := [up for up, _ in node.next_functions if up and up.next_functions]):
        node = min(parents, key=compat.node_number)
        length += 1
    return _Graphs(length, compat.node_number(node))


def _graphs_kept(holders: list[_Holder]) -> Finding:
    name = holders[0].name
    names = dict.fromkeys(holder.name for holder in holders)
    return MEMORY_GROWTH.finding(
        f"{name} holds tensors with their autograd graphs, more with every step",
        f"call .detach() or .item() on what goes into {listed(names)}",
        location=_line_that_adds_to(holders[0]),
        subject=name,
    )


def _line_that_adds_to(holder: _Holder) -> Location | None:
    name = re.escape(holder.name.rpartition(".")[2])
    adds = re.compile(rf"\b{name}\b[^=]*(\+=|\.(append|extend|update|add)\()|\b{name} *=.*\b{name}\b")
    with suppress(OSError, TypeError):  # there is no source
        lines, first = inspect.getsourcelines(holder.scope)
        for number, line in enumerate(lines, max(first, 1)):
            if adds.search(line):
                return Location(inspect.getfile(holder.scope), number)
    return None
