"""Calling a function in a process that is thrown away: a fork of this one, or else a new interpreter."""

from __future__ import annotations

import ctypes
import linecache
import marshal
import multiprocessing
import multiprocessing.forkserver
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable
from concurrent.futures import Executor
from contextlib import suppress
from functools import partial
from multiprocessing.pool import Pool
from pathlib import Path
from types import CodeType, SimpleNamespace
from typing import Any, NoReturn, TypeVar

import cloudpickle
import psutil
import torch
from torch.utils.data.dataloader import DataLoader, _BaseDataLoaderIter

from lightning_debugkit.findings import first_line
from lightning_debugkit.loaders.forks import reopen_files
from lightning_debugkit.loaders.inspection import reachable
from lightning_debugkit.machine import exit_name
from lightning_debugkit.preflight import open_files
from lightning_debugkit.preflight.guard import GUARD
from lightning_debugkit.run import rng
from lightning_debugkit.trees import is_a

T = TypeVar("T")

USE_THE_COMMAND = "run `debugkit check SCRIPT` instead"
_RESULT = "result.pickle"
_WORK = "work.pt"
_FORK_IS_USELESS = 75
_ORPHAN_SECONDS = 30
_OMP_PAUSE_HARD = 2

is_copy = False
"""Whether this is a new interpreter, which has the script's classes but cannot import them."""


def obstacle_to_fork(**roots: object) -> str | None:
    """Why a fork of this process could not work with these objects."""
    if sys.platform != "linux" or multiprocessing.current_process().daemon:
        return "this process cannot be forked"
    if torch.cuda.is_initialized() or torch.xpu.is_initialized():
        return "this process already uses the GPU"
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return "this process is already part of a process group"
    for name, value in reachable(**roots):
        started = is_a(value, Executor) and any(map(vars(value).get, ("_threads", "_processes")))
        loading = is_a(value, _BaseDataLoaderIter) and vars(value).get("_workers")
        if started or is_a(value, Pool) or (loading and not name.endswith("._iterator")):
            return f"a fork would lack the threads or processes of {name}"
    return None


def call_in_fork(work: Callable[[], T], folder: Path, device: torch.device | None) -> T | None:
    """The result, or ``None`` if the fork is of no use. Exceptions are passed on.

    The work runs a backward pass on ``device``. Without one, it starts ranks.
    """
    open_files.flush_all()  # or both processes would write what is buffered
    threads = torch.get_num_threads() if _end_openmp_threads() else 1
    start_method = multiprocessing.get_start_method(allow_none=True)
    prepare = partial(_prepare_fork, threads, start_method, rng.get_state(), device)
    process = multiprocessing.get_context("fork").Process(target=_serve, args=(prepare, work, folder, os.getpid()))
    process.start()
    _wait(process, process.join)
    return None if process.exitcode == _FORK_IS_USELESS else _result(folder, process.exitcode or 0)


def call_in_new_interpreter(work: Callable[[], T], folder: Path, obstacle: str) -> T:
    """The result of a pickled copy of ``work``. Exceptions are passed on.

    Raises:
        ValueError: If no such copy can be made. The message begins with ``obstacle``.
    """
    cells = {name: entry for name, entry in linecache.cache.items() if len(entry) > 1 and entry[1] is None}
    state = rng.get_state(), torch.get_default_dtype(), cells, sys.argv
    try:
        # Unlike pickle, torch.save keeps the tensors that are views of one storage together.
        torch.save((state, work), folder / _WORK, SimpleNamespace(__name__="cloudpickle", Pickler=_Pickler))
    except Exception as error:
        raise ValueError(f"{obstacle}, and {_cannot_be_copied(error)}") from None
    search_path = os.pathsep.join(map(str, [*sys.path, Path(__file__).parents[2]]))
    start = f"from {__name__} import main; main({str(folder)!r}, {os.getpid()})"
    environment = os.environ | {"PYTHONPATH": search_path}
    process = subprocess.Popen([sys.executable, "-P", "-c", start], stdin=subprocess.DEVNULL, env=environment)
    _wait(process, process.wait)
    return _result(folder, process.returncode)


