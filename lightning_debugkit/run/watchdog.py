"""The one background thread of a run."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass


@dataclass
class _Task:
    name: str
    action: Callable[[], None]
    seconds: float
    pause: float
    due: float


class Watchdog:
    """Runs a few tasks, each at its own interval, also while the training thread is stuck."""

    def __init__(self, on_fault: Callable[[str, Exception], None]) -> None:
        self._tasks: list[_Task] = []
        self._on_fault = on_fault
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, name="debugkit-watchdog", daemon=True)

    def every(self, seconds: float, name: str, action: Callable[[], None], *, first: float | None = None) -> None:
        """Add a task. With ``first``, the pauses start at that and double until they reach ``seconds``."""
        self._tasks.append(_Task(name, action, seconds, first or seconds, time.monotonic() + (first or seconds)))

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        if self._thread.is_alive():
            self._thread.join()

    def _run(self) -> None:
        while self._tasks and not self._stopped.wait(
            max(0.0, min(task.due for task in self._tasks) - time.monotonic())
        ):
            for task in [task for task in self._tasks if task.due <= time.monotonic()]:
                try:
                    task.action()
                except Exception as error:
                    self._tasks.remove(task)
                    self._on_fault(task.name, error)
                task.pause = min(task.seconds, 2 * task.pause)
                task.due = time.monotonic() + task.pause
