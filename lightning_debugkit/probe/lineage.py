"""Following each tensor of a step back to the batch and the weights. It keeps no activation alive."""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from torch import Tensor

from lightning_debugkit.compat import is_plain, own_weight
from lightning_debugkit.findings import Location
from lightning_debugkit.probe.arrays import Arrays
from lightning_debugkit.run.inventory import Held, Inventory
from lightning_debugkit.source import locate, running_objects, stack, user_line
from lightning_debugkit.trees import SCALARS, KeyPath, Leaves, size_in_bytes


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


CASTS = _words("to to_copy long int float double half bfloat16 type type_as cpu cuda clone contiguous detach data")
CASTS |= _words("alias requires_grad as_subclass lift_fresh pin_memory")
RESHAPES = _words("view unsafe_view reshape view_as reshape_as flatten unflatten ravel squeeze unsqueeze")
JOINS = _words("cat concat concatenate stack hstack vstack")
MOVES = JOINS | _words(
    "permute transpose t T mT movedim moveaxis swapaxes getitem select slice narrow expand broadcast_to "
    "repeat tile repeat_interleave roll flip index index_select masked_select gather chunk split split_with_sizes "
    "tensor_split unbind unfold pad constant_pad_nd"
)
_EDITS = _words("masked_fill where setitem clamp clip clamp_min clamp_max copy")
_CONVERSIONS = _words("tensor as_tensor asarray")
_SHAPED_LIKE = _words("zeros_like ones_like full_like empty_like new_zeros new_ones new_full new_empty")
_MAX_OPERATIONS = 100_000
_INDEX_BYTES = 2**21


class Carried(NamedTuple):
    """The values of the batch field at ``path`` (or of one column of it), plus ``offset``."""

    path: KeyPath
    column: int | None = None
    offset: int = 0


class Operation(NamedTuple):
    """A call without its data, so that it can be made again on sample numbers. Moved tensors are given as nodes."""

    name: str
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    output: int = 0


@dataclass(slots=True, eq=False)
class Node:
    """Where a tensor came from within the step. Casts and reshapes are looked through."""

    shape: tuple[int, ...] = ()
    floating: bool = True
    op: str | None = None
    """The last operation that changed its values."""
    location: Location | None = None
    """The user's line of that operation."""
    layer: str | None = None
    """The last layer with weights on its way."""
    layer_order: int = 0
    held: Held | None = None
    made_of: Held | None = None
    """A tensor that ``Module.to`` does not move, from which it was computed without a change of device."""
    weights: bool = False
    """Whether it is made of the module's own tensors alone."""
    learned: bool = False
    """Whether it depends on a parameter."""
    root: KeyPath | None = None
    """Its path, if it is a tensor of the batch itself."""
    fields: frozenset[KeyPath] = frozenset()
    """The batch fields that it depends on."""
    carried: frozenset[Carried] = frozenset()
    """The batch fields whose values it holds."""
    edited: bool = False
    """Whether some of those values may have been replaced."""
    squeezed: Location | None = None
    """A bare ``squeeze()`` on its way, which drops the batch dimension when there is one sample."""
    unsqueezed: bool = False
    """Whether its last step added a dimension on purpose."""
    clipped: tuple[Held, int, int] | None = None
    """A table on its way that was sliced beyond its end, with its size and the size asked for."""
    choices: int | None = None
    """For the result of ``argmax``, how many there were to choose from."""
    parents: tuple[Node, ...] = ()
    """The operands that depend on the batch."""
    made_by: Operation | None = None
    consumers: set[str] = field(default_factory=set)


def tensors_in(values: object) -> Iterator[Tensor]:
    """The tensors among an operation's arguments or results."""
    if isinstance(values, Tensor):
        yield values
    elif isinstance(values, list | tuple) and not (len(values) > 64 and isinstance(values[0], SCALARS)):
        for value in values:
            if isinstance(value, Tensor | list | tuple):
                yield from tensors_in(value)


