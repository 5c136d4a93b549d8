"""Reruns of a failed step: one for the evidence, and more to test a cause or to try a fix."""

from __future__ import annotations

import time
from collections.abc import Iterable
from dataclasses import replace

from torch import Tensor

from lightning_debugkit.errors.autograd_log import AutogradLog
from lightning_debugkit.errors.line import Cause, FailingLine
from lightning_debugkit.errors.trail import Edit, Trail
from lightning_debugkit.findings import DebugKitError, Location
from lightning_debugkit.rerun.rerun import Outcome, rerun
from lightning_debugkit.rerun.target import RerunTarget
from lightning_debugkit.run.exceptions import may_be_late
from lightning_debugkit.run.steps import Step

_SECONDS = 3.0
_RERUNS = 12
"""Fixes are tried for `_SECONDS` or, for a slow step, for the time of this many reruns."""
_MAX_FIXES = 3


class Reruns:
    """A failed step that has been rerun under a `Trail`. All its reruns together keep to the target's timeout."""

    def __init__(self, target: RerunTarget, step: Step, *, try_fixes: bool) -> None:
        started = time.monotonic()
        self.step = step
        self._target = target
        self._deadline = started + target.timeout
        self.trail = Trail()
        self.error = self._rerun(step, self.trail).error
        now = time.monotonic()
        self._tries_until = now + max(_SECONDS, _RERUNS * (now - started)) if try_fixes else now

    def runs_on(self, batch: object) -> bool:
        return self._rerun(replace(self.step, batch=batch, arrived=None, sources=[])).clean

    def forward_line(self) -> Location | None:
        """The line of the operation whose backward fails."""
        if (seconds := self._deadline - time.monotonic()) <= 0:
            return None
        log = AutogradLog(replace(self._target, timeout=seconds), self.step)
        return next(iter(log.running), None)

    def with_tried_fix(self, line: FailingLine, cause: Cause | None, candidates: Iterable[Edit]) -> Cause | None:
        """The cause with the edits that mend the step as its fix, if any does."""
        working: list[Edit] = []
        for edit in candidates:
            if time.monotonic() >= self._tries_until or len(working) == _MAX_FIXES:
                break
            trail = Trail(edit)
            outcome = self._rerun(self.step, trail)
            if trail.edited and self._is_mended(outcome, line):
                working.append(edit)
            elif trail.edited and cause and cause.edit:
                cause = replace(cause, fix=f"make `{edit.operands[0]}` the one tensor that is needed, where it is made")
        if not working:
            return cause
        fixes = "; or ".join(map(str, working))
        tried = "each was tried" if len(working) > 1 else "tried"
        result = "the model's call then runs" if self._target.left_out else "the step then runs"
        if self.step.training and not self._target.left_out:
            result += " with a finite loss"
        return Cause(f"{fixes} ({tried}: {result})", cause.because if cause else None, tried=True)

    def _rerun(self, step: Step, trail: Trail | None = None) -> Outcome:
        if (seconds := self._deadline - time.monotonic()) <= 0:
            return Outcome(gave_up="no time is left")
        outcome = rerun(replace(self._target, timeout=seconds), step, watcher=trail)
        if trail and trail.fault:
            self._target.barrier.caught("following a rerun's values", trail.fault)
        if outcome.error and may_be_late(outcome.error):  # the device may be lost
            self._deadline = 0
        return outcome

    def _is_mended(self, outcome: Outcome, line: FailingLine) -> bool:
        """Whether the step has run, and no rule objects to the edited line or to a broadcast that follows from it."""
        if not outcome.clean or outcome.probe is None:
            return False
        needs_loss = self.step.training and self._target.automatic
        if needs_loss and not isinstance(outcome.probe.observation.loss, Tensor):
            return False
        try:
            outcome.probe.rules.finish()
        except DebugKitError:
            return False
        objections = outcome.probe.rules.findings
        return not any(item.code == "silent-broadcast" or item.location == line.location for item in objections)
