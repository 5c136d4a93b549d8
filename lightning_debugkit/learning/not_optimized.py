"""Parameters that get gradients and are in no optimizer."""

from __future__ import annotations

from torch import Tensor, nn

from lightning_debugkit import severity
from lightning_debugkit.codes import Code
from lightning_debugkit.compat import ConvLayer, NormLayer, is_plain, version_of
from lightning_debugkit.findings import Finding, listed
from lightning_debugkit.learning.base import parameters_of
from lightning_debugkit.learning.calls import CallMonitor, operands
from lightning_debugkit.probe.call import Call
from lightning_debugkit.run.inventory import Inventory
from lightning_debugkit.run.run import Run
from lightning_debugkit.run.sketches import WeightSample
from lightning_debugkit.run.steps import Step

NOT_OPTIMIZED = Code(
    "not-optimized",
    detects="Parameters that get gradients and are in no optimizer: layers in a plain list or dict or made inside the "
    "step, an optimizer built on another model, a head that was replaced or unfrozen afterwards. It is a note where "
    "correct programs do the same: for pretrained weights, normalisation layers, layers in eval mode and a copy of a "
    "trained network. That note becomes a warning if the run does not learn.",
    matters="Those layers keep their initial weights.",
    example="self.hidden = [nn.Linear(8, 8), nn.Linear(8, 8)]",
    fix="hold layers in nn.ModuleList or nn.ModuleDict, and build the optimizer on the model's parameters()",
    stops_learning=True,
)

_LOOK_BATCHES = 2
_WAIT_BATCHES = 8
_OR_FREEZE = "; or, if they should not train, freeze them with requires_grad_(False)"


def _left_out(names: list[str], why: str, fix: str, *, meant: bool = False, module: str | None = None) -> Finding:
    verbs = "gets gradients but is" if len(names) == 1 else "get gradients but are"
    message = f"{listed(names, 4)} {verbs} in no optimizer{why}"
    finding = NOT_OPTIMIZED.finding(message, fix, module=module, parameters=names[:100])
    return severity.suspect(finding) if meant else finding


