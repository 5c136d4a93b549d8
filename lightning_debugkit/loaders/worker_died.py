"""Workers that die, and lost connections to workers that are alive."""

from __future__ import annotations

import signal
from dataclasses import replace

from lightning_debugkit import machine
from lightning_debugkit.codes import Code
from lightning_debugkit.findings import Finding, first_line
from lightning_debugkit.loaders.events import LoaderMonitor, at_next_batch
from lightning_debugkit.loaders.shortages import SHARED_MEMORY_LOW
from lightning_debugkit.loaders.tracked import LoaderError, TrackedLoader
from lightning_debugkit.loaders.worker_status import Death
from lightning_debugkit.run.exceptions import is_about_workers, is_connection_lost
from lightning_debugkit.run.samples import name_samples

WORKER_DIED = Code(
    "worker-died",
    "error",
    detects="A worker that was killed or exited: the signal or exit code, its current sample, and the likely cause.",
    matters="torch names only a process id, on whatever line the main process was running.",
    example="a decoder that crashes on one corrupt file",
    fix="load that sample alone to see why, and repair or drop it",
    searches=(
        "DataLoader worker exited unexpectedly",
        "is killed by signal: Killed",
        "Connection reset by peer",
        "Cannot re-initialize CUDA in forked subprocess",
    ),
)
WORKER_CONNECTION_RESET = Code(
    "worker-connection-reset",
    "error",
    detects="A lost connection to the workers or a dead pinning thread while no worker is dead.",
    matters="It is a race in the shutdown of the workers, and says nothing about the data.",
    example="DataLoader(data, num_workers=4, persistent_workers=True, pin_memory=True)",
    fix="turn off persistent_workers or pin_memory",
    searches=("Connection reset by peer", "Pin memory thread exited unexpectedly"),
)

KILLED = getattr(signal, "SIGKILL", 9)
BUS_ERROR = getattr(signal, "SIGBUS", 7)
_FIXES = {
    KILLED: "if memory ran out (see dmesg), lower num_workers or prefetch_factor; otherwise look at that sample",
    BUS_ERROR: f"SIGBUS usually means that shared memory ran out: {SHARED_MEMORY_LOW.fix}",
    signal.SIGTERM: "find what sent the signal, such as a job scheduler, earlyoom or a kill command",
}


def died(death: Death) -> Finding:
    message = f"worker {death.worker} {machine.exit_name(death.code)}"
    fix = ""
    if death.sample is not None:
        message += f" while loading sample {death.sample}"
    elif not death.started:
        message += " before it was ready"
        fix = "read the worker's own error above; under spawn, it must be able to import the script and the dataset"
    return WORKER_DIED.finding(message, _FIXES.get(-death.code, fix), worker=death.worker, exit_code=death.code)


def could_not_start(error: BaseException) -> Finding:
    message = f"the workers could not start: {first_line(error)}"
    return WORKER_DIED.finding(message, "correct what the error names, or use num_workers=0")


class WorkerDiedMonitor(LoaderMonitor):
    """Names the dead worker and its sample. torch's SIGCHLD handler may raise for it on any line."""

    title = "dead workers"
    order = 11

    def explain(self, error: Exception) -> Finding | None:
        raised = self.loaders.behind(error)
        if raised is not None:
            finding = _cause_of(raised)
            return finding and self.reporter.record(at_next_batch(finding, raised.current))
        for loader in self.loaders.active if is_about_workers(error) else ():
            if finding := _death_in(loader):
                return self.reporter.record(replace(finding, stage=loader.stage.value))
        return None


def _cause_of(raised: LoaderError) -> Finding | None:
    if raised.fetched and (failure := raised.fetched.failure):
        if "re-initialize CUDA in forked" not in failure.text:
            return None
        return WORKER_DIED.finding(
            f"a forked worker used CUDA: {failure.text}",
            "keep the dataset and collate_fn on the CPU, and move each batch to the GPU in the main process",
            location=failure.blamed.finding.location if failure.blamed else None,
        )
    finding = _death_in(raised.current.loader)
    if finding is None and is_connection_lost(raised.error):
        message = f"the connection to the workers was lost, although all are alive: {first_line(raised.error)}"
        return WORKER_CONNECTION_RESET.finding(message)
    return finding


def _death_in(loader: TrackedLoader) -> Finding | None:
    if loader.last_status is None or (death := loader.last_status.find_death()) is None:
        return None
    finding = died(death)
    name_samples(finding, [(loader.loader.dataset, death.sample)])
    return finding
