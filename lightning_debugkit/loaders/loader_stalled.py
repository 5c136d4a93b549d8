"""Loaders that hang."""

from __future__ import annotations

import sys
import threading
import time
from dataclasses import replace
from typing import Any

from lightning_debugkit.codes import Code
from lightning_debugkit.findings import Finding, Location, text_of
from lightning_debugkit.loaders.events import LoaderMonitor, at_next_batch
from lightning_debugkit.loaders.tracked import LoaderPass
from lightning_debugkit.loaders.worker_status import IDLE, whereabouts
from lightning_debugkit.run.progress import Progress
from lightning_debugkit.run.run import Run
from lightning_debugkit.run.samples import name_samples
from lightning_debugkit.severity import Effect

LOADER_STALLED = Code(
    "loader-stalled",
    detects="No batch for `workers.stall_seconds`: the worker, its sample, and the line it is stuck on.",
    matters="The run hangs with no error.",
    example="def __getitem__(self, i): return requests.get(url)  # no timeout",
    fix="give the call on that line a timeout, or drop the sample",
    searches=("DataLoader hangs", "DataLoader timed out after"),
)

_IMPORT_SECONDS = 60.0


def has_stalled(current: LoaderPass, seconds: float) -> bool:
    """Whether the loop has waited this long. Workers that are importing the script get a minute more."""
    pool = current.pool
    starting = pool.status.starting if pool else current.loader.setting.workers > 0
    if starting and current.loader.start_method != "fork":
        seconds += _IMPORT_SECONDS
    return time.perf_counter() - current.waiting_since > seconds


def can_recover(current: LoaderPass, on_failure: str) -> bool:
    """Whether going on without the user's workers was asked for, and loses no sample."""
    return on_failure == "recover" and not current.is_tuned and not (current.loader.streaming and current.delivered)


def stall_finding(current: LoaderPass, loop_thread: int = 0, seconds: float | None = None) -> Finding:
    """Where the batch that the loop waits for is stuck."""
    loader = current.loader
    seen: dict[str, Any] = {}
    worker = _awaited_worker(current)
    if worker is not None and (pool := current.pool):
        sample = pool.status.sample(worker)
        if (message := pool.status.message(worker)).get("state") == pool.status.states[worker]:
            seen = message
    else:
        sample = current.fetcher.key_in_hand if current.fetcher else None
        if frame := sys._current_frames().get(loop_thread):
            seen = whereabouts(frame)
    seconds = seconds or time.perf_counter() - current.waiting_since
    who = "the main process" if worker is None else f"worker {worker}"
    finding = LOADER_STALLED.finding(
        f"the {loader.name} loader gave no batch for {seconds:.0f} s: {who} is stuck",
        location=Location(*seen["location"]) if seen.get("location") else None,
        subject=loader.name,
        worker=worker,
        stack=seen.get("stack"),
    )
    name_samples(finding, [(current.dataset, sample)])
    if finding.samples:
        finding.message += f" on sample {sample}"
    if worker is not None and loader.start_method == "fork":
        finding.fix += (
            "; if it waits for a lock or for threads that the worker has inherited over fork, create those in "
            "worker_init_fn, or pass multiprocessing_context='spawn'"
        )
    return at_next_batch(finding, current)


def _awaited_worker(current: LoaderPass) -> int | None:
    """The busy worker that has the oldest batch under way."""
    if (pool := current.pool) is None:
        return None
    oldest = [keys for _, keys, _ in list(current.indices.under_way.values())[:1]]
    awaited = oldest[0] if oldest and isinstance(oldest[0], list) else [key for key in oldest if isinstance(key, int)]
    busy = [worker for worker, state in enumerate(pool.status.states) if state != IDLE]
    return min(busy, key=lambda worker: pool.status.sample(worker) not in awaited, default=None)


class LoaderStalledMonitor(LoaderMonitor):
    """Reports a hang from the watchdog's thread, while the run is still stuck."""

    title = "hanging loaders"
    order = 12

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._thread = threading.get_ident()
        self._reported: dict[str, float] = {}

    def on_tick(self, progress: Progress) -> None:
        for current in self.loaders.waits():
            loader = current.loader
            if current.pool and (current.pool.tuned or can_recover(current, self.options.on_failure)):
                continue  # these workers will be given up
            since = current.waiting_since
            if self._reported.get(loader.name) != since and has_stalled(current, self.options.stall_seconds):
                self._reported[loader.name] = since
                finding = stall_finding(current, self._thread)
                self.reporter.emit(replace(finding, subject=f"{loader.name}, {loader.setting}"))

    def explain(self, error: Exception) -> Finding | None:
        raised = self.loaders.behind(error)
        if raised is None or raised.fetched or "DataLoader timed out" not in text_of(raised.error):
            return None
        finding = stall_finding(raised.current, seconds=raised.current.loader.loader.timeout)
        return self.reporter.record(finding, effect=Effect.FATAL)
