"""Learning-rate schedules that do not fit the run. No scheduler is ever called: its counter and its rates are read."""

from __future__ import annotations

import math
import re
from functools import partial
from typing import NamedTuple

from torch.optim.lr_scheduler import CosineAnnealingLR, CyclicLR, LambdaLR, MultiStepLR, OneCycleLR, PolynomialLR

from lightning_debugkit import severity, source
from lightning_debugkit.codes import Code
from lightning_debugkit.findings import Finding, text_of
from lightning_debugkit.learning.base import LearningMonitor, largest_setting, loader_of
from lightning_debugkit.run.run import Run, Schedule
from lightning_debugkit.run.steps import Step

SCHEDULE_MISMATCH = Code(
    "schedule-mismatch",
    detects="A learning-rate schedule that does not fit the run. It counts steps but is stepped once per epoch, or the "
    "reverse; it is sized by samples, or without regard to accumulation or devices; it is over long before the run is, "
    "or the run ends in its warm-up; or it is never stepped.",
    matters="Much of the run trains at a learning rate near 0, or the rate never decays.",
    example="return [optimizer], [OneCycleLR(optimizer, 0.1, total_steps=10_000)]  # the default interval is epoch",
    fix='return the scheduler as {"scheduler": scheduler, "interval": "step"}, or "epoch" if it counts epochs',
    stops_learning=True,
)

_WHOLE_RUN = "size it by the whole run's optimizer steps (in Lightning, self.trainer.estimated_stepping_batches)"
_FIRST_STEPS = 128


class _Plan(NamedTuple):
    """How long a run is, in optimizer steps and in epochs. What is not known is infinite."""

    steps_in_epoch: float
    epochs: float
    shortened: bool
    miscounts: set[int]
    """The factors by which people count too many steps, if they count samples, batches or all devices' steps."""

    @property
    def steps(self) -> float:
        return self.steps_in_epoch * self.epochs


class _Schedule:
    """One scheduler, with the rates that it has set. A tick is one call of its ``step``."""

    def __init__(self, schedule: Schedule) -> None:
        self.scheduler = schedule.scheduler
        self.length = declared_length(self.scheduler)
        self.loops_interval = schedule.interval
        self.interval: str | None = None
        """How often it really is stepped, once that is known."""
        self.first_tick = self.tick = self.scheduler.last_epoch
        self.rate = self.peak = 0.0
        self.epoch_rates: list[float] = []
        self.low_since: int | None = None
        self.zero_since: int | None = None

    def is_a(self, *kinds: type) -> bool:
        return isinstance(self.scheduler, kinds)

    def setting(self, key: str) -> float:
        return largest_setting([self.scheduler.optimizer], key)

    def read(self, *, new_epoch: bool) -> None:
        tick = self.tick = self.scheduler.last_epoch
        rate = self.rate = self.setting("lr")
        self.peak = max(self.peak, rate)
        if new_epoch and len(self.epoch_rates) < 3:
            self.epoch_rates.append(rate)
        self.low_since = (self.low_since or tick) if rate < 0.0101 * self.peak else None
        self.zero_since = (self.zero_since or tick) if rate == 0 < self.peak else None

    def measure_interval(self, steps: float, epochs: int) -> None:
        ticks = self.tick - self.first_tick
        if ticks >= epochs + 3:
            self.interval = "step"
        elif steps >= 4 * max(1, epochs) and (self.loops_interval == "epoch" or 0 < epochs == ticks):
            self.interval = "epoch"

    def finding(self, fact: str, fix: str) -> Finding:
        return SCHEDULE_MISMATCH.finding(f"{type(self.scheduler).__name__} {fact}", fix)

    def step_once_per(self, interval: str) -> str:
        """The fix for a schedule that is stepped at the other interval."""
        if self.loops_interval is None:
            return f"call scheduler.step() once per {interval.replace('step', 'optimizer step')}"
        if self.loops_interval != self.interval:
            return f"remove your own scheduler.step() call: Lightning already steps it once per {self.loops_interval}"
        return f'return it from configure_optimizers as {{"scheduler": scheduler, "interval": "{interval}"}}'


def _wrong_unit(schedule: _Schedule, plan: _Plan) -> Finding | None:
    """A declared length that fits another count of the run than the one by which the scheduler is stepped."""
    length = schedule.length
    if length is None or schedule.interval is None or plan.steps_in_epoch < 4 or not 0 < plan.steps < math.inf:
        return None
    if schedule.interval == "epoch":
        # A schedule in epochs may be longer than a trial run. It has to match the steps to be meant as such.
        is_exact = length == round(plan.steps) and not plan.shortened
        fits_steps = is_exact or (length > 100 and math.isclose(length, plan.steps, rel_tol=0.1))
        if not (fits_steps or (schedule.is_a(OneCycleLR) and length >= max(50, plan.steps / 2))):
            return None
        fact = f"is {length} steps long but is stepped once per epoch, in a run of {plan.epochs:.0f} epochs"
        return schedule.finding(fact, schedule.step_once_per("step"))
    fits_epochs = length <= plan.epochs + 1 and (length >= plan.epochs - 1 or schedule.is_a(MultiStepLR))
    if fits_epochs and abs(length - plan.steps_in_epoch) > 1:
        fact = f"is stepped after every batch, so it is over after {length} steps, in a run of {plan.epochs:.0f} epochs"
        return schedule.finding(fact, schedule.step_once_per("epoch"))
    # The last batch and the last step of an epoch may be short, or dropped.
    if any(math.isclose(length, factor * plan.steps, rel_tol=1.01 / plan.steps_in_epoch) for factor in plan.miscounts):
        fact = f"is {length} steps long, but the run has {plan.steps:.0f} optimizer steps"
        return schedule.finding(fact, f"{_WHOLE_RUN}, and not by its samples, its batches or all devices' steps")
    return None


