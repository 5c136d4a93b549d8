"""One rank's part of a run's report, and keeping it on disk."""

from __future__ import annotations

import os
import socket
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

from lightning_debugkit.findings import Finding, Severity
from lightning_debugkit.report import console, store
from lightning_debugkit.report.merge import merge
from lightning_debugkit.report.model import Report

_MAX_PER_CODE = 20


class Collector:
    """Counts repeated findings, and writes the files. The watchdog thread uses it too."""

    def __init__(self, folder: Path, run_id: str, rank: int, world_size: int) -> None:
        self.rank, self.world_size = rank, world_size
        self._lock = threading.RLock()
        self._warned = False
        self.home = folder
        """The folder that was asked for. `folder` is where the files are."""
        self.folder = self._claim(folder, run_id)
        self._alone = world_size == 1 and set(store.rank_numbers(self.folder)) <= {rank}
        # `test` continues the report of the `fit` before it, which under ddp_spawn ran in another process.
        self.own = store.read_rank(self.folder, rank) or Report(run_id=run_id)
        self.state: dict[str, Any] = self.own.ranks[0] if self.own.ranks else {}
        self.state |= {"rank": rank, "host": socket.gethostname(), "pid": os.getpid(), "world_size": world_size}
        self.own.ranks = [self.state]

    def add(self, finding: Finding) -> bool:
        """Returns whether it is news: the first of its kind, or graver than before."""
        with self._lock:
            findings = self.own.findings
            if any(known is finding for known in findings):
                return False
            alike = [position for position, known in enumerate(findings) if known.code == finding.code]
            position = next((i for i in alike if findings[i].identity == finding.identity), None)
            if position is None and (len(alike) < _MAX_PER_CODE or finding.severity is Severity.ERROR):
                findings.append(finding)
                return True
            known = findings[alike[-1] if position is None else position]
            if position is not None and (
                finding.severity.weight > known.severity.weight or finding.severity == "error"
            ):
                finding.count += known.count
                findings[position] = finding
                return True
            known.count += finding.count
            return False

    def has(self, finding: Finding) -> bool:
        return any(known is finding for known in self.own.findings)

    def set_status(self, status: str) -> None:
        """A run that has failed stays failed, whatever is run after it."""
        self.state["status"] = status
        if self.own.status not in ("failed", "interrupted") or status == "failed":
            self.own.status = status

    def save(self, *, merged: bool = True) -> None:
        with self._lock:
            self.state["heartbeat"] = time.time()
            try:
                (self.folder / store.RANKS).mkdir(parents=True, exist_ok=True)
                store.write_rank(self.folder, self.rank, self.own)
                if merged:
                    store.publish(self.folder, self.own if self._alone else None)
            except OSError as error:
                self._warn(f"the report cannot be written to {self.folder}: {error.strerror}. The run goes on.")

    def report(self) -> Report:
        """The report over all ranks, as far as they have written theirs."""
        with self._lock:
            others = store.read_ranks(self.folder) if not self._alone else []
            mine = [part for part in others if part.run_id == self.own.run_id and part.ranks[0]["rank"] != self.rank]
            report = merge([self.own, *mine])
        report.directory = self.folder
        return report

    def _claim(self, folder: Path, run_id: str) -> Path:
        try:
            return store.claim(folder, run_id)
        except OSError as error:
            self.home = Path(tempfile.gettempdir(), f"debugkit-{run_id}")
            console.log("WARNING", f"DebugKit cannot write to {folder} ({error.strerror}), and uses {self.home}")
        try:
            self.home.mkdir(mode=0o700, exist_ok=True)
            return store.claim(self.home, run_id)
        except OSError:
            return self.home

    def _warn(self, text: str) -> None:
        if not self._warned:
            self._warned = True
            console.log("WARNING", f"DebugKit: {text}")
