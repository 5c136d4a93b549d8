"""A step, hook or collective that hangs, as seen from the watchdog's thread."""

from __future__ import annotations

import sys
import threading
import time
from collections import Counter
from collections.abc import Mapping
from dataclasses import astuple, replace
from itertools import takewhile
from types import FrameType

from lightning_debugkit import source
from lightning_debugkit.codes import Code
from lightning_debugkit.compat import COMPILER_PLACES
from lightning_debugkit.environment import ranks_out_of_step
from lightning_debugkit.environment.ranks import tell_other_ranks
from lightning_debugkit.environment.ranks_out_of_step import ENTRY_POINTS, FIND_THE_CALL, ON_ALL_RANKS
from lightning_debugkit.findings import Finding, Location
from lightning_debugkit.report import store
from lightning_debugkit.report.model import Stall
from lightning_debugkit.run import device
from lightning_debugkit.run.events import Monitor
from lightning_debugkit.run.progress import Progress
from lightning_debugkit.run.run import Run

RUN_STALLED = Code(
    "run-stalled",
    detects="A step, hook or collective that hangs: each rank's step and stack, and which rank differs.",
    matters="The backend only times out up to half an hour later, and on a rank that did not cause it.",
    example="requests.get(url)  # in a step, without a timeout",
    fix="find what that line waits for, and give it a timeout",
    searches=("Watchdog caught collective operation timeout", "DDP hangs"),
)

_PATIENT_PLACES = (
    *COMPILER_PLACES,
    "/bdb.py",
    "/pdb.py",
    "pydevd",
    "lightning_debugkit/replay/",
    "lightning_debugkit/rerun/",
)
_FIRST_STEPS_FACTOR = 5


class RunStalledMonitor(Monitor):
    """Finds a run that hangs. Each stalled rank writes where it is, and the first of them names the odd one out."""

    title = "stalls"
    section = "environment"
    order = 110

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        now = time.monotonic()
        self._seconds = run.config.run_stall_seconds
        self._thread = threading.get_ident()
        self._stack: list[str] = []
        self._still_since = now
        self._excused_at = now
        self._cpu_reading = now, time.process_time()
        self._stall: Stall | None = None
        self._reported = False

    @classmethod
    def is_on(cls, run: Run) -> bool:
        """The pass of `check` over the data is one long pause."""
        return super().is_on(run) and not run.disposable

    def on_tick(self, progress: Progress) -> None:
        now = time.monotonic()
        quiet = now - max(progress.since, self._excused_at)
        if quiet < self._seconds / 2:
            self._forget_stall()
            return
        if (frame := sys._current_frames().get(self._thread)) is None:
            return
        places = [
            f"{item.f_code.co_filename}:{item.f_code.co_name}".replace("\\", "/") for item, _ in source.stack(frame)
        ]
        if progress.paused or progress.waits or any(part in place for place in places for part in _PATIENT_PLACES):
            self._excused_at = now
            return
        stack = source.describe_stack(frame)
        # A hook that computes for minutes, such as a detection metric, is not stuck. A wait for a GPU spins.
        in_collective = any("/torch/distributed/" in place for place in places[:4])
        computing = self._cpu_share(now) > 0.3 and not in_collective and not device.may_be_awaited(self.run.device)
        if stack != self._stack or computing:
            self._stack = stack
            self._still_since = now

        patience = max(self._seconds, 10 * progress.longest_batch)
        if progress.batches < 2:
            patience *= _FIRST_STEPS_FACTOR
        endless_step = progress.batch_idx is not None and quiet >= 5 * patience
        frozen = now - self._still_since >= patience / 3 or endless_step
        if quiet < patience or not frozen or self._reported:
            return
        if self._stall is None:
            self._stall = _describe(progress, frame, quiet)
            self.reporter.collector.update_rank(stall=self._stall)
            if self.run.ranks.world_size > 1:
                tell_other_ranks(self.run)
        self._report(self._stall, may_wait=quiet < self._stall["seconds"] + 4 * patience)

    def _forget_stall(self) -> None:
        if self._stall is not None:
            self.reporter.collector.update_rank(stall=None, collectives=None)
        self._stall = None
        self._reported = False
        self._stack = []

    def _cpu_share(self, now: float) -> float:
        """The cores that this process has used since the last call."""
        then, before = self._cpu_reading
        self._cpu_reading = now, time.process_time()
        return (self._cpu_reading[1] - before) / max(now - then, 1e-9)

    def _report(self, stall: Stall, *, may_wait: bool) -> None:
        collector = self.reporter.collector
        stalls = {collector.rank: stall}
        cause = None
        if self.run.ranks.world_size > 1:
            if (before := collector.peer(collector.rank - 1)) and before.get("stall"):
                return
            peers = [part.ranks[0] for part in store.read_ranks(collector.folder)]
            stalls |= {peer["rank"]: where for peer in peers if (where := peer.get("stall"))}
            # A rank that is not stalled is busy, with a checkpoint or a compilation, and the others rightly wait.
            busy = [peer for peer in peers if not peer.get("stall") and peer.get("status") == "running"]
            if (busy and may_wait) or collector.rank != min(stalls):
                return
            cause = ranks_out_of_step.find_cause(peers, collector.folder)
        self._reported = True
        if cause is not None:
            self.reporter.emit(cause)
        self.reporter.emit(_stalled(stalls, self.run.ranks.world_size, cause))