def _warm_up_by_epochs(schedule: _Schedule, plan: _Plan) -> Finding | None:
    rates = schedule.epoch_rates
    top = schedule.setting("initial_lr")
    if schedule.interval != "epoch" or len(rates) < 2 or not rates[0] < rates[1] or rates[-1] > top / 4:
        return None
    rise = rates[1] - rates[0]
    steady = len(rates) > 2 and math.isclose(rates[2] - rates[1], rise, rel_tol=0.02)
    if top == 1:  # the schedule gives the rate itself, so its peak is not known
        too_slow = steady and rise < 5e-7
    else:  # long runs do warm up for up to 40 epochs, and a trial of one is shorter than that
        too_slow = (steady or len(rates) == 2) and (top - rates[0]) / rise > min(98, max(48, plan.epochs))
    fact = f"is stepped once per epoch, so its warm-up raises the learning rate by only {rise:.3g} in each"
    return schedule.finding(fact, schedule.step_once_per("step")) if too_slow else None


def _over_too_soon(schedule: _Schedule, plan: _Plan, *, final: bool) -> Finding | None:
    """A rate that has been 0 for long, or near 0 for most of the run, or that has risen again after its end."""
    tick = schedule.tick
    by_steps = schedule.interval == "step"
    planned = tick if final else plan.steps if by_steps else plan.epochs
    if schedule.interval is None or planned == math.inf or schedule.is_a(CyclicLR):
        return None
    length = schedule.length or math.inf
    zero = schedule.zero_since
    low = schedule.low_since
    # Waiting as long again leaves out the schedules that restart. Some let a cosine swing once in each epoch.
    swings = schedule.is_a(CosineAnnealingLR, LambdaLR) and abs(length - plan.steps_in_epoch) > 1
    if zero and zero <= 0.8 * planned and tick >= zero + 2 and (final or tick >= min(2 * zero, length + 2)):
        fact = f"had taken the learning rate to 0 by {schedule.interval} {zero} of the run's {planned:.0f}"
    elif by_steps and low and not zero and not schedule.first_tick and 2 * low + 8 <= tick and 3 * low <= planned:
        fact = f"had taken the learning rate down to 1% of {schedule.peak:.3g} by step {low} of the run's {planned:.0f}"
    elif by_steps and swings and tick >= 2 * length:
        fact = f"is {length} steps long, but the run has {planned:.0f}"
    else:
        return None
    if not by_steps:
        return schedule.finding(fact, "make the schedule as long as the run's number of epochs, and check its factor")
    return schedule.finding(fact, f"if it counts steps, {_WHOLE_RUN}. Otherwise {schedule.step_once_per('epoch')}")


def _unfinished(schedule: _Schedule, plan: _Plan) -> Finding | None:
    """At the end of the run, a schedule that was never stepped, is still in its warm-up or is far from its end."""
    tick = schedule.tick
    if tick == schedule.first_tick and schedule.loops_interval is None and schedule.epoch_rates[1:2] == [schedule.peak]:
        fix = "call scheduler.step(): after each epoch if it counts epochs, or else after optimizer.step()"
        return schedule.finding(f"was not stepped, so the learning rate stayed at {schedule.rate:.3g}", fix)
    if schedule.interval != "step" or schedule.is_a(CyclicLR, MultiStepLR):
        return None
    top = schedule.setting("max_lr") or schedule.setting("initial_lr")
    warming_up = schedule.epoch_rates[0] < schedule.rate == schedule.peak < 0.9 * top != 0.9
    size = f" of its {schedule.length}" if schedule.length else ""
    state = "was still in its warm-up" if warming_up else "was far from its end"
    finding = schedule.finding(f"{state} when the run ended after {tick}{size} steps", _WHOLE_RUN)
    # Early stopping, and a trial, end a run before its schedule.
    if tick >= plan.steps and not plan.shortened and (schedule.length or 0) >= (2 if warming_up else 3) * tick:
        return finding
    return severity.suspect(finding) if warming_up else None


