"""Optimizers whose weights do not change."""

from __future__ import annotations

import math
import weakref

from torch import Tensor
from torch.optim import Optimizer

from lightning_debugkit import source
from lightning_debugkit.codes import Code
from lightning_debugkit.findings import Finding, Location
from lightning_debugkit.learning.base import LearningMonitor, largest_setting, parameters_of
from lightning_debugkit.run import reductions
from lightning_debugkit.run.run import Run
from lightning_debugkit.run.sketches import WeightSample
from lightning_debugkit.run.steps import Step

NO_UPDATE = Code(
    "no-update",
    detects="Weights that do not change: every step returns None, step() is never called or comes after zero_grad(), "
    "the learning rate is 0 or too small for the dtype, the GradScaler skips every step, or a fit takes no step at "
    "all. Also weights that end the run almost as they began, and a global_step that does not count the optimizer's "
    "steps.",
    matters="The model at the end is the untrained one.",
    example="loss.backward(); optimizer.zero_grad(); optimizer.step()",
    fix="keep the order zero_grad(), backward(), step()",
    stops_learning=True,
)

_CHECKED_STEPS = (1, 4, 12, 25, 50, 100, 200, 400, 800)
_ENOUGH_STEPS = 12
_MANY_STEPS = 50
_MAX_BATCHES = 1024


class _Unchanged:
    """An optimizer whose weights have not been seen to change. A hand-written loop may not have shown it yet."""

    def __init__(self, name: str, weights: list[Tensor], optimizer: Optimizer | None) -> None:
        self.name = name
        self.weights = weights
        self.optimizer = optimizer
        self.sample = WeightSample(weights)
        self.steps = 0
        self.had_gradient = False
        """Whether the last backward gave it one."""
        self.cleared_at: Location | None = None
        self.finding: Finding | None = None
        """What to report if they are still unchanged at the end."""

    def gradient_norm(self) -> float | None:
        gradients = [weight.grad for weight in self.weights if weight.grad is not None]
        return math.hypot(*reductions.read(reductions.sizes(gradients))) if gradients else None

    def note_where_cleared(self) -> None:
        """zero_grad frees the gradients, so the line that is running when one is freed is the line of that call."""
        gradient = next(weight.grad for weight in self.weights if weight.grad is not None)
        weakref.finalize(gradient, lambda: setattr(self, "cleared_at", source.users_call())).atexit = False