def _describe(progress: Progress, frame: FrameType, quiet: float) -> Stall:
    inner = list(takewhile(lambda item: not _is_frameworks(item[0], *ENTRY_POINTS), source.stack(frame)))
    stack = source.describe_stack(frame)
    location = source.user_line(inner)
    in_backward = any(_is_frameworks(item, "backward") for item, _ in inner)
    stage, epoch, step = progress.position
    return Stall(
        seconds=quiet,
        stage=stage,
        epoch=epoch,
        step=step,
        batch_idx=progress.batch_idx,
        location=astuple(location) if location else None,
        in_user_code=location is not None and not in_backward,
        doing="in backward" if in_backward and not location else f"at {location or stack[0]}",
        stack=stack,
    )


def _is_frameworks(frame: FrameType, *functions: str) -> bool:
    """Whether a frame is that of one of these functions of torch or Lightning."""
    return frame.f_code.co_name in functions and source.kind_of(frame) == source.FRAMEWORK


def _stalled(stalls: Mapping[int, Stall], world_size: int, cause: Finding | None) -> Finding:
    places = Counter(str(stall["location"]) for stall in stalls.values())

    def usualness(rank: int) -> tuple[bool, int, bool]:
        """Among equals, the rank in the user's own code has strayed: the others wait in backward or in the loop."""
        stall = stalls[rank]
        return cause is None or rank != cause.rank, places[str(stall["location"])], not stall["in_user_code"]

    shown = sorted(sorted(stalls), key=usualness)[:8]
    odd = shown[0]
    stall = stalls[odd]
    finding = RUN_STALLED.finding(
        f"no progress for {stall['seconds']:.0f} s at step {stall['step']}",
        location=Location(*stall["location"]) if stall["location"] else None,
        notes=[f"rank {rank}: step {stalls[rank]['step']}, {stalls[rank]['doing']}" for rank in shown],
        ranks={rank: {"step": stalls[rank]["step"], "stack": stalls[rank]["stack"]} for rank in sorted(shown)},
    )
    if cause is not None:
        finding.message += f": {cause.message}"
        finding.fix = cause.fix
        finding.location = cause.location
    elif len(places) == 1 < len(stalls):
        finding.message += ": no rank stands out, and where they wait may be later than the call that caused it"
        finding.fix = f"{ON_ALL_RANKS}; {FIND_THE_CALL}. If all ranks make the same calls, run with NCCL_DEBUG=INFO"
    elif world_size > 1:
        finding.message += f" on rank {odd}"
        finding.fix += f"; if it waits for the other ranks, {ON_ALL_RANKS}"
    return replace(
        finding, rank=odd, stage=stall["stage"], epoch=stall["epoch"], step=stall["step"], batch_idx=stall["batch_idx"]
    )
