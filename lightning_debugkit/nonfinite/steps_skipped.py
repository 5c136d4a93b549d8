"""Dropping an update for ``action: skip``: its gradients, and what its batches did to buffers and logged values."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

from torch.optim import Optimizer

from lightning_debugkit.codes import Code
from lightning_debugkit.findings import Finding
from lightning_debugkit.nonfinite import inputs
from lightning_debugkit.rerun.isolation import SavedBuffers
from lightning_debugkit.run.run import Run
from lightning_debugkit.run.samples import keys_by_part
from lightning_debugkit.run.steps import Step

STEPS_SKIPPED = Code(
    "steps-skipped",
    detects="With `nonfinite.action: skip`, more than 3% of the optimizer steps, and at least five, were dropped.",
    matters="The good samples of those batches are lost too, so the model has seen less data than the logs say.",
    example="one sample in twenty holds a NaN, and a batch has 32",
    fix="fix the cause that the other warning names; bad_samples.csv lists the samples that are known to cause it",
)

_PART = "taking a skipped step back"


def drop_gradients(optimizer: Optimizer, *, still_scaled: bool) -> None:
    """Make the coming step of an optimizer change nothing."""
    for group in optimizer.param_groups:
        for weight in group["params"]:
            if not still_scaled:
                weight.grad = None  # zeros would still move the weights, by momentum and decay
            elif weight.grad is not None:  # the GradScaler has yet to look at these, and then skips the step
                weight.grad.fill_(math.inf)


class Rollback:
    """The buffers and the logged totals as they were before the first batch of the coming update."""

    def __init__(self, run: Run) -> None:
        self.buffers: SavedBuffers | None = None
        self._run = run
        self._restore_logged: Callable[[], None] = lambda: None
        self.cancel: Callable[[], None] = lambda: None

    def save(self, *, buffers: bool = True) -> None:
        if buffers:
            self.buffers = None  # frees the old copy before the new one is made
            self.buffers = self._run.barrier.call(_PART, SavedBuffers, self._run.module)
        self._restore_logged = self._run.barrier.call(_PART, self._run.logs.save_totals) or self._restore_logged

    def undo(self, *, buffers: bool) -> None:
        """Go back now, and again at the end of the batch, since its later code may log the loss or fill a queue."""

        def go_back() -> None:
            if buffers and self.buffers is not None:
                self._run.barrier.call(_PART, self.buffers.undo_step)
            self._run.barrier.call(_PART, self._restore_logged)

        go_back()
        self.cancel()
        self.cancel = self._run.barrier.call(_PART, self._run.after_this_batch, go_back) or self.cancel


class SkippedSteps:
    """The count of the dropped updates, and the samples that were to blame."""

    def __init__(self, run: Run) -> None:
        self.count = 0
        self._run = run
        self._by_field: dict[str | None, Finding] = {}
        """The findings for the fields of the batch whose NaN is known to spoil a step."""
        self._warning: Finding | None = None

    def known_cause(self, steps: list[Step]) -> Finding | None:
        """The earlier finding for a field that is bad in one of these batches too. They need no rerun."""
        fields = (finding.field for step in steps for finding in inputs.bad_fields(step)) if self._by_field else ()
        return next(filter(None, map(self._by_field.get, fields)), None)

    def add(self, finding: Finding, step: Step | None, steps: list[Step]) -> None:
        """Count a dropped update. ``step`` is the one that the finding was made for, unless that was an earlier one."""
        self.count += 1
        found = []
        if finding.bad_field is not None:
            self._by_field[finding.field] = finding
        elif step is not None:
            found += self._list_samples(step, finding)
        for batch in steps if self._by_field else ():
            for bad in inputs.bad_fields(batch):
                if bad.field in self._by_field:
                    found += self._list_samples(batch, replace(bad, message=f"{bad.field} holds NaN or Inf"))
        reporter = self._run.reporter
        reporter.collector.count_skipped(finding, [key for key in found if isinstance(key, int)])
        if reporter.bad_samples.due:
            reporter.bad_samples.save()

    def report(self, updates: int) -> None:
        """Warn of a large share. The warning is withdrawn if later epochs make the share small."""
        reporter = self._run.reporter
        earlier = self._warning
        if self.count >= 5 and self.count > 0.03 * updates:
            message = (
                f"{self.count} of {updates} optimizer steps ({self.count / updates:.0%}) were dropped for NaN or Inf"
            )
            self._warning = STEPS_SKIPPED.finding(message, skipped_steps=self.count, steps=updates)
            (reporter.revise if earlier else reporter.record)(self._warning)
        elif earlier:
            self._warning = None
            reporter.collector.withdraw(earlier)

    def _list_samples(self, step: Step, finding: Finding) -> list[object]:
        """Put the finding's rows into bad_samples.csv. Returns their keys."""
        found = []
        for part, keys in keys_by_part(step, finding.rows):
            if loader := self._run.loaders.find(part.loader):
                for key in keys:
                    self._run.reporter.bad_samples.add(loader.name, loader.loader.dataset, key, finding)
            found += keys
        return found
