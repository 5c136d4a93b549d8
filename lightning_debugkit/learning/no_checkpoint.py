"""A step counter that does not count the steps, and checkpoint callbacks that write no file."""

from __future__ import annotations

import math

from lightning_debugkit.learning.base import LearningMonitor, parameters_of
from lightning_debugkit.learning.monitor_mismatch import MONITOR_MISMATCH
from lightning_debugkit.learning.no_update import NO_UPDATE
from lightning_debugkit.run.run import Run
from lightning_debugkit.run.sketches import WeightSample
from lightning_debugkit.run.steps import Step


class NoCheckpointMonitor(LearningMonitor):
    """Holds the weights against ``global_step`` after the first epoch, and at the end looks for a saved file."""

    title = "global_step and saved checkpoints"
    order = 195
    needs_real_fit = True

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._first_step = 0
        self._weights = WeightSample()

    def on_train_start(self) -> None:
        self._first_step = self.run.position().step
        if self.run.checkpoints.enabled or self.run.limits().steps < math.inf:
            self.checked("what was set up, against what happened")
            if not self.run.automatic and not self.run.sharded:
                self._weights = WeightSample(parameters_of(self.run.optimizers))

    def on_batch_start(self, step: Step) -> None:
        if step.training and (step.number >= 1024 or (step.number >= 4 and not step.batch_idx)):
            self.on_train_end()

    def on_train_end(self) -> None:
        if self._weights and self.run.position().step == self._first_step and not self._weights.unchanged():
            effect = "ModelCheckpoint saves nothing" if self.run.checkpoints.enabled else "max_steps is never reached"
            finding = NO_UPDATE.finding(
                f"global_step is still {self._first_step} although the weights have changed, so {effect}: Lightning "
                "counts only the step() calls of its own optimizer wrappers",
                "step the optimizer that self.optimizers() returns, without use_pl_optimizer=False or .optimizer",
                subject="global_step",
            )
            self.reporter.emit(finding)
        self._weights = WeightSample()

    def on_fit_end(self) -> None:
        """The checkpoint callbacks hear of the end of training after DebugKit does."""
        _, epochs, steps = self.run.position()
        savers = self.run.checkpoints.savers()
        missing_key = MONITOR_MISMATCH.name in self.reporter.collector.alarms()
        idle = next((saver for saver in savers if not saver.saved), None)
        if idle is None or missing_key or steps == self._first_step or self.run.disposable:
            return
        intervals = {
            "every_n_train_steps": (idle.every_steps, steps),
            "every_n_epochs": (idle.every_epochs, epochs),
            "check_val_every_n_epoch": (self.run.validates_every, epochs),
        }
        too_long = [f"lower {name} from {value} to {most}" for name, (value, most) in intervals.items() if value > most]
        finding = MONITOR_MISMATCH.finding(
            f"a ModelCheckpoint wrote no file in {steps} optimizer steps and {epochs} epochs",
            f"{too_long[0] if too_long else 'check its interval'}, or call trainer.save_checkpoint after fit",
            severity="note" if self.run.limits().shortened or any(saver.saved for saver in savers) else None,
            subject="no checkpoint",
        )
        self.reporter.emit(finding)
