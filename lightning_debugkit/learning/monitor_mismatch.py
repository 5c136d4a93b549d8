"""Callbacks and schedulers that monitor a key which is not logged, or that prefer its worse direction."""

from __future__ import annotations

import difflib
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from lightning_debugkit import severity
from lightning_debugkit.codes import Code
from lightning_debugkit.findings import Finding, listed, text_of
from lightning_debugkit.learning.calls import LOSSES, CallMonitor
from lightning_debugkit.learning.losses import LossHistory
from lightning_debugkit.probe.call import Call
from lightning_debugkit.probe.mode import Probe
from lightning_debugkit.run.abilities import Logged, Watcher
from lightning_debugkit.run.run import Run
from lightning_debugkit.run.steps import Stage, Step
from lightning_debugkit.severity import Effect

MONITOR_MISMATCH = Code(
    "monitor-mismatch",
    detects="EarlyStopping, ModelCheckpoint or a plateau scheduler that monitors a key that is not logged, or whose "
    "mode prefers the first value although the loss has fallen since. It is an error if Lightning raises because of "
    "the key. Also a ModelCheckpoint that has written no file when the run ends.",
    matters="The run keeps its worst checkpoint, stops while it improves, or fails at the end of the first epoch.",
    example='ModelCheckpoint(monitor="val_acc")  # the default mode is "min"',
    fix='monitor a key that is logged, with mode="max" for a score and mode="min" for a loss',
    searches=(
        "Early stopping conditioned on metric",
        "ReduceLROnPlateau conditioned on metric",
        "could not find the monitored key",
    ),
)

_MAX_READINGS = 8


def not_logged(watcher: Watcher, keys: Sequence[str]) -> Finding:
    message = f"{watcher.name} monitors '{watcher.key}', which has not been logged"
    fix = f'call self.log("{watcher.key}", ...) in a step that runs'
    for near in difflib.get_close_matches(watcher.key, keys, n=1):
        message += f"; the nearest key is '{near}'"
        fix = f'set monitor="{near}", or {fix}'
    return MONITOR_MISMATCH.finding(message, fix, notes=[f"logged keys: {listed(keys) or 'none'}"], subject=watcher.key)


class _Reading(NamedTuple):
    """A monitored value, and the loss at that time."""

    loss: float
    value: float


@dataclass(eq=False)
class _Monitored:
    """A watcher, and the values that its key has had."""

    watcher: Watcher
    readings: list[_Reading] = field(default_factory=list)
    last_value: object = None

    def worsening(self, earlier: _Reading, later: _Reading) -> float:
        """By what share the later value is worse, as the watcher sees it."""
        change = (later.value - earlier.value) / (max(abs(earlier.value), abs(later.value)) or 1)
        return change if self.watcher.mode == "min" else -change

    def prefers_the_first(self, readings: Sequence[_Reading], by: float) -> bool:
        """Whether the loss has fallen, while each later value is worse than the first, and the last by this share."""
        first, *later = readings
        worse_by = [self.worsening(first, reading) for reading in later]
        fell = first.loss - later[-1].loss > max(by, 0.1) * abs(first.loss)
        return fell and min(worse_by) > 0 and worse_by[-1] > by

    def wrong_direction(self, first: _Reading, *, certain: bool) -> Finding:
        name, key, mode, _ = self.watcher
        last = self.readings[-1]
        other = "max" if mode == "min" else "min"
        fix = f'pass mode="{other}" to {name}'
        return MONITOR_MISMATCH.finding(
            f"{name} {mode}imises '{key}', which went from {first.value:.3g} to {last.value:.3g} while the loss fell "
            f"from {first.loss:.3g} to {last.loss:.3g}",
            fix if certain else f"unless the model is overfitting, {fix}",
            severity=None if certain else "note",
            subject=key,
        )


