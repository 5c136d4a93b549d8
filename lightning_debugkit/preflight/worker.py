"""The processes in which `check` loads samples. Unlike torch's, each can be killed and replaced by itself."""

from __future__ import annotations

import gc
import io
import multiprocessing.connection
import os
import pickle
import signal
import sys
import threading
import time
from contextlib import suppress
from dataclasses import replace
from multiprocessing.connection import Connection
from typing import Any

import torch
from torch import Tensor
from torch.utils.data._utils import worker as torch_worker

from lightning_debugkit import source
from lightning_debugkit.compat import remove_modes
from lightning_debugkit.findings import Location, first_line
from lightning_debugkit.loaders.forks import reopen_files
from lightning_debugkit.loaders.worker_died import could_not_start
from lightning_debugkit.loaders.worker_status import FINISH_SECONDS, IDLE, WorkerStatus, whereabouts
from lightning_debugkit.preflight.archives import finish_archives
from lightning_debugkit.preflight.batches import BatchMaker
from lightning_debugkit.preflight.guard import GUARD
from lightning_debugkit.preflight.open_files import writable_files
from lightning_debugkit.preflight.reader import Fault, Reader, Result, Task
from lightning_debugkit.preflight.shared_writes import SharedWrites
from lightning_debugkit.rerun.redirect import OnHost

_LOOK_SECONDS = 0.25


class _Stop(BaseException):
    """Ends a worker between two samples."""


class Unsendable(Exception):
    """A worker's samples cannot be pickled."""


class Worker:
    """One process, and the task that it has in hand."""

    def __init__(self, context: Any, maker: BatchMaker, number: int, writes: SharedWrites | None) -> None:
        self.number = number
        self.task: Task | None = None
        self.status = WorkerStatus(context, 1)
        self.connection, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs, self.status, maker, number, writes), daemon=True)
        with GUARD.lifted():
            self.process.start()
        theirs.close()
        self.signs = [self.connection, self.process.sentinel]
        self._position = self.position

    @property
    def position(self) -> int:
        return self.status.states[0]

    def give(self, task: Task) -> None:
        self.task = task
        self._since = time.monotonic()
        with suppress(OSError):  # it has died, which the next wait shows
            self.connection.send_bytes(dumps(task))

    def take(self) -> Result | None:
        """The result, or ``None`` if the process has died."""
        try:
            result = pickle.loads(self.connection.recv_bytes()) if self.connection.poll() else None
        except (EOFError, OSError):
            result = None
        if isinstance(result, Exception):
            raise result
        self.task = None
        return result

    def stuck_for(self) -> float:
        if self.position != self._position:
            self._position = self.position
            self._since = time.monotonic()
        return time.monotonic() - self._since

    def stuck_at(self) -> Location | None:
        said = self.status.message(0)
        return Location(*said["location"]) if said.get("location") and said["state"] == self.position else None

    def kill(self) -> None:
        self.process.kill()
        self.process.join()
        self.connection.close()


def stop_workers(workers: list[Worker]) -> None:
    """Let each finish the sample that it has in hand. Killed sooner, it could leave a cut-off cache file."""
    deadline = time.monotonic() + FINISH_SECONDS
    try:
        for worker in workers:
            worker.status.stopping.value = 1
            with suppress(OSError):
                worker.connection.send_bytes(b"")
        for worker in workers:
            with suppress(EOFError, OSError):
                while worker.connection.poll(max(0, deadline - time.monotonic())):
                    worker.connection.recv_bytes()  # it may be stuck in sending its last result
            worker.process.join(max(0, deadline - time.monotonic()))
    finally:
        for worker in workers:
            worker.kill()


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: object) -> Any:
        """A sample is often a view of the whole dataset, all of which torch would pickle."""
        if type(value) is not Tensor or value.layout is not torch.strided or value.is_nested:
            return NotImplemented
        if value.is_cpu and not value.requires_grad:
            with suppress(TypeError, RuntimeError):  # NumPy lacks some dtypes
                return torch.from_numpy, (value.numpy().copy(),)
        return value.detach().clone().requires_grad_(value.requires_grad).__reduce_ex__(pickle.HIGHEST_PROTOCOL)


def dumps(value: object) -> bytes:
    file = io.BytesIO()
    _Pickler(file, pickle.HIGHEST_PROTOCOL).dump(value)
    return file.getvalue()


def _serve(
    connection: Connection, status: WorkerStatus, maker: BatchMaker, number: int, writes: SharedWrites | None
) -> None:
    def announce(position: int) -> None:
        if status.stopping.value or (writes and writes.seen):
            raise _Stop
        status.states[0] = position

    GUARD.before_shared_write = writes.begin if writes else None
    _leave_signals_to_the_parent()
    if sys.platform == "linux":
        reopen_files(also_writable=True)
    gc.freeze()
    torch.set_num_threads(1)
    remove_modes(OnHost)  # it would slow each call down, and a forked worker cannot use a GPU anyway
    threading.Thread(target=_watch, args=(status, threading.get_ident()), daemon=True).start()
    broken = None
    try:
        if maker.num_workers:
            _act_as_worker(maker, number % maker.num_workers)
    except Exception as error:
        finding = replace(could_not_start(error), location=source.user_line(source.frames_of(error)))
        broken = Result(faults=[Fault(None, finding)], stream_ended=True, stream_failed=True)
    reader = Reader(maker, announce, number)
    with suppress(EOFError, BrokenPipeError, _Stop):
        while message := connection.recv_bytes():
            try:
                result: object = broken or reader.read(pickle.loads(message))
            except Exception as error:  # the reader catches those of the user's code
                result = RuntimeError(f"{first_line(error)}, at {next(iter(source.frames_of(error)))[0]}")
            try:
                reply = dumps(result)
            except Exception as error:
                reply = dumps(Unsendable(first_line(error)))
            status.states[0] = IDLE
            if writes and writes.seen:
                break
            connection.send_bytes(reply)
    if writes and writes.seen:
        finish_archives(writable_files())
        writes.end()


def _act_as_worker(maker: BatchMaker, number: int) -> None:
    """Make this process look like one of the loader's own workers."""
    torch_worker._worker_info = torch_worker.WorkerInfo(
        id=number, num_workers=maker.num_workers, seed=number, dataset=maker.dataset
    )
    if maker.worker_init_fn is not None:
        maker.worker_init_fn(number)


def _leave_signals_to_the_parent() -> None:
    """Ctrl-C and a scheduler's notice reach all processes. The user's handler for one may save a checkpoint."""
    signal.set_wakeup_fd(-1)
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)):
            is_needed = number in (signal.SIGTERM, getattr(signal, "SIGCHLD", None))
            signal.signal(number, signal.SIG_DFL if is_needed else signal.SIG_IGN)


def _watch(status: WorkerStatus, thread: int) -> None:
    """Say where the worker is stuck, and end it if the main process is gone."""
    parent = multiprocessing.parent_process()
    while parent is None or parent.is_alive():
        position = status.states[0]
        time.sleep(_LOOK_SECONDS)
        if position == status.states[0] != IDLE and (frame := sys._current_frames().get(thread)):
            status.say(0, state=position, **whereabouts(frame))
    status.stopping.value = 1
    deadline = time.monotonic() + FINISH_SECONDS
    while status.states[0] != IDLE and time.monotonic() < deadline:
        time.sleep(_LOOK_SECONDS)
    os._exit(1)
