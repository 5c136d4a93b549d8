"""The events that a check can hear, in the order in which a run has them. loaders/events.py has those of a loader."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any, ClassVar

from torch import Tensor
from torch.optim import Optimizer

from lightning_debugkit.findings import Finding
from lightning_debugkit.run.loaders import Loader
from lightning_debugkit.run.progress import Progress
from lightning_debugkit.run.run import Run
from lightning_debugkit.run.steps import Step


class Events:
    """The events. All but `on_tick` come on the training thread, where no function mode sees a monitor's own calls."""

    def on_start(self) -> None:
        """A call of fit, validate, test or predict has begun. The model may not be built or on its device yet."""

    def on_fit_start(self) -> None:
        """The model is built, and is about to be fitted."""

    def on_loader(self, loader: Loader) -> None:
        """A DataLoader has been prepared. A reloaded one has the name of the one before."""

    def on_train_start(self) -> None:
        """The optimizers exist, and a checkpoint has been restored."""

    def on_train_epoch_start(self) -> None:
        """A training epoch begins."""

    def on_batch_start(self, step: Step) -> None:
        """A batch of any stage is on its device."""

    def around_step(self, step: Step, batch: object) -> AbstractContextManager[Any] | None:
        """The step is about to get this batch. It runs within the context that is returned."""

    def on_step_error(self, step: Step, error: Exception) -> None:
        """An exception has left the step."""

    def after_step(self, step: Step, output: object) -> None:
        """The step has returned. With automatic optimization, backward is still to come."""

    def after_evaluation_step(self, step: Step, output: object) -> None:
        """Follows `after_step`, unless the step trains."""

    def on_loss(self, step: Step, loss: Tensor) -> None:
        """A training loss is about to go into backward. It has no GradScaler's scale in it.

        In a plain loop only ``loss.backward()`` tells of it. It then comes again, with the same loss, for the latest
        steps that have had no backward, since the loop may have added up their losses.
        """

    def after_backward(self, step: Step) -> None:
        """Backward has returned."""

    def before_update(self, step: Step, optimizer: Optimizer) -> None:
        """The optimizer is about to step, after the user's gradient hooks and clipping."""

    def on_batch_end(self, step: Step) -> None:
        """A sampled batch is done, its optimizer step included."""

    def on_evaluation_end(self) -> None:
        """A pass of validation, test or prediction is over."""

    def on_train_epoch_end(self) -> None:
        """A training epoch is over."""

    def on_train_end(self) -> None:
        """Training has finished."""

    def on_fit_end(self) -> None:
        """The fit has ended without an error. This comes also if it had nothing to train."""

    def on_tick(self, progress: Progress) -> None:
        """Every few seconds, on the watchdog's thread. Use only `progress`, the reporter and state kept for this."""

    def summarize(self) -> None:
        """The report is about to be written: give the reporter what was checked and measured so far."""

    def on_fatal(self, finding: Finding, step: Step) -> None:
        """The run is about to stop for a NaN or Inf that a rerun of this step shows."""

    def on_failure(self, error: Exception) -> None:
        """The run has failed, and its report is about to be written."""

    def explain(self, error: Exception) -> Finding | None:
        """The cause of the run's failure, as the reporter has recorded it. Monitors are asked until one knows."""

    def on_end(self) -> None:
        """The run is over, or this monitor is being turned off: undo what it has set up."""


class Monitor(Events):
    """One check of a run. It is made anew for each run, keeps its own state, and overrides the events that it needs.

    If it raises, it is turned off for the run, and the report says so.
    """

    title: ClassVar[str]
    """What it checks, as the report calls that."""
    section: ClassVar[str] = ""
    """The section of the options that turns it on, unless it overrides `is_on`."""
    order: ClassVar[int] = 250
    """Lower numbers hear an event first. A cheap and certain explanation of a failure comes before a rerun."""
    sampled_events: tuple[str, ...] = ()
    """The events of a step that it hears only if `Step.sampled` is set, so that other steps pay nothing for them."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self.reporter = run.reporter

    @classmethod
    def is_on(cls, run: Run) -> bool:
        return bool(getattr(run.config, cls.section))
