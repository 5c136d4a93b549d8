"""Gradients that are never cleared, or that are cleared before they are used."""

from __future__ import annotations

from weakref import WeakSet

from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.optim import Optimizer

from lightning_debugkit.codes import Code
from lightning_debugkit.compat import is_plain, never_compiled, without_function_modes
from lightning_debugkit.learning.base import LearningMonitor, parameters_of
from lightning_debugkit.learning.no_update import NO_UPDATE
from lightning_debugkit.run.inventory import weights_of
from lightning_debugkit.run.run import Run
from lightning_debugkit.run.steps import Step

STALE_GRADIENTS = Code(
    "stale-gradients",
    detects="In a hand-written loop or under manual optimization, gradients that are not cleared between two steps.",
    matters="Each step applies the sum of all gradients so far.",
    example="loss.backward(); optimizer.step()  # no zero_grad()",
    fix="call optimizer.zero_grad() after each optimizer.step()",
    stops_learning=True,
)

_STALE_STEPS = 3
_MAX_BATCHES = 1024


class _Gradient:
    """One parameter's gradient, with a hook that tells whether each backward adds to what it holds already.

    The hook is on the parameter's autograd node, which no copy or pickle of the parameter includes.
    """

    def __init__(self, weight: Tensor) -> None:
        self.weight = weight
        self.stale_steps = 0
        self.wasteful_steps = 0
        self.batch = 0
        """The number of the batch that is being trained on."""
        self.additions: list[tuple[int, Tensor | bool]] = []
        """Each batch since the optimizer's last step, and whether it found values there. Backward reads nothing."""
        self.tensor = weight.grad
        self._node = get_gradient_edge(weight).node
        self.hook = self._node.register_prehook(never_compiled(self._before_adding))

    def _before_adding(self, _: object) -> None:
        with without_function_modes():
            gradient = self.weight.grad
            self.additions.append((self.batch, gradient is not None and is_plain(gradient) and gradient.any()))


class StaleGradientsMonitor(LearningMonitor):
    """Follows one gradient of each optimizer through its first steps, where the user's code clears them."""

    title = "stale gradients"
    order = 180

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._followed: dict[Optimizer, _Gradient] = {}
        self._decided: WeakSet[Optimizer] = WeakSet()
        self._on = False

    def on_train_start(self) -> None:
        self._on = not self.run.automatic and not self.run.sharded

    def on_loss(self, step: Step, loss: Tensor) -> None:
        for gradient in self._followed.values():
            gradient.batch = step.number

    def before_update(self, step: Step, optimizer: Optimizer) -> None:
        for replaced in self._followed.keys() - self.run.optimizers:
            self._followed.pop(replaced).hook.remove()
        if not self._on or optimizer in self._decided:
            return
        if optimizer in self._followed:
            self._compare(step, optimizer)
            return
        trained = [weight for weight in parameters_of([optimizer]) if weight.requires_grad]
        if dense := [weight for weight in trained if weight.grad is not None and is_plain(weight.grad)]:
            self._followed[optimizer] = _Gradient(dense[-1])
            self.checked("in the first steps of each optimizer")

    def on_batch_end(self, step: Step) -> None:
        if step.training and step.number >= _MAX_BATCHES:
            self.on_end()
        elif step.training and self._on and not all(item in self._decided for item in self.run.optimizers):
            self.run.sample_next = True

    def on_end(self) -> None:
        self._on = False
        while self._followed:
            self._followed.popitem()[1].hook.remove()

    def _compare(self, step: Step, optimizer: Optimizer) -> None:
        gradient = self._followed[optimizer]
        batches = {batch for batch, _ in gradient.additions}
        if not batches:
            return
        empty_at = max((batch for batch, had_values in gradient.additions if not had_values), default=-1)
        gradient.additions = []
        never_cleared = empty_at < 0 and gradient.tensor is gradient.weight.grad
        # With several optimizers, one network's backward also leaves gradients in the other, which are not used.
        lost = sum(batch < empty_at for batch in batches) if len(self.run.optimizers) == 1 else 0
        gradient.stale_steps += never_cleared
        gradient.wasteful_steps += lost > 0
        if not (never_cleared or lost) or _STALE_STEPS in (gradient.stale_steps, gradient.wasteful_steps):
            self._followed.pop(optimizer).hook.remove()
            self._decided.add(optimizer)
        if gradient.wasteful_steps == _STALE_STEPS:
            finding = NO_UPDATE.finding(
                f"the gradients of {lost} of {len(batches)} batches are cleared between backward and step()",
                "call optimizer.step() after each backward, inside the loop over the batches; or, to accumulate "
                "gradients, call optimizer.zero_grad() only after step(), and divide the loss by the number of batches",
                location=self.users_line(),
            )
            self.reporter.emit(finding, step)
        if gradient.stale_steps == _STALE_STEPS:
            name = next((name for name, item in weights_of(self.run.module) if item is gradient.weight), "a weight")
            finding = STALE_GRADIENTS.finding(
                f"the gradient of {name} is never cleared between two steps of {type(optimizer).__name__}, so old "
                "gradients add up",
                location=self.users_line(),
                module=name.rpartition(".")[0] or None,
            )
            self.reporter.emit(finding, step)
