"""A finite loss or gradient norm that is far above the recent ones.

An update is *high* if either is ten times the level that nine in ten recent ones stay under, and worse than at the
start of training. That is a spike at once if a sample of the batch stands out. Otherwise the updates after it decide,
since a term that is added every n-th step, a new level or a warm restart looks the same at first.
"""

from __future__ import annotations

import math
from collections import deque
from dataclasses import dataclass, field, replace
from itertools import pairwise
from statistics import median
from weakref import WeakKeyDictionary

import torch
from torch.optim import Optimizer

from lightning_debugkit.codes import Code
from lightning_debugkit.findings import Finding, listed
from lightning_debugkit.nonfinite import inputs
from lightning_debugkit.nonfinite.divergence import CLIP, Trend
from lightning_debugkit.nonfinite.steps_skipped import drop_gradients
from lightning_debugkit.nonfinite.updates import FiniteUpdates, Update
from lightning_debugkit.run.events import Monitor
from lightning_debugkit.run.run import Run
from lightning_debugkit.run.steps import Step, sample_count
from lightning_debugkit.trees import leaves, path_name

_LIMIT = f"To limit the harm of one batch, {CLIP}, or set learning.on_spike to skip"

LOSS_SPIKE = Code(
    "loss-spike",
    "warning",
    detects="A finite loss or gradient norm that is far above the recent ones, with the sample and the field that "
    "stand out in its batch, whether that sample does it again, and whether the loss has recovered.",
    matters="One such update can undo hours of training, and a mean over the epoch hides it.",
    example="y[123] = -9999  # a code for a missing target",
    fix=f"correct or drop the sample. {_LIMIT}",
    searches=("loss spike",),
)

_WINDOW = 128
_FACTOR = 10
_GAP = 20
"""A sample stands out if its values are this many times as far from the batch's middle as those of all others."""
_LONG_TAIL = 6
"""The others have a long tail, as prices and counts do, if one is this many times as far out as half of them."""
_BEYOND_ANY_TERM = 10_000
_AFTERMATH = 16
_LONGEST_WAIT = 1024
_MOST_FOLLOWED = 8
_MOST_SPIKES = 200


