"""NaN on its way into an operation that fails on it, such as ``multinomial``."""

from __future__ import annotations

import math
from contextlib import ExitStack
from typing import NoReturn

from torch import Tensor

from lightning_debugkit.findings import Finding
from lightning_debugkit.nonfinite import diagnosis
from lightning_debugkit.nonfinite.diagnosis import BadStep
from lightning_debugkit.probe import float_guard
from lightning_debugkit.run import reductions
from lightning_debugkit.run.events import Monitor
from lightning_debugkit.run.run import Run
from lightning_debugkit.run.steps import Phase, Step
from lightning_debugkit.severity import Effect


class Marks:
    """The float guard's marks that wait for a read, by step. Whoever takes some must read them."""

    def __init__(self) -> None:
        self.waiting: dict[Step, list[Tensor]] = {}

    def take_all(self) -> list[Tensor]:
        taken, self.waiting = self.waiting, {}
        return [mark for marks in taken.values() for mark in marks]


def stop_for_operand(run: Run, step: Step) -> NoReturn:
    """Raise for a step that has gone on with a harmless value in the place of a NaN."""
    bad = BadStep(step, [step], math.nan)
    finding, _ = diagnosis.diagnose(run, bad, diagnosis.without_rerun(run, bad), Effect.FATAL)
    run.reporter.stop(run.reporter.record_fatal(diagnosis.into_dataset(run, finding, step), step))


class AssertingKernelsMonitor(Monitor):
    """Installs the float guard, and reads the marks that no other check reads. So no swapped NaN goes unnoticed."""

    title = "NaN in operations that assert"
    order = 140

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self.sampled_events = ("on_batch_start",) if run.guards_floats else ("on_batch_start", "after_step")
        self._marks = run.shared(Marks)
        self._guard: ExitStack | None = None
        run.shared(float_guard.NanSearch).origin = self._origin

    @classmethod
    def is_on(cls, run: Run) -> bool:
        return bool(run.config.nonfinite or run.config.replay)

    def on_batch_start(self, step: Step) -> None:
        if self._guard is None and self.run.guards_floats:
            self._guard = ExitStack()
            self._guard.enter_context(float_guard.guarding(self._marks_of_step))

    def after_step(self, step: Step, output: object) -> None:
        if self._marks.waiting and (self.run.barrier.failed or not self.run.config.nonfinite):
            self._read()

    def on_train_end(self) -> None:
        self._read()

    def on_end(self) -> None:
        if self._guard is not None:
            self._guard.close()

    def _marks_of_step(self) -> list[Tensor] | None:
        step = self.run.current_step
        if step is None or step.phase not in (Phase.STEP, Phase.LOOP) or self.run.paused:
            return None
        return self._marks.waiting.setdefault(step, [])

    def _read(self) -> None:
        while self._marks.waiting:
            step, marks = self._marks.waiting.popitem()
            if not math.isfinite(sum(reductions.read(marks))):
                stop_for_operand(self.run, step)

    def _origin(self, step: Step) -> Finding | None:
        finding = diagnosis.trace(self.run, [step]).finding
        if finding is None or not finding.code.startswith(("nonfinite-", "fp16-")):  # the failed call's own rule
            return None
        finding = diagnosis.into_dataset(self.run, diagnosis.prefer_divergence(self.run, finding), step)
        return self.reporter.record_fatal(finding, step)
