"""Trainable parameters that get no gradient."""

from __future__ import annotations

from torch import Tensor

from lightning_debugkit.codes import Code
from lightning_debugkit.findings import Finding, listed, text_of
from lightning_debugkit.run.events import Monitor
from lightning_debugkit.run.inventory import weights_of
from lightning_debugkit.run.run import Run
from lightning_debugkit.run.steps import Step

UNUSED_PARAMETERS = Code(
    "unused-parameters",
    "note",
    detects="Trainable parameters that get no gradient, by name. It is an error when DDP fails on them.",
    matters="They never learn, and DDP waits for their gradients.",
    example="self.pooler = nn.Linear(8, 8)  # never called",
    fix="remove them, freeze them with requires_grad_(False), or give DDP find_unused_parameters=True "
    "(strategy='ddp_find_unused_parameters_true' in Lightning)",
    searches=(
        "Expected to have finished reduction in the prior iteration",
        "parameters that were not used in producing",
    ),
)

_BACKWARD_PASSES = 20


class UnusedParametersMonitor(Monitor):
    """Names the trainable parameters that get no gradient in the first backward passes."""

    title = "unused parameters"
    section = "environment"
    order = 90
    sampled_events = ("after_backward",)

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._without_gradient: dict[str, Tensor] = {}
        self._passes = 0

    def on_train_start(self) -> None:
        if not self.run.sharded:
            self._without_gradient = self._trainable()

    def after_backward(self, step: Step) -> None:
        if self._without_gradient and self._passes < _BACKWARD_PASSES:
            self._passes += 1
            self.run.sample_next = True
            self._without_gradient = {name: item for name, item in self._without_gradient.items() if item.grad is None}
            if self._passes == _BACKWARD_PASSES:
                self._note()

    def on_train_end(self) -> None:
        if 0 < self._passes < _BACKWARD_PASSES:
            self._note()

    def _note(self) -> None:
        if names := [name for name, item in self._without_gradient.items() if item.requires_grad]:
            message = f"no gradient up to backward pass {self._passes} for the trainable {listed(names, 6)}"
            fix = f"unless they are trained later in the run, {UNUSED_PARAMETERS.fix}"
            self.reporter.emit(UNUSED_PARAMETERS.finding(message, fix, parameters=names[:100]))

    def explain(self, error: Exception) -> Finding | None:
        if not any(text in text_of(error) for text in UNUSED_PARAMETERS.searches):
            return None
        trainable = self._trainable()
        names = [name for name, item in trainable.items() if item.grad is None]
        if len(names) == len(trainable):  # the loop has called zero_grad since
            names = list(self._without_gradient)
        message = f"DDP fails because trainable parameters got no gradient: {listed(names, 6) or 'in the step before'}"
        return self.reporter.record(UNUSED_PARAMETERS.finding(message, severity="error", parameters=names[:100]))

    def _trainable(self) -> dict[str, Tensor]:
        return {name: item for name, item in weights_of(self.run.module) if item.requires_grad}
