"""Why a loss does not fall: what the data's scale, the layers, the weights and the learning rate show."""

from __future__ import annotations

import math
from statistics import median
from typing import NamedTuple

from lightning_debugkit.findings import Finding
from lightning_debugkit.learning.base import largest_setting, parameters_of
from lightning_debugkit.learning.calls import BatchFields
from lightning_debugkit.learning.chance import FollowedStep
from lightning_debugkit.learning.losses import LossHistory
from lightning_debugkit.learning.no_update import NO_UPDATE
from lightning_debugkit.run.run import Run
from lightning_debugkit.run.sketches import WeightSample
from lightning_debugkit.run.steps import Step
from lightning_debugkit.trees import path_name

_LARGE_DATA = 100
_ADD_DECAY_TO_GRADIENT = {"SGD", "Adam", "Adamax", "NAdam", "RAdam", "RMSprop", "Adagrad", "Adadelta"}


class Cause(NamedTuple):
    """One reason for a flat loss."""

    text: str
    fix: str
    layer: str | None = None
    is_definite: bool = False
    """Whether it explains a flat loss better than any suspect does."""


class Training:
    """How a run's weights and learning rate have moved since its start."""

    def __init__(self, run: Run) -> None:
        self.weights = WeightSample()
        self.rates: list[float] = []
        """The learning rate at the start, and at each look at the loss."""
        self._run = run

    @property
    def rate(self) -> float:
        return self._setting("lr")

    @property
    def warming_up(self) -> bool:
        """Whether the rate has been rising, and is still below its peak."""
        peak = self._setting("max_lr") or self._setting("initial_lr")
        return bool(self.rates) and self.rates[0] < self.rate < 0.9 * peak and self.rate >= max(self.rates)

    def sample_weights(self, step: Step) -> None:
        if not self.weights and step.number < 2 and not self._run.sharded:
            self.weights = WeightSample(item for item in parameters_of(self._run.optimizers) if item.requires_grad)
        elif not step.batch_idx:
            self.weights.keep_only(parameters_of(self._run.optimizers))

    def fault_in_scale(self, steps: list[FollowedStep]) -> Cause | None:
        """Weights start near 0 and move by about the learning rate, which suits data of about unit size."""
        fix = "standardise {} with the training set's statistics: (x - mean) / std"
        for (path, layer), scales in self._run.shared(BatchFields).scales.items():
            if scales.train and all(math.hypot(item.mean, item.std) > _LARGE_DATA for item in scales.train):
                text = f"{path_name(path)} is not normalised: it reaches layer {layer} with {scales.train[0]}"
                return Cause(text, fix.format(f"each feature of {path_name(path)}"))
        variances = [term.chance or 0 for step in steps for term in step.terms if term.name == "mse_loss"]
        if variances and min(variances) > _LARGE_DATA**2:
            text = f"the targets are not normalised: their std is about {math.sqrt(median(variances)):.2g}"
            return Cause(text, fix.format("the targets") + ", and undo that for predictions")
        return None

    def fault_in_layers(self, steps: list[FollowedStep]) -> Cause | None:
        adding = [item for item in self._run.optimizers if type(item).__name__ in _ADD_DECAY_TO_GRADIENT]
        decay = largest_setting(adding, "weight_decay")
        if decay >= 0.1 and not self._setting("decoupled_weight_decay") and (self.weights.largest_move() or 0) > 0.3:
            fix = f"lower weight_decay from {decay:g} to 1e-4 or less"
            return Cause("weight decay pulls the weights to 0", fix, is_definite=True)
        fix = f"lower the learning rate ({self.rate:g}), do not start the weights at 0, and check the input's scale"
        dead = [step.dead for step in steps if step.dead]
        if dead and len(dead) == len(steps):
            share, layer = min(dead)
            if layer == steps[-1].ends_in_relu:
                fix = "remove the ReLU after the last layer; for an output that must be positive, use F.softplus"
            return Cause(f"{share:.0%} of the ReLU units after {layer} are dead", fix, layer, is_definite=True)
        if steps and all(step.drops_all for step in steps):
            fix = "lower its p, which is the share of values to drop, and not to keep"
            return Cause("a dropout with p=1 drops all values", fix, is_definite=True)
        if steps and all(step.constant_from for step in steps):
            first = steps[-1].constant_from
            return Cause(f"from {first} on, the output no longer depends on the input", fix, first)
        return None

    def fault_in_rate(self, losses: LossHistory) -> Cause | None:
        move = self.weights.largest_move()
        if move is not None and move < 0.01 and not self.warming_up:
            return Cause(f"no sampled weight tensor has moved by more than {move:.2%}", self._raise_rate())
        if losses.peak > 5 * losses.first[0] > 0:
            return Cause(f"it rose as high as {losses.peak:.3g}", f"lower the learning rate (try {self.rate / 30:.1g})")
        return None

    def barely_moved(self, batches: int, *, untrained: bool) -> Finding | None:
        move = self.weights.largest_move()
        if move is None or move >= 1e-3 or not self.rates:
            return None
        # Little moves also in a converged model, in a large embedding table and at either end of a schedule.
        top_rate = self.rate if self.rate == self.rates[0] else max(self.rate, self._setting("initial_lr"))
        should_move = untrained and not self.warming_up and self.weights.changed_share() > 0.5
        if not (0 < top_rate < 5e-6 or should_move):
            return None
        return NO_UPDATE.finding(
            f"the weights have barely moved in {batches} batches: at learning rate {self.rate:g} no sampled tensor has "
            f"changed by more than {move:.2g} of its size",
            self._raise_rate(),
        )

    def _setting(self, key: str) -> float:
        return largest_setting(self._run.optimizers, key)

    def _raise_rate(self) -> str:
        if self.rate < self._setting("initial_lr") / 100:
            return (
                f"the scheduler has lowered the rate from the optimizer's {self._setting('initial_lr'):g}: check its "
                "length and interval. LambdaLR's function must return a factor, and not the rate itself"
            )
        return "raise the learning rate (from scratch, 1e-3 for Adam and 0.1 for SGD are usual), and check any clipping"