class Lineage:
    """The `Node` of each tensor of a step. It records operations at the level of torch functions or of aten."""

    def __init__(self, inventory: Inventory, leaves: Leaves, arrays: Arrays) -> None:
        self.nodes: dict[int, tuple[weakref.ref[Tensor], Node]] = {}
        self.table_sizes: set[int] = set()
        """The sizes of the module's own tensors that the step has sliced."""
        self._inventory = inventory
        self._count = 0
        self._arrays = arrays
        self._index_bytes = max(_INDEX_BYTES, size_in_bytes(tensor for _, tensor in leaves) // 2)
        for path, tensor in leaves:
            if is_plain(tensor):
                self._set_root(tensor, path)

    @property
    def full(self) -> bool:
        return self._count >= _MAX_OPERATIONS

    def node(self, tensor: Tensor) -> Node:
        entry = self.nodes.get(id(tensor))
        if entry is not None and entry[0]() is tensor:
            return entry[1]
        if (held := self._inventory.held(tensor)) is not None:
            is_parameter = held.kind == "parameter"
            node = self._set(tensor, Node(held=held, learned=is_parameter or tensor.requires_grad, weights=True))
            if is_parameter and len(node.shape) > 1:
                node.layer = held.layer
            return node
        if (path := self._arrays.path_of(tensor)) is not None:
            return self._set_root(tensor, path)
        return self._set(tensor, Node(learned=tensor.requires_grad))

    def record(self, name: str, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: object) -> None:
        outputs = list(tensors_in(args[0] if name == "setitem" else result))
        if not outputs or self.full or (name in CASTS and args and result is args[0]):
            return
        inputs = list(tensors_in((args, tuple(kwargs.values()))))
        if name in _CONVERSIONS and not inputs and (path := self._arrays.path_of(outputs[0])) is not None:
            self._set_root(outputs[0], path)
            return
        for tensor in inputs:
            self.node(tensor).consumers.add(name)
        if name in _SHAPED_LIKE:
            inputs = []
        elif name in CASTS or name in RESHAPES:
            inputs = inputs[:1]
        nodes = [self.node(tensor) for tensor in inputs]
        operation = Operation(name, function, args, kwargs)
        template = self._derive(operation, inputs, nodes)
        made_by = self._without_data(operation) if template.parents else None
        for position, output in enumerate(outputs):
            if name == "broadcast_tensors" and output is inputs[position]:  # it had the shape already
                continue
            node = self._set(output, replace(template, consumers=set()))
            node.made_of = _unmoved_source(inputs, nodes, output)
            node.made_by = made_by and made_by._replace(output=position)
            if nodes:
                self._compare_shapes(node, nodes[0], operation._replace(output=position))

    def _set_root(self, tensor: Tensor, path: KeyPath) -> Node:
        return self._set(tensor, Node(root=path, fields=frozenset([path]), carried=frozenset([Carried(path)])))

    def _set(self, tensor: Tensor, node: Node) -> Node:
        if is_plain(tensor):
            node.shape = tuple(tensor.shape)
            node.floating = tensor.is_floating_point()
        self.nodes[id(tensor)] = weakref.ref(tensor), node
        return node

    def _derive(self, operation: Operation, inputs: list[Tensor], nodes: list[Node]) -> Node:
        """What all of an operation's outputs take over from its inputs."""
        name = operation.name
        self._count += 1
        node = Node(
            learned=any(item.learned for item in nodes),
            weights=bool(nodes) and all(item.weights for item in nodes),
            fields=frozenset().union(*(item.fields for item in nodes)),
            parents=tuple(item for item in nodes if item.fields),
            squeezed=next((item.squeezed for item in nodes if item.squeezed), None),
            clipped=next((item.clipped for item in nodes if item.clipped), None),
        )
        self._name_layer(node, inputs, nodes)
        if nodes and (name in CASTS or name in RESHAPES or name in MOVES):
            _pass_values_on(node, name, nodes if name in JOINS else nodes[:1])
            return node
        own_line, library_line = locate(stack())
        node.op = name
        # An activation that a library's model applies is not to be found on the user's line.
        node.location = library_line if library_line and name in ("softmax", "sigmoid") else own_line
        if name in _EDITS:
            node.carried = frozenset().union(*(item.carried for item in nodes))
            node.edited = True
        elif nodes and (shift := _shift(operation)) is not None:
            node.carried = frozenset(item._replace(offset=item.offset + shift) for item in nodes[0].carried)
            node.edited = nodes[0].edited
        return node

    def _name_layer(self, node: Node, inputs: list[Tensor], nodes: list[Node]) -> None:
        for tensor, item in zip(inputs, nodes, strict=True):
            if item.weights and item.layer is not None:
                # A tied weight has several names: take that of the layer which is using it.
                running = next(running_objects(stack()), None)
                user = self._inventory.name_of(running) if own_weight(running) is tensor else None
                node.layer = user or item.layer.partition(".parametrizations")[0]
                node.layer_order = self._count
                return
        if nodes:
            latest = max(nodes, key=lambda item: item.layer_order)
            node.layer = latest.layer
            node.layer_order = latest.layer_order

    def _compare_shapes(self, node: Node, first: Node, operation: Operation) -> None:
        """Note what depends on the shapes going in and coming out."""
        name, _, args, kwargs, position = operation
        if name == "getitem":
            parts = args[1] if isinstance(args[1], tuple) else (args[1],)
            node.unsqueezed = any(part is None for part in parts)
            if first.held:
                node.clipped = _clipped(first.held, first.shape, parts)
                self.table_sizes.update(first.shape)
        elif name == "squeeze" and len(args) == 1 and not kwargs and first.fields:
            node.squeezed = user_line(stack())
        elif name in RESHAPES:
            node.unsqueezed = len(node.shape) > len(first.shape)
        elif (name == "argmax" or (name == "max" and position == 1)) and len(first.shape) == len(node.shape) + 1:
            node.choices = max(Counter(first.shape) - Counter(node.shape), default=None)
        if len(first.shape) > 1 and (column := _column(first, operation)) is not None:
            while first.made_by and first.made_by.name in CASTS:  # as when a plain loop moves its batch
                first = first.parents[0]
            if first.root is not None:
                node.carried = frozenset([Carried(first.root, column)])

    def _without_data(self, operation: Operation) -> Operation | None:
        """The operation as a node keeps it. Indices stay, as far as their budget goes."""
        name, function, args, kwargs, _ = operation
        if name not in MOVES and name != "setitem":
            options = {key: _unless_tensor(value) for key, value in kwargs.items()}
            return Operation(name, function, tuple(map(_unless_tensor, args)), options)
        if not args:
            return None
        data = [self.node(item) for item in args[0]] if name in JOINS else self.node(args[0])
        rest = args[1:]
        if name == "setitem":
            rest = args[1], self.node(args[2]) if isinstance(args[2], Tensor) else None
        size = size_in_bytes(tensors_in((rest, tuple(kwargs.values()))))
        if size > self._index_bytes:
            return None
        self._index_bytes -= size
        return Operation(name, function, (data, *rest), kwargs)


def _pass_values_on(node: Node, name: str, sources: list[Node]) -> None:
    """Fill in the node of an operation that only casts or moves values."""
    first = sources[0]
    node.location = first.location
    node.choices = first.choices
    node.op = first.op if all(item.op == first.op for item in sources) else name
    node.carried = frozenset().union(*(item.carried for item in sources))
    node.edited = name in JOINS or first.edited
    if name in CASTS:
        node.unsqueezed = first.unsqueezed
    if name in CASTS or (name == "expand" and not first.learned):
        node.held = first.held


def _shift(operation: Operation) -> int | None:
    """The whole number that an operation adds to a tensor."""
    name, function, args, _, _ = operation
    if name not in ("add", "sub") or len(args) != 2 or type(args[1]) is not int:
        return None
    if "rsub" in function.__name__:  # 1 - y arrives as a method of y
        return None
    return args[1] if name == "add" else -args[1]


def _unmoved_source(inputs: list[Tensor], nodes: list[Node], output: Tensor) -> Held | None:
    """The unregistered tensor that an output is computed from, on that tensor's own device."""
    for tensor, node in zip(inputs, nodes, strict=True):
        is_unregistered = node.held and (node.held.kind == "attribute" or node.held.container)
        unmoved = node.held if is_unregistered else node.made_of
        if unmoved and tensor.ndim and tensor.device == output.device:
            return unmoved
    return None


def _unless_tensor(value: object) -> object:
    return value if next(tensors_in(value), None) is None else None


def _column(table: Node, operation: Operation) -> int | None:
    """Which column of its last dimension an operation takes from a tensor."""
    name, _, args, _, position = operation
    if name == "unbind" and len(args) > 1 and args[1] in (-1, len(table.shape) - 1):
        return position
    if name != "getitem" or not isinstance(args[1], tuple) or not args[1] or type(args[1][-1]) is not int:
        return None
    *leading, last = args[1]
    takes_all_rows = all(part is Ellipsis or (isinstance(part, slice) and part == slice(None)) for part in leading)
    if takes_all_rows and (Ellipsis in leading or len(leading) == len(table.shape) - 1):
        return last % table.shape[-1]
    return None


def _clipped(table: Held, shape: tuple[int, ...], parts: tuple[object, ...]) -> tuple[Held, int, int] | None:
    for size, part in zip(shape, parts, strict=False):
        if part is None or part is Ellipsis:
            break
        if isinstance(part, slice) and isinstance(part.stop, int) and part.stop > size:
            return table, size, part.stop
    return None