def main(folder: str, parent: int) -> None:
    """What the new interpreter runs."""
    global is_copy
    is_copy = True

    def load_and_work() -> Any:
        try:
            (random_state, dtype, cells, sys.argv), work = torch.load(Path(folder, _WORK), weights_only=False)
        except Exception as error:
            raise ValueError(_cannot_be_copied(error)) from None
        linecache.cache.update(cells)
        torch.set_default_dtype(dtype)
        rng.set_state(random_state)
        return work()

    _serve(lambda: None, load_and_work, Path(folder), parent)


def _cannot_be_copied(error: Exception) -> str:
    return f"the arguments of check cannot be copied to a new process ({first_line(error)}): {USE_THE_COMMAND}"


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: object) -> Any:
        if isinstance(value, CodeType):  # cloudpickle would drop the file's name, and with it the user's line
            return marshal.loads, (marshal.dumps(value),)
        if isinstance(value, DataLoader) and value._iterator is not None:
            return object.__new__, (type(value),), vars(value) | {"_iterator": None}
        return super().reducer_override(value)


def _end_openmp_threads() -> bool:
    """A fork would wait forever for GNU OpenMP's idle threads. Here they start again when they are next needed."""
    libraries = {row.split(maxsplit=5)[-1] for row in open_files.memory_maps() if "/libgomp" in row}
    try:
        return all(ctypes.CDLL(library).omp_pause_resource_all(_OMP_PAUSE_HARD) == 0 for library in libraries)
    except (OSError, AttributeError):  # it is older than OpenMP 5
        return False


def _prepare_fork(threads: int, start_method: str | None, state: rng.RngState, device: torch.device | None) -> None:
    """Undo what forking has changed, and stop sharing what it has not."""
    torch.set_num_threads(threads)
    rng.set_state(state)
    multiprocessing.set_start_method(start_method, force=True)
    vars(multiprocessing.forkserver._forkserver)["_forkserver_pid"] = None  # that server is not this one's child
    reopen_files(also_writable=True)
    if device is None and torch.cuda._is_in_bad_fork():  # Lightning would refuse to fork the ranks
        os._exit(_FORK_IS_USELESS)
    if device is not None:
        try:
            with torch.inference_mode(False), torch.enable_grad():
                torch.ones(1, device=device, requires_grad=True).sum().backward()
        except RuntimeError:  # the parent has started the device's driver, or autograd's threads
            os._exit(_FORK_IS_USELESS)


def _serve(prepare: Callable[[], None], work: Callable[[], Any], folder: Path, parent: int) -> NoReturn:
    """It ends without running exit handlers and finalizers, which would clean up what the parent still uses."""
    try:
        signal.signal(signal.SIGINT, _interrupt_once)
        threading.Thread(target=_follow, args=(psutil.Process(parent),), daemon=True).start()
        prepare()
        outcome = pickle.dumps(work())
    except BaseException as error:
        outcome = _pickled_error(error)
    try:
        (folder / _RESULT).write_bytes(outcome)
        sys.stdout.flush()
        sys.stderr.flush()
        GUARD.finish_files()
    finally:
        os._exit(0)


def _interrupt_once(*_: object) -> NoReturn:
    """A Ctrl-C arrives twice: from the terminal, and from the parent."""
    signal.signal(signal.SIGINT, lambda *_: None)
    raise KeyboardInterrupt


def _follow(parent: psutil.Process) -> None:
    """End the check if the parent is gone."""
    with suppress(psutil.Error):
        while parent.is_running() and parent.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.5)
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(_ORPHAN_SECONDS)
    os._exit(1)


def _pickled_error(error: BaseException) -> bytes:
    note = f"In the process of the check:\n{''.join(traceback.format_exception(error))}"
    try:
        copy = pickle.loads(pickle.dumps(error))
    except Exception:
        copy = RuntimeError(first_line(error))
    copy.__notes__ = [note]
    return pickle.dumps(copy)


def _wait(process: Any, join: Callable[[], object]) -> None:
    """The first Ctrl-C lets the child finish its report. The second does not."""
    try:
        try:
            join()
        except KeyboardInterrupt:
            if os.name == "posix":
                with suppress(ProcessLookupError):
                    os.kill(process.pid, signal.SIGINT)
            join()
    except BaseException:
        process.kill()
        join()
        raise


def _result(folder: Path, exit_code: int) -> Any:
    if not (folder / _RESULT).exists():
        raise RuntimeError(f"the process of the check {exit_name(exit_code)}")
    outcome = pickle.loads((folder / _RESULT).read_bytes())
    if isinstance(outcome, BaseException):
        raise outcome
    return outcome
