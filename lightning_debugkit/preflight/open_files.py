"""Files, memory maps and databases that were opened for writing before the guard could see it."""

from __future__ import annotations

import ctypes
import gc
import io
import mmap
import os
import sqlite3
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import psutil

from lightning_debugkit.preflight.scratch import Refused, ScratchFiles

_MAP_FIXED = 0x10
_MAP_NORESERVE = 0x4000
_STREAMS = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom, io.FileIO)


class OpenFiles:
    """What can change a file without naming it, each with a switch that keeps its writes from the file."""

    def __init__(self) -> None:
        self.mapped: set[str] = set()
        self._switches: dict[object, Callable[[bool], None]] = {}
        self._switched: set[int] = set()
        """The descriptors of the streams that have a switch."""

    def protect(self, on: bool) -> None:
        for switch in self._switches.values():
            switch(on)

    def find_more(self, paths: dict[int, str], scratch: ScratchFiles, is_free: Callable[[str], bool]) -> None:
        """``paths`` are those of the user's files that are open for writing, by descriptor."""
        for stream in instances(io.FileIO) if paths else ():
            if not stream.closed and stream.writable() and stream.fileno() in paths and stream not in self._switches:
                real = os.dup(stream.fileno())
                self._switches[stream] = _stream_switch(stream, real, paths[stream.fileno()], scratch)
                self._switched |= {stream.fileno(), real}
        connections = instances(sqlite3.Connection) if paths else []
        for connection in connections:
            self._switches[connection] = partial(_make_read_only, connection)
        for row in _shared_maps():
            path = row.split(maxsplit=5)[-1]
            # torch.from_file keeps no descriptor. What else is mapped without one, under /dev, is shared memory.
            if path in paths.values() or (os.path.isfile(path) and not path.startswith("/dev/") and not is_free(path)):
                self._switches[row] = partial(_map_again, row, os.open(path, os.O_RDWR))
                self.mapped.add(path)
        for descriptor, path in paths.items() if sys.platform == "linux" else ():
            has_switch = descriptor in self._switched or path in self.mapped
            if not has_switch and not (connections and _may_be_sqlite(descriptor, path)):
                point_at_copy(descriptor, path, scratch)
        self.protect(True)


def flush_all() -> None:
    """Write out what the file objects of this process have buffered."""
    if writable_files():
        _flush(instances(*_STREAMS))


def _flush(streams: list[io.IOBase]) -> None:
    for stream in streams:
        with suppress(OSError, ValueError, RuntimeError):  # it is closed or detached
            if stream.writable():
                stream.flush()


def instances(*kinds: type) -> list[Any]:
    """All live objects of these classes. None of their code runs."""
    wanted: set[type] = set(kinds).union(*map(type.__subclasses__, kinds))
    return [item for item in gc.get_objects() if type(item) in wanted]


def writable_files(pid: int | None = None) -> dict[int, str]:
    """The paths of the regular files that may be open for writing, by descriptor, less those of stdout and stderr."""
    files = [file for file in psutil.Process(pid).open_files() if getattr(file, "mode", "w") != "r"]
    terminal = {file.path for file in files if file.fd in (1, 2)}
    return {file.fd: file.path for file in files if file.path not in terminal}


def _open_copy(path: str, flags: int, scratch: ScratchFiles) -> int:
    """A file that is too large to copy can only be read."""
    try:
        return os.open(scratch.for_writing(path, flags), flags)
    except Refused:
        return os.open(path, os.O_RDONLY)


def point_at_copy(descriptor: int, path: str, scratch: ScratchFiles) -> None:
    """For a descriptor of compiled code, such as HDF5's. It is for good: what that code has cached fits the copy."""
    import fcntl

    flags = fcntl.fcntl(descriptor, fcntl.F_GETFL) & (os.O_WRONLY | os.O_RDWR | os.O_APPEND)
    copy = _open_copy(path, flags, scratch)
    os.lseek(copy, os.lseek(descriptor, 0, os.SEEK_CUR), os.SEEK_SET)
    os.dup2(copy, descriptor, inheritable=False)
    os.close(copy)


def _may_be_sqlite(descriptor: int, path: str) -> bool:
    with suppress(OSError):  # it cannot be read
        return path.endswith(("-wal", "-shm", "-journal")) or os.pread(descriptor, 6, 0) in (b"SQLite", b"")
    return False


def _stream_switch(raw: io.FileIO, real: int, path: str, scratch: ScratchFiles) -> Callable[[bool], None]:
    """A switch that points the descriptor at a copy, and back at ``real``."""
    buffers = [item for item in gc.get_referrers(raw) if type(item) in _STREAMS]
    layers = [item for item in gc.get_referrers(*buffers) if type(item) in _STREAMS] + buffers
    _flush(layers)
    flags = os.O_RDWR if raw.readable() else os.O_WRONLY
    if "a" in raw.mode:
        flags |= os.O_APPEND
    copy = _open_copy(path, flags, scratch)

    def switch(on: bool) -> None:
        if raw.closed:  # its descriptor may be another file's by now
            return
        _flush(layers)
        target = copy if on else real
        if on or raw.readable():
            os.lseek(target, raw.tell(), os.SEEK_SET)
        os.dup2(target, raw.fileno(), inheritable=False)

    return switch


def _make_read_only(connection: sqlite3.Connection, on: bool) -> None:
    """SQLite writes its journal by name, so its descriptor cannot be pointed at a copy."""
    with suppress(sqlite3.Error):  # it is closed, or another thread's
        if any(row[-1] for row in sqlite3.Cursor(connection).execute("PRAGMA database_list")):
            connection.execute(f"PRAGMA query_only = {on}")


def memory_maps() -> list[str]:
    if sys.platform != "linux":
        return []
    with open("/proc/self/maps", errors="surrogateescape") as file:
        return file.read().splitlines()


def _shared_maps() -> list[str]:
    return [row for row in memory_maps() if " rw-s " in row and not row.endswith("-shm")]  # that is SQLite's index


def _map_again(row: str, descriptor: int, private: bool) -> None:
    """Map the addresses in a row of /proc/self/maps again, copy-on-write or shared."""
    span, _, offset, _, _, path = row.split(maxsplit=5)
    if not any(other.startswith(span) and other.endswith(path) for other in memory_maps()):
        return  # it has been closed
    start, end = (int(number, 16) for number in span.split("-"))
    c_mmap = ctypes.CDLL(None).mmap
    c_mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long)
    c_mmap.restype = ctypes.c_void_p
    flags = _MAP_FIXED | (mmap.MAP_PRIVATE | _MAP_NORESERVE if private else mmap.MAP_SHARED)
    if c_mmap(start, end - start, mmap.PROT_READ | mmap.PROT_WRITE, flags, descriptor, int(offset, 16)) != start:
        raise Refused(f"to go on with a writable memory map of {path}")