class NotOptimizedMonitor(CallMonitor):
    """Collects the tensors that get gradients in two batches, and waits to see that nothing else changes them.

    It looks at the start, and again whenever more parameters have become trainable.
    """

    title = "parameters in no optimizer"
    order = 170
    operations = ("grad", "linear", "conv1d", "conv2d", "conv3d", "embedding", "lstm", "gru")

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._trainable: set[int] = set()
        self._added: set[int] = set()
        self._inventory: Inventory | None = None
        """The model's tensors, during a look."""
        self._with_gradient: dict[int, Tensor] = {}
        self._pending: tuple[WeightSample, Finding] | None = None
        self._due = 0
        self._takes_gradients = False
        self._loose: list[list[Tensor]] = [[]]
        """For each followed step, the weights that it has used and that the model does not hold."""

    def on_batch_start(self, step: Step) -> None:
        looks = step.training and (not step.batch_idx or step.number % 128 == 0)
        if not looks or self._pending or self._inventory or self.run.sharded:
            return
        trainable = {id(weight) for weight in self.run.module.parameters() if weight.requires_grad}
        if not step.number or trainable - self._trainable:
            self._added = trainable - self._trainable if step.number else set()
            self._inventory = Inventory(self.run.module)
            self._due = step.number + _LOOK_BATCHES - 1
        self._trainable |= trainable

    def inspect(self, call: Call) -> None:
        self._takes_gradients |= call.name == "grad"
        weights = (item for item in operands(call) if isinstance(item, nn.Parameter) and item.ndim > 1)
        self._loose[-1] += [weight for weight in weights if weight.requires_grad and not call.origin(weight).held]

    def conclude(self, step: Step) -> Finding | None:
        if len(self._loose) == 1:
            self._loose.append([])
            return None
        earlier, now = self._loose
        self._loose = [[]]
        # One that has been written to since is trained by an inner loop. A fixed filter is the same in each step.
        new = [weight for weight in now if id(weight) not in self.optimized and version_of(weight) <= 1]
        known = [*earlier, *filter(is_plain, self.run.module.parameters())]  # a copy of the model is no new layer
        new = [weight for weight in new if earlier and not any(map(weight.equal, known))]
        names = [f"a weight of shape {tuple(weight.shape)}" for weight in new]
        fix = "create the layer once in __init__, as an attribute of the module"
        return _left_out(names, ": the layer is created again in every step", fix) if new else None

    def after_backward(self, step: Step) -> None:
        if self._inventory is not None:
            tensors = [tensor for tensor, _ in self._inventory.tensors.values()] + parameters_of(self.run.optimizers)
            self._with_gradient |= {id(item): item for item in tensors if self._gets_gradient(item)}

    def on_batch_end(self, step: Step) -> None:
        if not step.training:
            return
        if step.number >= self._due and self._inventory is not None:
            self._end_look(self._inventory)
            self._due += _WAIT_BATCHES + self.run.limits().accumulation
        elif step.number >= self._due:
            self._report_pending()
        self.run.sample_next |= bool(self._inventory or self._pending)

    def on_train_end(self) -> None:
        if self.run.position().step > 2:
            self._report_pending()

    def on_end(self) -> None:
        self._with_gradient = {}
        self._loose = [[]]
        self._pending = self._inventory = None

    def _gets_gradient(self, tensor: Tensor) -> bool:
        """``nn.Parameter(...).to(...)`` gives a copy, whose gradient goes to a parameter that nothing else holds."""
        if tensor.grad_fn is None or tensor.grad_fn.name() != "ToCopyBackward0":
            return tensor.is_leaf and tensor.grad is not None
        weight = getattr(tensor.grad_fn.next_functions[0][0], "variable", None)
        return isinstance(weight, nn.Parameter) and weight.grad is not None and id(weight) not in self.optimized

    def _end_look(self, inventory: Inventory) -> None:
        optimized = self.optimized
        left = self._with_gradient.keys() & inventory.tensors.keys() - optimized
        if left and optimized:
            tensors = [tensor for key, tensor in self._with_gradient.items() if key in left]
            self._pending = WeightSample(tensors), self._finding(tensors, optimized, inventory)
        self._with_gradient = {}
        self._inventory = None

    def _report_pending(self) -> None:
        if self._pending is not None:
            sample, finding = self._pending
            self._pending = None
            if sample and sample.unchanged():
                self.emit_once(finding)

    def _finding(self, left: list[Tensor], optimized: set[int], inventory: Inventory) -> Finding:
        held = [inventory.tensors[id(tensor)][1] for tensor in left]
        names = [item.name for item in held]
        layers = [inventory.layers[item.layer] for item in held]
        trained = [tensor for key, tensor in self._with_gradient.items() if key in optimized]
        in_eval_mode = bool(trained) and not any(layer.training for layer in layers)
        rebuild = "build the optimizer on the model's parameters()"
        parameters = [item for item in held if item.kind == "parameter"]
        if not parameters:
            # A large one may be an input that the step differentiates by, or the zeros that an RNN starts from.
            meant = any(self._takes_gradients or not tensor.any() for tensor in left if tensor.numel() > 8)
            fix = "assign it as an nn.Parameter in __init__, with no .to() or other call after that"
            return _left_out(names, ": model.parameters() does not include a plain tensor", fix, meant=meant)
        if container := next((item.container for item in parameters if item.container), None):
            names = [item.name for item in parameters if item.container == container]
            why = f": {container} is a plain Python container, so model.parameters() misses its layers"
            fix = f"make {container} an nn.ModuleList or nn.ModuleDict (for parameters, an nn.ParameterList)"
            return _left_out(names, why, fix, meant=in_eval_mode, module=container)
        if others := optimized - inventory.tensors.keys() - self._with_gradient.keys():
            why = f": it was built on other or older layers, and has {len(others)} tensors that the model lacks"
            return _left_out(names, why, f"{rebuild}, after the last change to the model")
        if any(id(tensor) in self._added and tensor.ndim > 1 for tensor in left):
            why = ": they were unfrozen or added after it was built"
            return _left_out(names, why, "add them with optimizer.add_param_group" + _OR_FREEZE)
        meant = bool(trained) and (in_eval_mode or _is_copy(left, trained) or not _stays_random(left, layers))
        return _left_out(names, "", rebuild + _OR_FREEZE, meant=meant)


def _is_copy(left: list[Tensor], trained: list[Tensor]) -> bool:
    """Whether these have the shapes of a run of trained weights, as a target network has."""
    shapes = [weight.shape for weight in left]
    others = [weight.shape for weight in trained]
    return len(shapes) >= 4 and any(others[start : start + len(shapes)] == shapes for start in range(len(others)))


def _stays_random(weights: list[Tensor], layers: list[nn.Module]) -> bool:
    """Whether a layer would keep its random start. Pretrained weights and normalisation do no harm as they are."""
    pairs = list(zip(weights, layers, strict=True))
    if matrices := [(weight, layer) for weight, layer in pairs if weight.ndim > 1]:
        return any(_is_new(weight, layer) for weight, layer in matrices if is_plain(weight) and weight.numel())
    # Such as a learned temperature. A longer vector is a bias, or the scale of a normalisation of the user's own.
    return all(weight.numel() == 1 and not isinstance(layer, NormLayer) for weight, layer in pairs)


def _is_new(weight: Tensor, layer: nn.Module) -> bool:
    """Whether it fills the range of torch's default initialisation, or has a bias that is still exactly 0."""
    if isinstance(layer, nn.Linear | ConvLayer) and layer.bias is not None and not layer.bias.any():
        return True
    fan = layer.hidden_size if isinstance(layer, nn.RNNBase) else weight[0].numel()
    sizes = weight.detach().abs().float() * fan**0.5
    return bool(sizes.mean() > 0.35 and 0.99 - 10 / weight.numel() <= sizes.max() <= 1.004)