class ScheduleMismatchMonitor(LearningMonitor):
    """Holds each schedule against the length of the run: in the first steps, at each epoch's start, and at the end."""

    title = "learning-rate schedules"
    order = 190
    needs_real_fit = True

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._schedules: list[_Schedule] = []
        self._first_epoch = 0
        self._epochs_begun = 0
        self._batches_in_epoch = math.inf
        self._batch_size = 0

    def on_batch_start(self, step: Step) -> None:
        if not step.training:
            return
        limits = self.run.limits()
        if not step.number:
            self._first_epoch = step.epoch
            self._batches_in_epoch = limits.batches
            self._batch_size = getattr(loader_of(step), "batch_size", None) or 0
            self._schedules = [_Schedule(item) for item in self.run.schedules() if self._can_follow(item)]
            if self._schedules and limits.accumulation_varies:
                why = "the accumulation changes during the run, so its number of steps is not known"
                self.reporter.not_checked("the length of a learning-rate schedule", why)
        epochs_done = step.epoch - self._first_epoch
        if epochs_done and self._batches_in_epoch == math.inf:
            self._batches_in_epoch = step.number
        self._epochs_begun = epochs_done + 1
        plan = self._plan(limits.epochs)
        for item in list(self._schedules):
            self.checked("their rates and intervals, against the run's length")
            item.read(new_epoch=not step.batch_idx)
            if item.interval is None:
                item.measure_interval(step.number / limits.accumulation, epochs_done)
                self._emit(item, _wrong_unit(item, plan))
            if epochs_done == 2:
                self._emit(item, _warm_up_by_epochs(item, plan))
            self._emit(item, _over_too_soon(item, plan, final=False))
            self.run.sample_next |= item.interval != "epoch" and step.number < _FIRST_STEPS

    def on_train_end(self) -> None:
        plan = self._plan(self.run.limits().epochs)
        for item in list(self._schedules):
            item.read(new_epoch=item.interval == "epoch" and item.scheduler.last_epoch > item.tick)
            self._emit(item, _warm_up_by_epochs(item, plan))
            if plan.epochs == math.inf:  # a hand-written loop shows its length only by ending
                self._emit(item, _wrong_unit(item, self._plan(self._epochs_begun)))
            if not self.run.disposable:
                self._emit(item, _over_too_soon(item, plan, final=True) or _unfinished(item, plan))

    def explain(self, error: Exception) -> Finding | None:
        if not (match := re.search(r"Tried to step \d+ times. The specified number .* is (\d+)", text_of(error))):
            return None
        finding = SCHEDULE_MISMATCH.finding(
            f"OneCycleLR is {match[1]} steps long, and was stepped beyond its end after "
            f"{self.run.position().step} optimizer steps",
            f"step it only once for each optimizer step, and {_WHOLE_RUN}. A resumed run keeps the old length",
            severity="error",
            location=source.user_line(source.frames_of(error)),
        )
        return self.reporter.record(finding)

    def _can_follow(self, schedule: Schedule) -> bool:
        """Whether it counts its steps as torch's own do. Several that are stepped by hand may take turns."""
        sharing = sum(other.optimizer is schedule.scheduler.optimizer for other in self.run.schedulers())
        counts = type(vars(schedule.scheduler).get("last_epoch")) is int
        return counts and schedule.frequency == 1 and (sharing == 1 or schedule.interval is not None)

    def _plan(self, epochs: float) -> _Plan:
        limits = self.run.limits()
        steps_in_epoch = math.inf if limits.accumulation_varies else self._batches_in_epoch
        if 0 < steps_in_epoch < math.inf:
            steps_in_epoch = math.ceil(steps_in_epoch / limits.accumulation)
            epochs = min(epochs, limits.steps / steps_in_epoch)
        batches = limits.accumulation * self.run.ranks.world_size
        miscounts = {batches * self._batch_size}
        if self.run.automatic:  # a hand-written loop may step it with each batch
            miscounts |= {batches, limits.accumulation, self.run.ranks.world_size}
        return _Plan(steps_in_epoch, epochs, limits.shortened, miscounts - {1} if limits.whole_epochs else set())

    def _emit(self, schedule: _Schedule, finding: Finding | None) -> None:
        if finding is not None and schedule in self._schedules:
            self._schedules.remove(schedule)
            self.reporter.emit(finding)


def declared_length(scheduler: object) -> int | None:
    """The ticks after which one of torch's or Hugging Face's schedules is over."""
    settings = vars(scheduler)
    length = settings.get("total_steps") or settings.get("T_max")
    if isinstance(scheduler, PolynomialLR):
        length = scheduler.total_iters
    elif isinstance(scheduler, MultiStepLR):
        length = max(scheduler.milestones, default=None)
    elif isinstance(scheduler, LambdaLR) and isinstance(function := scheduler.lr_lambdas[0], partial):
        length = function.keywords.get("num_training_steps")
    elif "_milestones" in settings and (last := declared_length(settings["_schedulers"][-1])):  # a SequentialLR
        length = max(settings["_milestones"], default=0) + last
    is_torchs = type(scheduler).__module__.startswith("torch.")
    return int(length) if is_torchs and isinstance(length, int | float) and 0 < length < math.inf else None
