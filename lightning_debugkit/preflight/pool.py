"""Sharing the batches of one loader out to workers, and going on past a sample that hangs or kills one."""

from __future__ import annotations

import itertools
import math
import multiprocessing.connection
import time
from collections import deque
from dataclasses import replace
from functools import partial
from multiprocessing.context import BaseContext

from lightning_debugkit import source
from lightning_debugkit.config import WorkersConfig
from lightning_debugkit.conventions import names_a_sample
from lightning_debugkit.findings import Finding, Location
from lightning_debugkit.loaders.loader_stalled import LOADER_STALLED
from lightning_debugkit.loaders.plan import MOST_BATCHES, Advice, Setting, Workload, advise, resources_of
from lightning_debugkit.loaders.worker_died import WORKER_DIED
from lightning_debugkit.loaders.worker_status import NOT_READY
from lightning_debugkit.machine import exit_name
from lightning_debugkit.preflight.batches import Batches, BatchMaker
from lightning_debugkit.preflight.guard import GUARD
from lightning_debugkit.preflight.reader import NO_SAMPLE, Fault, Inspection, Reader, Result, Task
from lightning_debugkit.preflight.shared_writes import SharedWrites
from lightning_debugkit.preflight.worker import Unsendable, Worker, stop_workers
from lightning_debugkit.rerun.stand_ins import TimedOut
from lightning_debugkit.rerun.time_limit import time_limit
from lightning_debugkit.run import rng

_SHORTEST_TASK = 0.05
_LONGEST_TASK = 0.5
_START_SECONDS = 60.0
_FIRST_WORKERS = 4
_HOPELESS = 4
"""After this many hangs or deaths, and no sample that has loaded, the samples are not to blame."""


