"""Recording, at the level of aten, each operation of a rerun that gives NaN or Inf."""

from __future__ import annotations

from bisect import bisect_right
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from lightning_debugkit.capture import source
from lightning_debugkit.capture.lineage import Lineage, Node, tensors_in
from lightning_debugkit.capture.observation import Observation
from lightning_debugkit.compat import torch as compat
from lightning_debugkit.findings import Location
from lightning_debugkit.replay.stand_ins import GaveUp
from lightning_debugkit.rules.call import operation_name

NAN, POSITIVE, NEGATIVE = 1, 2, 3


def kinds_of(tensor: Tensor) -> Tensor | None:
    """For each element 0, `NAN`, `POSITIVE` or `NEGATIVE` (infinity); ``None`` if all are finite."""
    if not (tensor.is_floating_point() or tensor.is_complex()) or not (tensor.is_sparse or compat.is_plain(tensor)):
        return None
    values = compat.local_values(tensor.detach())
    if values.isfinite().all():
        return None
    if values.is_complex():
        return (~values.isfinite()).to(torch.int8)
    return values.isnan().to(torch.int8) + values.isposinf() * POSITIVE + values.isneginf() * NEGATIVE


@dataclass(eq=False)
class Site:
    """Where a forward operation was called."""

    op: str
    location: Location | None
    inside: Location | None
    layer: str | None
    nodes: list[Node] = field(default_factory=list)
    """Its results and operands, from which samples are found."""
    finite: bool = True


@dataclass(eq=False)
class Operand:
    """A non-finite tensor as an operation received it."""

    values: Tensor
    kinds: Tensor
    node: Node
    writers: list[Event]
    """The operations that may have put the bad values there, the likeliest first."""


@dataclass(eq=False)
class Event:
    """One non-finite result of one operation."""

    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    position: int
    output: Tensor
    kinds: Tensor
    operands: list[Operand]
    site: Site | None
    """In backward, the site of the forward operation."""
    backward: str | None
    """The autograd node's name, if this ran in backward."""
    writes: bool
    """False for a view, which only shows what is there."""

    @property
    def name(self) -> str:
        return operation_name(self.function)


class Tracer(compat.TorchDispatchMode):
    """Gives up at a collective, and while `recording` keeps the events."""

    def __init__(self, observation: Observation, *, recording: bool) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.recording = recording
        self.observation = observation
        self.lineage = Lineage(observation.inventory)
        self.lineage.add_batch(observation.leaves)
        self._events: dict[int, list[Event]] = {}
        self._sites: dict[int, Site] = {}

    def operand(self, tensor: Tensor, values: Tensor | None = None) -> Operand | None:
        """What is known of a tensor, if it is not finite. ``values`` are its values before an in-place edit."""
        values = tensor if values is None else values
        if (kinds := kinds_of(values)) is None:
            return None
        events = reversed(self._events.get(_storage(tensor), ()))
        writers = [event for event in events if event.writes or event.output is tensor]
        return Operand(values, kinds, self.lineage.node(tensor), writers)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if "c10d" in getattr(func, "namespace", ""):
            raise GaveUp("the step calls a collective, which one rank cannot rerun alone")
        if not self.recording:
            return func(*args, **kwargs)
        with compat.without_function_modes():
            written = [i for i in compat.written_arguments(func) if i < len(args) and isinstance(args[i], Tensor)]
            before = tuple(value.clone() if i in written else value for i, value in enumerate(args))
            result = func(*args, **kwargs)
            self._record(func, args, before, kwargs, result, in_place=bool(written))
        return result

    def _record(self, func: Any, args: Any, before: Any, kwargs: Any, result: Any, *, in_place: bool) -> None:
        outputs = list(tensors_in(result))
        if not outputs:
            return
        bad = [(i, output, kinds) for i, output in enumerate(outputs) if (kinds := kinds_of(output)) is not None]
        pairs = list(zip(tensors_in((args, *kwargs.values())), tensors_in((before, *kwargs.values())), strict=True))
        operands = [found for pair in pairs if bad and (found := self.operand(*pair))]

        # With autograd on, this is a forward operation even inside backward: a checkpoint is being recomputed.
        running = None if torch.is_grad_enabled() else compat.backward_node()
        name = operation_name(func)
        site: Site | None
        if running is None:
            site = self._forward_site(name, func, args, kwargs, result)
            site.finite = not bad
        else:
            numbers = sorted(self._sites) if bad else []
            nearest = bisect_right(numbers, running[0])
            site = self._sites[numbers[nearest - 1]] if nearest else None
        for position, output, kinds in bad:
            view = not in_place and any(_storage(output) == _storage(tensor) for tensor, _ in pairs)
            view |= bool(getattr(func, "is_view", False))
            event = Event(
                func, before, kwargs, position, output, kinds, operands, site, running and running[1], not view
            )
            key = _storage(pairs[0][0] if view and pairs else output)
            self._events.setdefault(key, []).append(event)

    def _forward_site(self, name: str, func: Any, args: Any, kwargs: Any, result: Any) -> Site:
        operands = [self.lineage.node(tensor) for tensor in tensors_in(args)]
        self.lineage.record(name, func, args, kwargs, result)
        layer = self.observation.inventory.running_layer(source.stack())
        site = Site(
            name, *source.locate(source.stack()), layer, [*map(self.lineage.node, tensors_in(result)), *operands]
        )
        # Autograd has numbered this operation's node just before dispatching it.
        self._sites.setdefault(compat.newest_node_number(), site)
        return site


def _storage(tensor: Tensor) -> int:
    """A key that a tensor shares with its views."""
    if type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout is torch.strided:
        return tensor.untyped_storage().data_ptr()
    base = compat.base_of(tensor)
    return id(tensor if base is None else base)
