"""More of torch's threads than the node has cores."""

from __future__ import annotations

import torch

from lightning_debugkit import machine
from lightning_debugkit.codes import Code
from lightning_debugkit.loaders.events import LoaderMonitor
from lightning_debugkit.loaders.tracked import TrackedLoader

THREAD_OVERSUBSCRIPTION = Code(
    "thread-oversubscription",
    detects="Ranks whose torch threads together far exceed the usable cores.",
    matters="Threads that compete for cores make a step several times slower.",
    example="torch.set_num_threads(32)  # in a container with 2 cores",
    fix="set the number of threads that the finding names",
)


class ThreadOversubscriptionMonitor(LoaderMonitor):
    """Compares the threads of the node's ranks with its cores, when the first loader is prepared."""

    title = "threads and cores"

    def on_loader(self, loader: TrackedLoader) -> None:  # type: ignore[override]
        ranks = self.run.ranks.on_node
        threads = torch.get_num_threads()
        if threads == 1 or len(self.loaders.active) > 1 or loader.delivered:
            return
        cores = machine.cores_of_ranks(ranks)
        if ranks * threads >= max(3 * cores, cores + 4):
            fitting = max(1, int(cores / ranks))
            message = f"{ranks * threads} torch threads on this node share {cores:g} usable cores"
            fix = f"call torch.set_num_threads({fitting}), or set OMP_NUM_THREADS={fitting}"
            self.reporter.emit(THREAD_OVERSUBSCRIPTION.finding(message, fix, threads=threads, cores=cores))
