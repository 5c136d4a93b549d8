"""Samples that write to one file, such as a cache, while the user's loader has no workers and the check has several."""

from __future__ import annotations

import multiprocessing


class SharedWrites:
    """Lets one forked worker at a time write, until the pool has seen that and loads in its own process."""

    def __init__(self) -> None:
        context = multiprocessing.get_context("fork")
        self._lock = context.Lock()
        self._seen = context.RawValue("b", 0)
        self._is_held = False

    @property
    def seen(self) -> bool:
        return bool(self._seen.value)

    def begin(self) -> None:
        """The worker is about to write. It waits until any other that writes has finished."""
        self._seen.value = 1
        if not self._is_held:
            self._lock.acquire()
            self._is_held = True

    def end(self) -> None:
        """The worker has finished its last sample."""
        if self._is_held:
            self._is_held = False
            self._lock.release()
