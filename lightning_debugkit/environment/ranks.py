"""Keeping what shows that ranks are out of step, and explaining a collective that has failed."""

from __future__ import annotations

import faulthandler
import math
import pickle
import time
from contextlib import ExitStack, suppress
from typing import Any

import torch
from torch import Tensor

from lightning_debugkit.environment import ranks_out_of_step
from lightning_debugkit.findings import Finding, Location, Severity, first_line
from lightning_debugkit.report import store
from lightning_debugkit.report.model import Collective
from lightning_debugkit.run import exceptions
from lightning_debugkit.run.events import Monitor
from lightning_debugkit.run.graphs import reaches_parameter
from lightning_debugkit.run.run import Run
from lightning_debugkit.run.steps import Stage, Step
from lightning_debugkit.severity import Effect

_COLLECTIVES = 32
_MAX_PASSES = 256
_WAIT_SECONDS = 2.0
"""How long a rank that has lost another waits for the others' files."""


class RankMonitor(Monitor):
    """Finds ranks that are out of step. It adds no collective: the ranks read each other's files."""

    title = "ranks that are out of step"
    section = "environment"
    order = 100

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._ended: dict[str, list[tuple[int, int]]] = {}
        self._cleanup = ExitStack()

    @classmethod
    def is_on(cls, run: Run) -> bool:
        return super().is_on(run) and run.ranks.world_size > 1

    def on_start(self) -> None:
        """gloo aborts the process when collectives do not match, and only faulthandler can then leave its stack."""
        self.reporter.collector.update_rank(passes={}, collectives=None)
        if not faulthandler.is_enabled() and not self.run.disposable:  # the user's own file could not be put back
            path = store.crash_file(self.reporter.collector.folder, self.run.ranks.rank)
            with suppress(OSError):
                faulthandler.enable(self._cleanup.enter_context(path.open("w")))
                self._cleanup.callback(path.unlink, missing_ok=True)
                self._cleanup.callback(faulthandler.disable)

    def on_end(self) -> None:
        with suppress(OSError):
            self._cleanup.close()

    def on_train_start(self) -> None:
        """Compare with the neighbours only: of two, the later one to write sees the other."""
        collector = self.reporter.collector
        limits = self.run.limits()
        if math.isinf(limits.batches):
            return
        counts = {collector.rank: int(limits.batches)}
        collector.update_rank(batches=counts[collector.rank])
        self.reporter.save(merged=False)
        for rank in (collector.rank - 1, collector.rank + 1):
            if (peer := collector.peer(rank)) and isinstance(count := peer.get("batches"), int):
                counts[rank] = count
        # With max_steps below the smaller count, no rank gets to the end of its data.
        if len(set(counts.values())) > 1 and limits.steps * limits.accumulation > min(counts.values()):
            effect = Effect.FATAL if self.run.disposable else Effect.USUAL  # a check is there to say so beforehand
            self.reporter.emit(ranks_out_of_step.batch_counts_differ(counts), effect=effect)

    def on_pass_end(self, current: Any) -> None:
        """The loaders' event for one that has run out. It is written at once, since an abort may follow."""
        loader = current.loader
        if loader.stage is Stage.TRAIN and len(self._ended.setdefault(loader.name, [])) < _MAX_PASSES:
            self._ended[loader.name].append((current.delivered, loader.delivered))
            self.reporter.collector.update_rank(passes={name: list(ends) for name, ends in self._ended.items()})
            self.reporter.collector.save(merged=False)

    def on_loss(self, step: Step, loss: Tensor) -> None:
        if self.run.automatic and not reaches_parameter(loss):
            rank = self.run.ranks.rank
            message = f"the loss on rank {rank} depends on no parameter, so it skips the others' all-reduce"
            fix = "to skip a batch, return the real loss times 0"
            self.reporter.emit(ranks_out_of_step.RANKS_OUT_OF_STEP.finding(message, fix, subject="loss"), step)


class RankLostMonitor(Monitor):
    """Explains a collective that has failed because another rank is gone. No other monitor need look at that error."""

    title = "a lost rank"
    section = "environment"
    order = 0

    @classmethod
    def is_on(cls, run: Run) -> bool:
        return run.ranks.world_size > 1

    def explain(self, error: Exception) -> Finding | None:
        collector = self.reporter.collector
        if self.run.health.lost or not exceptions.is_peer_lost(error):
            return None
        tell_other_ranks(self.run)
        lost = self.reporter.record(ranks_out_of_step.rank_lost(first_line(error)[:300]))
        deadline = time.monotonic() + _WAIT_SECONDS
        while True:
            report = collector.report()
            if any(item.severity is Severity.ERROR and not item.follow_on for item in report.findings):
                return report.worst
            if report.error and not report.error.get("follow_on"):
                return report.worst or lost
            if ranks_out_of_step.all_have_told(report.ranks, collector.folder) or time.monotonic() > deadline:
                break
            time.sleep(0.1)
        cause = ranks_out_of_step.find_cause(report.ranks, collector.folder)
        return (cause and self.reporter.record(cause, effect=Effect.FATAL)) or lost


def tell_other_ranks(run: Run) -> None:
    """Write this rank's last collectives, and how far it is in its loaders. Either thread may call this."""
    fetched = {loader.name: loader.delivered for loader in run.loaders.active}
    run.reporter.collector.update_rank(collectives=_last_collectives(), fetched=fetched)
    run.reporter.collector.save(merged=False)


def _last_collectives() -> list[Collective]:
    """Those of the default group, from torch's flight recorder. Older versions have it off, or only for NCCL."""
    entries: list[dict[str, Any]] = []
    for name in ("_dump_fr_trace", "_dump_nccl_trace"):
        with suppress(AttributeError, KeyError, RuntimeError):
            entries = pickle.loads(getattr(torch._C._distributed_c10d, name)())["entries"] or entries
    entries = [entry for entry in entries if entry["process_group"][1] == "default_pg" and not entry["is_p2p"]]
    return [
        ranks_out_of_step.describe_call(
            entry["collective_seq_id"],
            entry["profiling_name"].rpartition(":")[2],
            entry["input_sizes"],
            (Location(frame["filename"], frame["line"], frame["name"]) for frame in entry.get("frames", ())),
        )
        for entry in entries[-_COLLECTIVES:]
    ]