class MonitorMismatchMonitor(CallMonitor):
    """Holds the monitored keys against the logged ones, and sees how each value moves with the loss."""

    title = "monitored keys"
    order = 265  # after the loss history has been brought up to date
    operations = LOSSES
    follows_evaluation = True

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._open: list[_Monitored] = []
        self._losses = run.shared(LossHistory)
        self._validated = False
        self._loss_key: str | None = None
        """The key under which validation logs the result of one of torch's losses."""
        self._shares: set[str] = set()
        """The keys whose value is a share of the batch's samples, as an accuracy's is."""
        self._untrained: dict[str, float] = {}
        """The values of the sanity check."""

    @classmethod
    def is_on(cls, run: Run) -> bool:
        return super().is_on(run) and run.fitting

    def begin(self, step: Step, probe: Probe) -> None:
        self._batch_size = probe.observation.batch_size or 0
        self._step_losses: list[float] = []

    def inspect(self, call: Call) -> None:
        if not call.context.step.training and len(self._step_losses) < 8:
            self._step_losses.append(call.result.real.float().mean().item())

    def conclude(self, step: Step) -> None:
        if step.training or self.followed[Stage.VALIDATE] > 1:
            return
        for key, value in self.run.logs.validation_means().items():
            samples = value * self._batch_size
            if any(math.isclose(value, loss, rel_tol=1e-5) for loss in self._step_losses):
                self._loss_key = self._loss_key or key
            elif 0 <= value <= 100 and abs(samples - round(samples)) < 1e-4:
                self._shares.add(key)

    def on_evaluation_end(self) -> None:
        if self.run.position().stage is Stage.SANITY_CHECK:
            self._untrained = self.run.logs.validation_means()
        else:
            self._validated = True

    def on_train_start(self) -> None:
        if not self.run.trial:
            self._open = [_Monitored(watcher) for watcher in self.run.logs.watchers()]

    def on_batch_end(self, step: Step) -> None:
        if self._open and step.training and step.number and (self._validated or not step.batch_idx):
            self._compare_with_loss(final=False)

    def on_train_end(self) -> None:
        self._compare_with_loss(final=True)
        every = self.run.validates_every
        epochs = self.run.position().epoch
        # A short trial may end before the epoch in which a key is first logged.
        all_has_run = epochs > 0 and (self._validated or not every) and not self.run.disposable
        certain = epochs > max(1, every) or not self.run.limits().shortened
        for item in self._open:
            if item.watcher.key not in ("epoch", "step") and all_has_run:
                finding = not_logged(item.watcher, list(self.run.logs.logged()))
                self.emit_once(finding if certain else severity.as_note(finding))

    def explain(self, error: Exception) -> Finding | None:
        for watcher in self.run.logs.watchers():
            if re.search(rf"(conditioned on metric `?|\(monitor='){re.escape(watcher.key)}[` ']", text_of(error)):
                finding = not_logged(watcher, [key for key in self.run.logs.logged() if key != watcher.key])
                if self.run.position().epoch + 1 < (every := self.run.validates_every):
                    finding.message += f"; validation has not run yet, since check_val_every_n_epoch is {every}"
                    sooner = f'set check_val_every_n_epoch=1, or give a scheduler "frequency": {every}'
                    finding.fix = f"if validation logs it, {sooner}; otherwise {finding.fix}"
                return self.reporter.record(finding, effect=Effect.FATAL)
        return None

    def _compare_with_loss(self, *, final: bool) -> None:
        logged = self.run.logs.logged()
        for item in [item for item in self._open if item.watcher.key in logged]:
            self._read(item, logged)
            first = self._preferred_start(item, final=final) if item.watcher.mode else None
            # A validation loss that rises while the training loss falls is rightly minimised.
            is_no_loss = self._loss_key is not None or item.watcher.key in self._shares
            certain = first is not None and is_no_loss and logged[item.watcher.key].in_validation
            if certain or final or len(item.readings) == _MAX_READINGS:
                self._open.remove(item)
                self.emit_once(first and item.wrong_direction(first, certain=certain))

    def _read(self, item: _Monitored, logged: dict[str, Logged]) -> None:
        in_validation, _, value = logged[item.watcher.key]
        if not isinstance(value, Tensor) or value.numel() != 1 or value is item.last_value:
            return
        item.last_value = value
        self._losses.read()
        if in_validation and self._loss_key in logged and isinstance(loss := logged[self._loss_key].value, Tensor):
            item.readings.append(_Reading(float(loss), float(value)))
        elif self._losses.count:
            item.readings.append(_Reading(self._losses.end, float(value)))

    def _preferred_start(self, item: _Monitored, *, final: bool) -> _Reading | None:
        """The reading of an early model that the watcher prefers to all later ones, if there is such."""
        readings = item.readings
        if len(readings) >= 3 and item.prefers_the_first(readings, by=0.02):
            return readings[0]
        if len(readings) < (2 if final else 3) or item.watcher.key not in self._untrained or not self._losses.count:
            return None
        # A score may be at its best from the first validation on. The sanity check's few batches are a rough guide,
        # so they count only for a large change, and only if the validations do not contradict it.
        start = _Reading(
            self._untrained.get(self._loss_key or "", self._losses.start), self._untrained[item.watcher.key]
        )
        contradicted = item.worsening(readings[0], readings[-1]) < -0.03
        return start if not contradicted and item.prefers_the_first([start, *readings], by=0.25) else None