class ReaderPool:
    """The workers of one loader. They become as many as the loader tuner would advise.

    Args:
        maker: The loader.
        context: How to start workers; or why there can be none, so that this process reads.
        config: The user's options for workers.
        count: The number of workers, if the user has asked for one.
        on_node: How many ranks share this machine.
    """

    def __init__(
        self, maker: BatchMaker, context: BaseContext | str, config: WorkersConfig, count: int | None, on_node: int
    ) -> None:
        self.context = context
        self.gave_up: str | None = None
        """Why some samples cannot be reached."""
        self.fatal: dict[str, Fault] = {}
        """The samples that hang or kill, by the spelling of their keys. They are not loaded again."""
        self._workers: dict[int, Worker] = {}
        self._maker = maker
        self._stall_seconds = config.stall_seconds
        self._asked_count = count
        method = "fork" if isinstance(context, str) else context.get_start_method()
        self._resources = resources_of(method, config.max_workers, on_node)
        adds_workers = method == "fork" and not isinstance(context, str) and not maker.num_workers
        self._writes = SharedWrites() if adds_workers and not maker.streaming else None
        self._position = NO_SAMPLE
        self._has_loaded = False
        self._has_tried_here = False
        self.begin(iter(()), None, 0)

    def begin(self, batches: Batches, inspection: Inspection | None, count: float) -> None:
        """Start a pass over about so many batches. Without an inspection, all samples are sent back."""
        self.close()  # as in training, new workers see what has changed in the dataset
        self._reader = Reader(replace(self._maker, num_workers=0), partial(setattr, self, "_position"))
        self._batches = batches
        self._inspection = inspection
        self._work = Workload(load=0.0, load_cpu=0.0, step=0.0, batches=max(1, min(count, MOST_BATCHES)))
        self._began = time.monotonic()
        self._numbers = itertools.count()
        self._batches_per_task = 1
        self._batches_timed = 0
        self._again: deque[Task] = deque()
        self._results: list[Result] = []
        self._ended_streams: set[int] = set()
        self._exhausted = False
        self._wanted = self._count_workers()
        if not self._is_hopeless():
            self.gave_up = None

    @property
    def done(self) -> bool:
        nothing_left = self._exhausted or self._ended_streams.issuperset(range(self._wanted))
        return self._is_hopeless() or (nothing_left and not self._again and not self._busy())

    def take(self, count: int) -> list[Result]:
        """The next batches, in their order."""
        rest = self._batches
        self._batches = itertools.islice(rest, count)
        self._exhausted = False
        results = []
        while not self.done:
            results += self.poll(0.2)
        self._batches = rest
        return sorted(results, key=lambda result: result.number)

    def poll(self, seconds: float) -> list[Result]:
        """Keep the workers busy, and wait this long at most for results."""
        if isinstance(self.context, str):
            self._read_here()
        else:
            self._read_in_workers(seconds)
        if self.fatal and not self._has_loaded and not self.done:  # it is too early to blame those samples
            return []
        results = self._results
        self._results = []
        return results

    def advice(self, current: Setting, fewest: int = 0) -> Advice | None:
        """The setting that loads fastest, going by the times of this pass."""
        return advise(self._work, self._resources, current, fewest=fewest) if self._work.load > 0 else None

    def close(self) -> None:
        stop_workers(list(self._workers.values()))
        self._workers.clear()

    def _is_hopeless(self) -> bool:
        return len(self.fatal) >= _HOPELESS and not self._has_loaded

    def _busy(self) -> list[Worker]:
        return [worker for worker in self._workers.values() if worker.task]

    def _count_workers(self) -> int:
        if isinstance(self.context, str):
            return 1
        if self._maker.streaming:  # how a stream is shared out is the dataset's own business
            return max(1, self._maker.num_workers)
        at_first = min(math.ceil(self._resources.cores), self._resources.max_workers, _FIRST_WORKERS)
        advice = self.advice(Setting())
        return self._asked_count or max(at_first, advice.setting.workers if advice else 0)

    def _next_task(self, worker: int) -> Task | None:
        if self._again:
            return self._without_fatal(self._again.popleft())
        if self._exhausted or worker in self._ended_streams:
            return None
        batches = list(itertools.islice(self._batches, self._batches_per_task))
        if not batches:
            self._exhausted = True
            return None
        return self._without_fatal(Task(next(self._numbers), batches, self._inspection))

    def _without_fatal(self, task: Task) -> Task:
        if not self.fatal:
            return task
        faults = [self.fatal[key] for key in map(repr, itertools.chain(*task.batches)) if key in self.fatal]
        self._results.append(Result(read=len(faults), faults=faults))
        return task._replace(batches=[[key for key in keys if repr(key) not in self.fatal] for keys in task.batches])

    def _read_here(self) -> None:
        if task := self._next_task(0):
            try:
                self._note(self._read(self._reader, task), task, 0)
            except TimedOut as error:
                self._lost(task, self._position, 0, self._hang(source.user_line(source.frames_of(error))))

    def _read(self, reader: Reader, task: Task) -> Result:
        with GUARD.lifted(), rng.preserved(), time_limit(self._stall_seconds + _LONGEST_TASK):
            return reader.read(task)

    def _read_in_workers(self, seconds: float) -> None:
        for number in {*range(self._wanted), *self._workers}:
            worker = self._workers.get(number)
            if not (worker and worker.task) and (task := self._next_task(number)):
                self._workers[number] = worker = worker or Worker(self.context, self._maker, number, self._writes)
                worker.give(task)
        signs = [sign for worker in self._busy() for sign in worker.signs]
        ready = multiprocessing.connection.wait(signs, seconds) if signs else []
        if self._writes and self._writes.seen:
            self._leave_workers("loading a sample writes to a file that other samples may use")
        for worker in self._busy():
            if worker.task and worker.number in self._workers:
                self._collect(worker, worker.task, is_ready=any(sign in ready for sign in worker.signs))

    def _collect(self, worker: Worker, task: Task, *, is_ready: bool) -> None:
        if not is_ready:
            if worker.stuck_for() > self._stall_seconds + (_START_SECONDS if worker.position == NOT_READY else 0):
                self._workers.pop(worker.number).kill()
                if worker.position != 0 or not self._loads_only_here(task):  # it may wait for a lock of this process
                    self._lost(task, worker.position, worker.number, self._hang(worker.stuck_at()))
            return
        try:
            result = worker.take()
        except Unsendable as problem:
            self._leave_workers(f"its samples cannot be sent between processes ({problem})")
            return
        if result is None:
            worker.process.join(5)
            self._workers.pop(worker.number).kill()
            # The kernel kills for lack of memory whichever is the largest, so one death proves nothing.
            position = worker.position if task.careful else NO_SAMPLE
            self._lost(task, position, worker.number, _death(worker.process.exitcode or 0))
        elif result.loaded or not result.faults or not self._loads_only_here(task):
            self._note(result, task, worker.number)

    def _note(self, result: Result, task: Task, worker: int) -> None:
        self._results.append(result)
        self._has_loaded |= result.loaded > 0
        if result.stream_ended:
            self._ended_streams.add(worker)
        if result.stream_failed:
            self.gave_up = "an error has ended it"
        if self._inspection is None or not result.loaded:
            return
        count = len(task.batches)
        # Long tasks spare messages, but leave workers idle at the end of a short pass.
        seconds = min(_LONGEST_TASK, max(_SHORTEST_TASK, (time.monotonic() - self._began) / 20))
        self._batches_per_task = max(1, int(count * min(4, seconds / max(result.seconds, 1e-6))))
        self._batches_timed += count
        weight = max(0.1, count / self._batches_timed)  # earlier tasks fade, as a cache warms up
        load = self._work.load + weight * (result.seconds / count - self._work.load)
        load_cpu = self._work.load_cpu + weight * (result.cpu_seconds / count - self._work.load_cpu)
        self._work = replace(self._work, load=load, load_cpu=min(load, load_cpu))
        self._wanted = self._count_workers()

    def _lost(self, task: Task, position: int, worker: int, finding: Finding) -> None:
        """Go on without the sample on which a task has hung or died."""
        streaming = self._maker.streaming
        if position < 0 and not task.careful and not streaming:
            self._again.append(task._replace(careful=True))
            return
        if position < 0 or streaming:
            self._ended_streams.add(worker)
            self._exhausted |= not streaming
            self.gave_up = "a worker has hung or died, and what it had left cannot be reached"
            self._results.append(Result(faults=[Fault(None, replace(finding, message=f"a sample {finding.message}"))]))
            return
        key = list(itertools.chain(*task.batches))[position]
        name = f"sample {key}" if names_a_sample(key) else "a sample"
        self.fatal[repr(key)] = Fault(key, replace(finding, message=f"{name} {finding.message}"))
        self._has_loaded |= position > 0
        self._again.append(task)
        if self._is_hopeless():
            self.close()
            self.gave_up = "every sample that was tried has hung or killed its worker"
            self._results = [Result(faults=[Fault(None, _no_sample_loads(finding, self._maker.num_workers))])]

    def _loads_only_here(self, task: Task) -> bool:
        """For a task of which nothing has loaded: whether that is only because the user's loader has no workers."""
        if self._has_loaded or self._has_tried_here or self._maker.num_workers:
            return False
        self._has_tried_here = True
        try:
            if not self._read(Reader(self._maker, lambda position: None), task).loaded:
                return False
        except TimedOut:
            return False
        self._again.append(task)
        self._leave_workers("its samples do not load in a worker")
        return True

    def _leave_workers(self, why: str) -> None:
        unfinished = [*self._again, *(worker.task for worker in self._workers.values() if worker.task)]
        self._again = deque(sorted(unfinished, key=lambda task: task.number))
        self.close()
        self.context = why
        self._wanted = 1

    def _hang(self, location: Location | None) -> Finding:
        return LOADER_STALLED.finding(
            f"did not finish loading in {self._stall_seconds:g} s",
            "fix or drop this sample; if it is merely slow, raise workers.stall_seconds",
            severity="error",
            location=location,
        )


def _death(exit_code: int) -> Finding:
    return WORKER_DIED.finding(
        f"ended the process that was loading it, which {exit_name(exit_code)}",
        "fix or drop this sample: no try block can catch this",
        subject=exit_name(exit_code),
        exit_code=exit_code,
    )


def _no_sample_loads(finding: Finding, num_workers: int) -> Finding:
    return WORKER_DIED.finding(
        f"each sample that was tried in a worker {finding.message}",
        "check again with workers=0 (--workers 0), to see whether the dataset works without workers",
        severity=None if num_workers else "warning",  # training would start none
        location=finding.location,
    )