class NoUpdateMonitor(LearningMonitor):
    """Compares a sample of each optimizer's weights with how they began. A healthy run is done after three steps."""

    title = "weight updates"
    order = 200

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._unchanged: list[_Unchanged] = []
        self._batches = 0
        self._any_change = False
        self._backward_line: Location | None = None
        self._loss_is_zero: bool | None = None
        """``None`` until there has been a loss."""
        self._in_no_optimizer = WeightSample()
        self._in_train_mode = False
        self._stepped: weakref.WeakSet[Optimizer] = weakref.WeakSet()

    def on_batch_start(self, step: Step) -> None:
        if not step.training:
            return
        self._batches = step.number + 1
        if step.number == 1:  # by now lazy modules have their weights
            self._sample_weights()
        # By hand, a whole epoch may be accumulated into one step, or into one backward.
        is_due = step.number >= 20 if self.run.automatic else step.number >= 64 and self._loss_is_zero is not None
        after_epoch = is_due and not step.batch_idx
        if not self._any_change and (after_epoch or step.number == _MAX_BATCHES - 1):
            self._report_idle()
        self.run.sample_next |= step.number < _MAX_BATCHES and (bool(self._unchanged) or not step.number)

    def on_loss(self, step: Step, loss: Tensor) -> None:
        self._loss_is_zero = any(item.steps >= _ENOUGH_STEPS for item in self._unchanged) and not loss.any()
        self._backward_line = self._backward_line or self.users_line()
        self._in_train_mode = self.run.module.training

    def after_backward(self, step: Step) -> None:
        for item in self._unchanged:
            if item.steps >= _ENOUGH_STEPS and item.steps in _CHECKED_STEPS:
                item.had_gradient = bool(item.gradient_norm())
                if item.had_gradient and not self.run.automatic:
                    item.note_where_cleared()

    def before_update(self, step: Step, optimizer: Optimizer) -> None:
        self._stepped.add(optimizer)
        for item in [item for item in self._unchanged if item.optimizer in (optimizer, None)]:
            if item.steps in _CHECKED_STEPS:
                self._compare(item, optimizer)
            item.steps += 1

    def on_train_end(self) -> None:
        # ZeRO-3 empties the optimizer's groups between its steps.
        if self.run.automatic and self._batches and not self.run.sharded and not parameters_of(self.run.optimizers):
            message = "no optimizer has updated the weights: configure_optimizers returned none"
            self._emit(NO_UPDATE.finding(message, "end configure_optimizers with a return of the optimizer"))
        self._report_idle()
        for item in self._unchanged:
            if item.finding and item.sample.unchanged():
                self._emit(item.finding)

    def on_fit_end(self) -> None:
        if self._batches or self._loss_is_zero is not None:
            return
        _, epoch, step = self.run.position()
        limits = self.run.limits()
        finding = NO_UPDATE.finding(
            f"fit took no training step: it began at epoch {epoch} and step {step}, with max_epochs={limits.epochs} "
            f"and max_steps={limits.steps}",
            "raise the limit that was reached; otherwise check limit_train_batches, and that the loader yields batches",
        )
        self._emit(finding)

    def on_end(self) -> None:
        self._unchanged = []
        self._in_no_optimizer = WeightSample()

    def _sample_weights(self) -> None:
        if self.run.sharded:
            self.reporter.not_checked("weight updates and parameters in no optimizer", "the weights are sharded")
            return
        self.checked("a sample of each optimizer's weights, until it changed")
        for number, optimizer in enumerate(self.run.optimizers):
            name = f"optimizer {number} ({type(optimizer).__name__})"
            self._unchanged.append(_Unchanged(name, parameters_of([optimizer]), optimizer))
        optimized = self.optimized
        trainable = (weight for weight in self.run.module.parameters() if weight.requires_grad)
        self._in_no_optimizer = WeightSample(weight for weight in trainable if id(weight) not in optimized)
        if not self._unchanged and not self.run.automatic:
            self._unchanged.append(_Unchanged("the optimizer", list(self.run.module.parameters()), None))
        self._unchanged = [item for item in self._unchanged if item.sample]

    def _report_idle(self) -> None:
        """Report steps that return no loss, and an optimizer that is never stepped."""
        severity = "note" if self._batches < (4 if self.run.automatic else 20) or self.run.trial else None
        for item in list(self._unchanged):
            if self.run.automatic:
                idle = self._loss_is_zero is None
                why = "training_step returned no loss"
                fix = "return the loss from training_step"
            else:
                # An attack or a saliency map calls backward without an optimizer, and in eval mode.
                trains = item.optimizer is not None or self._in_train_mode
                has_stepped = item.steps or item.optimizer in self._stepped
                idle = trains and not has_stepped and (not self._any_change or bool(item.gradient_norm()))
                why = "its step() was not called"
                fix = "call optimizer.step() after backward, and then optimizer.zero_grad()"
            if idle and item.sample.unchanged():
                message = f"the weights of {item.name} have not changed: {why} in {self._batches} batches"
                line = self._backward_line if len(self.run.optimizers) < 2 else None  # it may be another's backward
                self._emit(NO_UPDATE.finding(message, fix, severity=severity, location=line))

    def _compare(self, item: _Unchanged, optimizer: Optimizer) -> None:
        share = item.sample.applied_share()
        if (not item.sample.unchanged()) if share is None else share >= 0.15:
            self._any_change = True
            self._unchanged = [other for other in self._unchanged if other is not item]
            return
        item.finding = None
        trains = any(weight.requires_grad for weight in item.weights)
        if item.steps < _ENOUGH_STEPS or not trains or not (cause := self._cause(item, optimizer, share)):
            return
        why, fix, certain = cause
        message = f"the weights have {'hardly' if share else 'not'} changed in {item.steps} steps of {item.name}: {why}"
        item.finding = NO_UPDATE.finding(message, fix, location=item.cleared_at or self.users_line())
        if certain and not self._any_change:  # one of several optimizers may wait for a later phase
            self._emit(item.finding)

    def _cause(self, item: _Unchanged, optimizer: Optimizer, share: float | None) -> tuple[str, str, bool] | None:
        """Why the weights do not change, the fix, and whether that is certain before the run's end."""
        norm = item.gradient_norm()
        rate = largest_setting([optimizer])
        full_rate = largest_setting([optimizer], "initial_lr") or optimizer.defaults.get("lr") or 0
        dtype = max(item.weights, key=Tensor.numel).dtype
        if not norm and item.had_gradient:
            return "the gradients are cleared between backward and step()", NO_UPDATE.fix, True
        if norm is None and self._in_no_optimizer and not self._in_no_optimizer.unchanged():
            return None  # something else trains the model, as Pyro does beside an optimizer that Lightning asks for
        if norm is None and (self._loss_is_zero is not None or not self.run.automatic):
            fix = "call backward on a loss of these parameters before step(), with no detach() on the way"
            return "none of its parameters has a gradient", fix, True
        if norm == 0 and self._loss_is_zero is False and not self._any_change:
            fix = "look for weights that all start at 0, a factor of 0, or a ReLU, round, sign or clamp before the loss"
            return "every gradient is exactly 0, although the loss is not", fix, item.steps >= _MANY_STEPS
        if not norm:
            return None
        if not math.isfinite(norm):
            skips = self.run.scaler is not None and item.steps >= _MANY_STEPS
            return ("the GradScaler skips each step", "train in bfloat16 or float32", True) if skips else None
        if rate == 0 and optimizer.defaults.get("lr") is not None and not self._any_change:
            fix = 'step the scheduler after every batch: return it with "interval": "step", or call its step() yourself'
            return "the learning rate is 0", fix if full_rate else "set a learning rate above 0", not full_rate
        # In float32, weights that barely move are for the check of the loss, which knows whether it has converged.
        if share is not None and rate >= full_rate > 0 and dtype.itemsize == 2 and item.steps > _ENOUGH_STEPS:
            why = f"at learning rate {rate:g}, {1 - share:.0%} of the updates are too small for {dtype}"
            return why, "keep the weights in float32, as mixed precision does, or raise the rate", True
        return None

    def _emit(self, finding: Finding) -> None:
        if not self.explained:
            self._unchanged = []
            self.reporter.emit(finding)
