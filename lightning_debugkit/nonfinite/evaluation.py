"""NaN and Inf in the losses that validation and test steps return, and in the values that they log."""

from __future__ import annotations

import math
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

from torch import Tensor

from lightning_debugkit.compat import is_recording
from lightning_debugkit.findings import Finding
from lightning_debugkit.nonfinite import codes, diagnosis
from lightning_debugkit.nonfinite.actions import Damage
from lightning_debugkit.nonfinite.asserting_kernels import Marks, stop_for_operand
from lightning_debugkit.nonfinite.diagnosis import BadStep
from lightning_debugkit.nonfinite.inputs import LabelFields
from lightning_debugkit.nonfinite.state import InitialWeights
from lightning_debugkit.run import reductions
from lightning_debugkit.run.events import Monitor
from lightning_debugkit.run.inventory import weights_of
from lightning_debugkit.run.run import Run
from lightning_debugkit.run.steps import Stage, Step, loss_of
from lightning_debugkit.severity import Effect, as_note

_READ_EVERY = 4
"""On an accelerator the values of this many batches are read together."""


class _Unread(NamedTuple):
    """The numbers of one step, still on their device."""

    step: Step
    values: dict[str | None, Tensor]
    """By the key that they were logged under. The returned loss has none."""
    marks: list[Tensor]


class NonFiniteEvaluationMonitor(Monitor):
    """Warns of a non-finite loss.

    A correct program may log a NaN, such as the precision of a model that predicts no positives yet. So a logged one
    is a note, unless its cause shows, a callback acts on it, or the run's last evaluation has it.
    """

    title = "NaN and Inf (evaluation)"
    section = "nonfinite"
    order = 135
    sampled_events = ("on_batch_start",)

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._count = 0
        self._unread: list[_Unread] = []
        self._spoiled: set[tuple[int, str | None]] = set()
        """The logged values, each with its loader, whose running sum stays NaN for the rest of the pass."""
        self._warning: Finding | None = None
        self._note: tuple[Finding, Step] | None = None
        self._note_of_last_pass: tuple[Finding, Step] | None = None

    def on_batch_start(self, step: Step) -> None:
        self.run.history.keep_at_least(_READ_EVERY if self.run.on_accelerator else 1)

    def after_evaluation_step(self, step: Step, output: object) -> None:
        run = self.run
        if run.on_accelerator and is_recording():
            return
        if step.label_fields:
            run.shared(LabelFields).learn(step)
        values: dict[str | None, Tensor] = {}
        if step.stage is not Stage.PREDICT and run.shared(Damage).finding is None:
            if (loss := loss_of(output)) is not None:
                values[None] = loss.detach().sum()  # a copy, since a CUDA graph reuses its outputs
            values.update((key, value.detach().reshape(())) for key, value in run.logs.step_values())
        self._count += bool(values)
        marks = run.shared(Marks).waiting.pop(step, [])
        if values or marks:
            self._unread.append(_Unread(step, values, marks))
        if len(self._unread) >= (_READ_EVERY if run.on_accelerator and not step.on_device else 1):
            self._read()

    def on_evaluation_end(self) -> None:
        self._read()
        self._note_of_last_pass = self._note
        self._spoiled.clear()
        self._warning = self._note = None

    def on_train_end(self) -> None:
        if self._note_of_last_pass is not None and self._note_of_last_pass[1].stage is not Stage.SANITY_CHECK:
            self.reporter.emit(*self._note_of_last_pass, Effect.SURVIVED)

    def summarize(self) -> None:
        if self._count:
            self.reporter.checked(self.title, f"the loss and the logged values of {self._count} batches")

    def _read(self) -> None:
        unread, self._unread = self._unread, []
        numbers = iter(reductions.read([item for _, values, marks in unread for item in (*values.values(), *marks)]))
        for step, values, marks in unread:
            step.checked = True
            read = {key: next(numbers) for key in values}
            if not math.isfinite(sum(islice(numbers, len(marks)))):
                stop_for_operand(self.run, step)
            bad = [
                key for key in read if not math.isfinite(read[key]) and (step.dataloader_idx, key) not in self._spoiled
            ]
            self._spoiled.update((step.dataloader_idx, key) for key in bad if key is not None)
            if bad and self._warning is not None:
                self.reporter.collector.count_again(self._warning)
            elif bad:
                key = next(filter(self._is_acted_on, bad), bad[0])
                self.run.barrier.call(diagnosis.PART, self._report, step, key, read[key])

    def _report(self, step: Step, key: str | None, value: float) -> None:
        run = self.run
        bad = BadStep(step, [step], value)
        cause = self._bad_weights() or diagnosis.look(run, bad)
        seen = diagnosis.prefer_divergence(run, cause) if cause else diagnosis.unexplained(run, bad)
        if key is not None and seen.code == codes.NONFINITE_FORWARD.name:
            seen.message = f"the value logged as {key!r} is {codes.value_name(value)}"
        is_certain = cause is not None or self._is_acted_on(key) or not run.fitting
        if is_certain or diagnosis.may_rerun(run):
            finding, _ = diagnosis.diagnose(run, bad, seen, Effect.SURVIVED)
        else:
            finding = diagnosis.left_untraced(run, seen)
        if finding.tensors and (step.stage is Stage.SANITY_CHECK or not run.fitting):  # no update is to blame
            finding = InitialWeights(run.module).blame(finding)
        finding = replace(finding, subject="evaluation")
        if is_certain:
            self._warning = finding
            self.reporter.emit(finding, step, Effect.SURVIVED)
        else:
            self._note = self._note or (finding, step)
            self.reporter.record(as_note(finding), step)

    def _is_acted_on(self, key: str | None) -> bool:
        """Whether it is the loss, or early stopping, a checkpoint or a scheduler watches it."""
        watched = {watcher.key.partition("/dataloader_idx_")[0] for watcher in self.run.logs.watchers()}
        return key is None or key in watched or f"{key}_epoch" in watched

    def _bad_weights(self) -> Finding | None:
        learned = [*weights_of(self.run.module), *reductions.Buffers(self.run.module).statistics()]
        names = [name for name, tensor in learned if reductions.worst_value(tensor) == reductions.NAN]
        return codes.bad_state(names, "update") if names else None
