"""Explaining the exceptions of a check's real steps, and ``fit-failed`` for those that nothing else explains."""

from __future__ import annotations

import traceback
from contextlib import suppress

from lightning_debugkit import source
from lightning_debugkit.codes import Code
from lightning_debugkit.environment.ranks_out_of_step import rank_lost
from lightning_debugkit.findings import DebugKitError, Finding, Location, first_line
from lightning_debugkit.options import ConfigError
from lightning_debugkit.preflight.guard import GUARD
from lightning_debugkit.run import exceptions
from lightning_debugkit.run.dispatcher import Dispatcher
from lightning_debugkit.run.failure import examine_device
from lightning_debugkit.run.quoting import headline
from lightning_debugkit.run.run import Run

FIT_FAILED = Code(
    "fit-failed",
    "error",
    detects="Only under `check`: an exception in a hook, in `setup` or in `configure_optimizers` that no other code "
    "explains. It is a warning where the shortened epochs may be the cause.",
    matters="`fit` would end with the same exception, perhaps only after its first epoch.",
    example="def on_validation_epoch_end(self): self.log('acc', self.acuracy.compute())",
    fix="correct this line; the traceback is in report.json",
)

_CERTAIN = (NameError, AttributeError, TypeError, ImportError, OSError)
_SYMPTOMS = frozenset({"no-update", "monitor-mismatch", "metric-misuse", "not-optimized", "unused-parameters"})
"""What is bound to be found when steps are missing."""
_OUR_MODULES = ("lightning_debugkit.preflight.", "lightning_debugkit.adapters.lightning.check.")
_CALLING_THE_USER = (".guard", ".scratch", ".hooks", ".batches")


class StepErrors:
    """The exceptions of one check."""

    def __init__(self, run: Run, events: Dispatcher) -> None:
        self.latest: Exception | None = None
        self.excused: str | None = None
        """The first error that the check itself may have caused, in words."""
        self._run = run
        self._events = events
        self._ignored = run.reporter.ignored

    def expect_symptoms(self) -> None:
        """Ignore the findings that follow from steps which have not run."""
        self._run.reporter.ignored = self._ignored = self._ignored | _SYMPTOMS

    def expect_symptoms_for_now(self, expected: bool) -> None:
        self._run.reporter.ignored = self._ignored | _SYMPTOMS if expected else self._ignored

    def explain(self, error: Exception, *, missed: str | None = None, cut_short: bool = False) -> None:
        """Record the cause of an error.

        Args:
            error: The error.
            missed: A hook that was due and has not run in full, although later code may rely on it.
            cut_short: Whether the error has come after an epoch that had fewer batches than in training.
        """
        run = self._run
        reporter = run.reporter
        if isinstance(error, ConfigError):
            raise error
        self.latest = error
        examine_device(run, error)
        findings = [link.finding for link in exceptions.chain(error) if isinstance(link, DebugKitError)]
        if findings:
            if findings[0].rank is None:  # or else it is recorded
                reporter.record(findings[0], run.current_step)
        elif run.ranks.world_size > 1 and exceptions.is_peer_lost(error):
            reporter.record(rank_lost(first_line(error)[:300]))
        elif GUARD.caused(error):
            self._excuse(error, "a write that was held back")
        elif missed:
            self._excuse(error, f"leaving out {missed}")
        elif _is_ours(error):
            run.barrier.caught("the check", error)
        else:
            location = source.user_line(source.frames_of(error))
            is_doubtful = cut_short and not isinstance(error, _CERTAIN)
            if (is_doubtful and location) or not self._has_known_cause(error):
                reporter.record(self._fit_failed(error, location, is_doubtful), run.current_step)

    def _fit_failed(self, error: Exception, location: Location | None, is_doubtful: bool) -> Finding:
        text = headline(error, self._run.config.show_samples)
        return FIT_FAILED.finding(
            f"a hook failed with {text}" if is_doubtful else f"fit would fail with {text}",
            "" if location else "see the message; the traceback is in report.json",
            severity="warning" if is_doubtful else None,
            location=location,
            notes=["check runs only a few batches of each pass, which may be the cause"] if is_doubtful else [],
            traceback="".join(traceback.format_tb(error.__traceback__))[-3000:] + text,
        )

    def _has_known_cause(self, error: Exception) -> bool:
        with suppress(DebugKitError):
            finding = self._events.explain(error)
            return finding is not None and finding.code != "not-reproduced"
        return False

    def _excuse(self, error: Exception, cause: str) -> None:
        what = type(error).__name__
        if line := source.user_line(source.frames_of(error)):
            what += f" at {line}"
        self.excused = self.excused or f"{what} may come from {cause}"
        self.expect_symptoms()


def _is_ours(error: Exception) -> bool:
    innermost, _ = next(iter(source.frames_of(error)))
    module = str(innermost.f_globals.get("__name__"))
    return module.startswith(_OUR_MODULES) and not module.endswith(_CALLING_THE_USER)
