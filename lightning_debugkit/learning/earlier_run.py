"""Finding the report of the run that saved a checkpoint. Only their times and steps connect the two."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from lightning_debugkit.report import store
from lightning_debugkit.report.collector import Collector
from lightning_debugkit.report.model import Report

_MAX_REPORTS = 32
_SECONDS_AFTER_END = 60


def report_behind(checkpoint: str, step: int, own: Collector) -> Report | None:
    """The report of the one run that was going on when this file was written, or had just ended."""
    reports = []
    with suppress(OSError):  # the checkpoint may be remote
        saved_at = Path(checkpoint).stat().st_mtime
        written = {folder: store.last_written(folder) for folder in _folders(Path(checkpoint).absolute(), own.home)}
        near = [folder for folder in written if written[folder] > saved_at - _SECONDS_AFTER_END]
        nearest = sorted(near, key=lambda folder: abs(written[folder] - saved_at))[:_MAX_REPORTS]
        for folder in sorted(nearest, key=written.__getitem__):
            with suppress(ValueError, IndexError):  # a damaged report, or one with no steps
                report = store.load(folder)
                started = time.mktime(time.strptime(str(report.run_id).rpartition("-")[0], "%Y%m%d-%H%M%S"))
                was_running = written[folder] >= saved_at
                if report.run_id != own.run_id and started <= saved_at and _has_reached(report, step, was_running):
                    reports.append((was_running, report))
    running = [report for was_running, report in reports if was_running]
    if running:
        return running[0] if len(running) == 1 else None
    return reports[-1][1] if reports else None


def _has_reached(report: Report, step: int, was_running: bool) -> bool:
    """A run that has finished can only have been saved at its last step. A killed one's report lags behind."""
    if report.status == "finished" and not was_running:
        return report.ranks[0].get("step") == step
    return report.trend[0][0] < step


def _folders(checkpoint: Path, home: Path) -> Iterator[Path]:
    """The reports beside the checkpoint's folder, beside this run's, and in the logger's other versions."""
    folders = {*home.glob("previous/*"), *checkpoint.parent.glob("debugkit/*")}
    folders |= {*checkpoint.parent.parent.glob("debugkit/*")}
    if home.parent.name == "debugkit":
        folders |= {*home.parent.glob("*"), *home.parent.parent.parent.glob("version_*/debugkit/*")}
    return (folder for folder in set(map(Path.resolve, folders)) if store.rank_numbers(folder))
