"""Telling a run that blew up from one that hit a single bad operation, by the history of its updates."""

from __future__ import annotations

import math
from collections import deque
from itertools import accumulate, pairwise
from statistics import median_low
from typing import NamedTuple

from lightning_debugkit.codes import Code
from lightning_debugkit.findings import Finding
from lightning_debugkit.run.abilities import Checkpoints

DIVERGENCE = Code(
    "divergence",
    "error",
    detects="Clean data, with a loss, gradient norm or weights that grew by orders of magnitude until they overflowed.",
    matters="The operation that overflowed first is only a symptom. The learning rate is the usual cause.",
    example="torch.optim.SGD(net.parameters(), lr=100)",
    fix="lower the learning rate, add warm-up, or clip gradients",
    searches=("loss is nan", "all elements of input should be between 0 and 1"),
    stops_learning=True,
)
CLIP = "clip the gradients (gradient_clip_val=1.0, or clip_grad_norm_)"

_GROWTH = 100
_LARGE_DATA = 100
_WINDOW = 20
_PLOTTED = 400


class Reading(NamedTuple):
    """One finite optimizer step. What was not measured is NaN."""

    step: int
    loss: float
    grad_norm: float
    lr: float


class Trend:
    """A run's first and last readings, an evenly thinned series between them, and its weights' first and last norm."""

    def __init__(self) -> None:
        self.first: list[Reading] = []
        self.recent: deque[Reading] = deque(maxlen=50)
        self._weight_norms: list[float] = []
        self._thinned: list[Reading] = []
        self._stride = 1
        self._count = 0

    def add(self, reading: Reading) -> None:
        if self._count < _WINDOW:
            self.first.append(reading)
        self.recent.append(reading)
        if not self._count % self._stride:
            self._thinned.append(reading)
            if len(self._thinned) == _PLOTTED:
                del self._thinned[1::2]
                self._stride *= 2
        self._count += 1

    def add_weight_norm(self, norm: float) -> None:
        if not math.isnan(norm):
            self._weight_norms[1:] = [norm]

    def series(self) -> list[Reading]:
        return [reading for reading in self._thinned if reading.step < self.recent[0].step] + list(self.recent)

    def last_calm_step(self) -> int | None:
        """The last step before the loss took off: it was not rising, and was at its usual level or lower."""
        known = [reading for reading in self.series() if not math.isnan(reading.loss)]
        losses = [abs(reading.loss) for reading in known]
        usual = [median_low(losses[max(0, end - _WINDOW) : max(1, end)]) for end in range(len(losses))]
        best = list(accumulate(usual, min))
        calm = (at for at in range(1, len(losses)) if losses[at] <= min(usual[at], 2 * best[at], losses[at - 1]))
        return known[max(calm, default=0)].step if known else None

    def divergence(self, lr: float, *, singular: bool, data: tuple[str, float] | None) -> Finding | None:
        """The finding, if the steps before a failure blew up. The failing one is no evidence: an outlier is huge too.

        Args:
            lr: The learning rate to name.
            singular: Whether the failing operation met a singular point, and did not overflow. Then the weights and
                the loss must both have grown: either alone does so in healthy runs.
            data: The batch field that has reached a layer with the largest values, and their magnitude.
        """
        recent = list(self.recent)
        loss = _growth([reading.loss for reading in self.first], [reading.loss for reading in recent])
        gradient = _growth([reading.grad_norm for reading in self.first], [reading.grad_norm for reading in recent])
        weights = self._weight_norms[-1] / max(1, self._weight_norms[0]) if self._weight_norms else 1
        exploded = max(weights / 10, loss / _GROWTH) >= _GROWTH or (loss >= _GROWTH and gradient >= 10)
        # fp16 overflows after far less growth. In a run that learns, the loss falls while the weights grow.
        swollen = weights >= 10 and loss >= (10 if singular else 1)
        if not (exploded or swollen) or (singular and not (weights >= 2 and loss >= 1)):
            return None

        factors = {"the loss": loss, "the gradient norm": gradient, "the weights' norm": weights}
        grown = ", ".join(f"{name} grew {factor:.2g} times" for name, factor in factors.items() if factor >= 10)
        rate = f" at learning rate {lr:g}" if lr > 0 else ""
        message = f"training diverged{rate}: before the overflow, {grown.replace('inf times', 'without bound')}"
        estimate = f" (try {_lower_rate(recent, lr):.1g} or less)" if lr > 0 else ""
        fix = f"lower the learning rate{estimate}, add warm-up, normalise the inputs, or {CLIP}"
        losses = [reading.loss for reading in recent[-6:]]
        notes = ["loss in the last steps: " + " -> ".join(f"{value:.3g}" for value in losses)] if losses else []
        if recent and 0 < 3 * self.first[0].lr <= recent[-1].lr:
            notes.append(f"the learning rate has risen from {self.first[0].lr:.3g} to {recent[-1].lr:.3g}")
        last_good_step = None
        if loss >= _GROWTH and losses[-1] < -_GROWTH and all(a > b for a, b in pairwise(losses[-3:])):
            message = f"the loss has no lower bound: it fell to {losses[-1]:.3g} before the overflow"
            fix = f"check the sign of each term of the loss. If it has no bound by design, as a critic's, {fix}"
        elif data and _LARGE_DATA < data[1] < math.inf:  # it makes any usual learning rate too high
            notes.append(f"{data[0]} is not normalised: it is used with values up to {data[1]:.3g}")
            fix = (
                f"standardise {data[0]} with the training set's statistics, (x - mean) / std, and start again; if the "
                f"run still diverges, {fix}"
            )
        else:
            last_good_step = self.last_calm_step()
        return DIVERGENCE.finding(message, fix, notes=notes, last_good_step=last_good_step)


def way_back(finding: Finding, checkpoints: Checkpoints) -> str:
    """Where to go on from. The weights were useless some steps before they overflowed, so they are not saved."""
    if (calm := finding.evidence["last_good_step"]) is None:
        return "the weights have diverged, so no checkpoint was saved"
    rise = f"the weights have diverged: the loss began to rise after step {calm}"
    for path in checkpoints.paths():
        if (step := checkpoints.read(path).get("global_step", calm + 1)) <= calm:
            return (
                f"{rise}. Continue from the weights of step {step}: call model.load_state_dict(torch.load({path!r}, "
                "weights_only=False)['state_dict']), and fit without ckpt_path, which would restore the old rate"
            )
    return f"{rise}. Start again, or from a checkpoint of before that step"


def _lower_rate(readings: list[Reading], lr: float) -> float:
    """A tenth of the rate at most, with which the calmest gradient so far would have made a small step."""
    gradient = min((reading.grad_norm for reading in readings if 0 < reading.grad_norm < math.inf), default=1)
    return min(lr / 10, 0.5 / max(5, gradient))


def _growth(first: list[float], recent: list[float]) -> float:
    """The last value against the level of the first few."""
    first, recent = ([abs(value) for value in values if not math.isnan(value)] for values in (first, recent))
    start = median_low(first[: max(1, len(first) // 4)] or [0])
    return recent[-1] / start if recent and 0 < start < math.inf else 1