class Series:
    """The magnitudes of one optimizer's recent losses, or of its gradient norms."""

    def __init__(self, name: str, noise: float) -> None:
        self.name = name
        self.noise = noise
        """How many times its highest recent value it may reach by chance."""
        self.values: deque[float] = deque(maxlen=_WINDOW)
        self.start = math.nan
        self.usual = math.nan
        self.limit = math.inf
        self.term = 0.0
        """The last high value that may be routine. It counts as recent, since a term may have a long period."""

    def update_limit(self) -> None:
        if len(self.values) < 3:
            return
        if len(self.values) <= 5 or math.isnan(self.start):
            self.start = median(list(self.values)[:5])
        ordered = sorted(self.values)
        self.usual = ordered[len(ordered) // 2]
        self.limit = max(_FACTOR * ordered[(len(ordered) - 1) * 9 // 10], 2 * self.start) or math.inf

    def has_tail_up_to(self, value: float) -> bool:
        """Whether the recent values swing so widely from one update to the next that they reach this by chance."""
        rises = sorted(after / before for before, after in pairwise(self.values) if before > 0)
        return bool(rises) and value < self.limit / _FACTOR * rises[len(rises) * 9 // 10] ** 2

    def is_unheard_of(self, value: float, factor: float) -> bool:
        """Whether a value is so far out that no noise explains it. A short history tells little about the noise."""
        highest = max(self.term, max(self.values) * max(1, _WINDOW / 4 / len(self.values)))
        # A model that is nearly perfect has rare mistakes, whose loss is huge against the rest.
        nearly_perfect = self.usual < 0.05 * self.start
        return value > factor * self.noise * max(highest, 3 * self.start if nearly_perfect else 0)


@dataclass
class History:
    """What is known of one optimizer's updates."""

    losses: Series = field(default_factory=lambda: Series("loss", 10))
    norms: Series = field(default_factory=lambda: Series("gradient norm", 50))
    count: int = 0
    followed: list[Spike] = field(default_factory=list)


@dataclass(eq=False)
class Spike:
    """A high update, and what has come after it."""

    step: Step
    number: int
    finding: Finding
    series: Series
    value: float
    usual_loss: float
    starts_epoch: bool
    later: list[float] = field(default_factory=list)
    reported: bool = False

    def is_routine(self) -> bool:
        """Whether the updates after it show a new level, or a term that comes every n-th step."""
        if len(self.later) >= 3 and median(self.later[-9:]) > self.value / 5:
            return True
        # A term that is switched on with an epoch is high for all its first batches, and then falls.
        if self.starts_epoch and len(self.later) >= 3 and min(self.later[:3]) > self.value / 5:
            return True
        if self.value > _BEYOND_ANY_TERM * self.series.usual and self.value > _FACTOR**3 * self.series.start:
            return False  # it may be one sample, in data that comes in a fixed order
        high = [at for at, value in enumerate(self.later, 1) if value > self.value / 5]
        again = [at for at in high if at > 1 and at - 1 not in high]
        return bool(again) and (self.number % again[0] in (0, again[0] - 1) or len(again) >= 5 or 2 * again[0] in again)


class LossSpikeMonitor(Monitor):
    """Compares each update with the recent ones, from the numbers that the check for NaN has read."""

    title = "spikes of the loss"
    section = "learning"
    order = 131

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._updates = run.shared(FiniteUpdates)
        self._histories: WeakKeyDictionary[Optimizer, History] = WeakKeyDictionary()
        self._skips = False
        self._skipped = 0
        self._spikes: dict[str | None, list[Spike]] = {}
        """Those that were reported, by the field that stood out."""

    def on_train_start(self) -> None:
        config = self.run.config
        if not config.nonfinite:
            self.reporter.not_checked(self.title, "it uses the numbers that the check for NaN reads, which is off")
        elif config.learning and config.learning.on_spike == "skip":
            self._skips = config.nonfinite.every_n_steps == 1 and not self.run.sharded
            if not self._skips:
                why = "it needs the norm of all gradients before each update, so no sharding and no every_n_steps"
                self.reporter.not_checked("learning.on_spike: skip", why)

    def before_update(self, step: Step | None = None, optimizer: Optimizer | None = None) -> None:
        while self._updates:
            update = self._updates.popleft()
            history = self._histories.get(update.optimizer) or self._histories.setdefault(update.optimizer, History())
            losses = history.losses
            norms = history.norms
            loss = max(map(abs, update.losses), default=math.nan)
            for spike in list(history.followed):
                spike.later.append(loss if spike.series is losses else update.norm)
                # A term that first comes at step n does so again by step 2n.
                if len(spike.later) >= min(max(64, spike.number + 2), _LONGEST_WAIT):
                    self._conclude(spike, history)
            if (loss > losses.limit or update.norm > norms.limit) and self._examine(update, history, loss):
                loss = update.norm = math.nan  # a sample that comes often must not raise the limits
            if not math.isnan(loss):
                losses.values.append(loss)
            if not math.isnan(update.norm):
                norms.values.append(update.norm)
            history.count += 1
            if history.count < 16 or not history.count % 16:
                losses.update_limit()
                norms.update_limit()

    def on_train_end(self) -> None:
        self.before_update()
        for history in self._histories.values():
            while history.followed:
                self._conclude(history.followed[0], history)

    def summarize(self) -> None:
        if count := sum(history.count for history in self._histories.values()):
            self.reporter.checked(self.title, f"the loss and the gradient norm at {count} optimizer steps")

    def _examine(self, update: Update, history: History, loss: float) -> bool:
        """Returns whether a sample has stood out."""
        losses = history.losses
        norms = history.norms
        losses.update_limit()
        norms.update_limit()
        series, value = (losses, loss) if loss > losses.limit else (norms, update.norm)
        if not value > series.limit:
            return False
        # All ranks have the same gradients, but each has a loss of its own.
        skips = self._skips and (update.norm > norms.limit or self.run.ranks.world_size == 1)
        if skips:
            drop_gradients(update.optimizer, still_scaled=update.still_scaled)
            self._skipped += 1

        by_loss = sorted(zip(update.losses, update.batches, strict=True), key=lambda pair: -abs(pair[0]))
        steps = [step for _, step in by_loss] or [update.step]
        jump = f"the {series.name} jumped to {value:.3g}, from about {series.usual:.3g}"
        message = f"at step {steps[0].global_step} {jump}"
        outliers = ((step, _with_outlier(message, step)) for step in (steps[:1] if series is losses else steps))
        step, outlier = next((pair for pair in outliers if pair[1]), (steps[0], None))
        if outlier and not skips and outlier.evidence["long_tail"] and series.has_tail_up_to(value):
            return False
        is_aftermath = any(len(spike.later) <= _AFTERMATH for spike in history.followed)
        if not (outlier or skips) and (is_aftermath or not self._is_unexplained(update, series, value)):
            return False

        finding = outlier or _without_outlier(message, step)
        if skips:
            finding.fix = finding.fix.replace(_LIMIT, "The update was skipped")
        if self.run.ranks.world_size > 1:  # the report leaves out a rank that only got the gradients of another
            finding = replace(finding, nonfinite=True, follow_on=series is norms and not outlier)
        starts_epoch = any(batch.batch_idx == 0 for batch in steps)
        spike = Spike(step, history.count, finding, series, value, losses.usual, starts_epoch)
        if len(history.followed) < _MOST_FOLLOWED:
            history.followed.append(spike)
        if outlier or skips:
            self._report(spike)
        else:
            series.term = value
        return outlier is not None

    def _is_unexplained(self, update: Update, series: Series, value: float) -> bool:
        """Whether an update without an outlier is worth following. A warm restart explains one."""
        if len(self._histories) > 1:  # they take turns, as in a GAN
            return series.is_unheard_of(value, 10)
        rates = [reading.lr for reading in self.run.shared(Trend).recent][-16:]
        return not update.lr > 3 * min(rates, default=math.inf) and series.is_unheard_of(value, 1)

    def _conclude(self, spike: Spike, history: History) -> None:
        history.followed.remove(spike)
        if len(spike.later) >= 5 and spike.usual_loss > 0:
            now = median(list(history.losses.values)[-5:])
            state = "recovered" if now <= 1.5 * spike.usual_loss else "not recovered"
            later = f"{len(spike.later)} steps later it is {now:.3g}, against {spike.usual_loss:.3g}"
            spike.finding.notes.append(f"the loss has {state}: {later}")
        if spike.reported:
            self._revise(spike.finding.subject)
        elif not spike.is_routine():
            spike.series.term = 0
            self._report(spike)

    def _report(self, spike: Spike) -> None:
        if (recorded := self.reporter.record(spike.finding, spike.step)) is None:
            return
        spike.finding = replace(recorded)  # a copy, whose notes may grow
        spike.reported = True
        if len(alike := self._spikes.setdefault(recorded.subject, [])) < _MOST_SPIKES:
            alike.append(spike)
        revised = self._revise(recorded.subject)
        if self.reporter.would_stop(revised):
            self.reporter.stop(revised)

    def _revise(self, subject: str | None) -> Finding:
        """Sum up the spikes of one cause in the first one's finding."""
        spikes = self._spikes[subject]
        first = spikes[0]
        steps = [spike.step.global_step for spike in spikes]
        notes = list(first.finding.notes)
        if steps[1:]:
            notes.append(f"it happened again at step {listed(steps[1:])}")
        samples = first.finding.samples
        if subject is not None:
            samples = sorted({sample for spike in spikes for sample in spike.finding.samples})
            for sample in samples[:3]:
                epochs = sorted({spike.step.epoch for spike in spikes if sample in spike.finding.samples})
                if epochs[1:]:
                    notes.append(f"the same sample, {sample}, caused it again in epoch {listed(epochs[1:])}")
        evidence = first.finding.evidence | {"spike_steps": steps}
        if self._skipped:
            notes.append(f"updates that learning.on_spike has skipped in this run: {self._skipped}")
            evidence["skipped_updates"] = self._skipped
        finding = replace(first.finding, notes=notes, samples=samples, count=len(spikes), evidence=evidence)
        self.reporter.revise(finding)
        return finding


def _without_outlier(message: str, step: Step) -> Finding:
    fix = (
        "look at the labels of this batch's samples, and for a divisor or a root near 0; if they are sound, lower the "
        f"learning rate. {_LIMIT}"
    )
    rows = list(range(sum(len(part.indices or ()) for part in step.sources)))
    return LOSS_SPIKE.finding(f"{message}, and no sample was seen to stand out in the batch", fix, rows=rows or None)


def _with_outlier(message: str, step: Step) -> Finding | None:
    """The finding for the few samples whose values in some field are far from those of all others."""
    sizes = {sample_count(part, leaves(step.batch)) for part in step.sources}
    for path, tensor in inputs.readable(step):
        count = len(tensor) if tensor.ndim else 0
        if count < 4 or (sizes and count not in sizes) or tensor.is_complex():
            continue
        values = tensor.detach().reshape(count, -1)
        if not tensor.is_floating_point():
            values = values.long().masked_fill(values.long() == inputs.IGNORE_INDEX, 0)
        extremes = torch.stack(values.nan_to_num(0, 0, 0).aminmax(dim=1), 1).double()
        distances, sides = (extremes - extremes.median()).abs().max(1)
        ordered, order = distances.sort(descending=True)
        for few in range(1, count // 4 + 1):
            if ordered[few - 1] > _GAP * ordered[few] > 0:
                marked = (distances >= ordered[few - 1]).view(-1, *[1] * (tensor.ndim - 1)).expand(tensor.shape)
                name = path_name(path)
                worst = extremes[order[0], sides[order[0]]]
                others = extremes[order[few:]]
                words = f"{name} holds {worst:.4g}, and the other samples have {others.min():.3g}..{others.max():.3g}"
                rows = inputs.rows_of(step, path, marked) or order[:few].tolist()
                long_tail = bool(ordered[few] > _LONG_TAIL * ordered[count // 2])
                message = f"{message}: {words}"
                return LOSS_SPIKE.finding(message, rows=rows, field=name, subject=name, long_tail=long_tail)
    return None
