"""Archives, HDF5 files and shelves, which cannot be read if the process that writes them never closes them."""

from __future__ import annotations

import os
import signal
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from operator import attrgetter
from typing import NamedTuple

import psutil

from lightning_debugkit.preflight.open_files import flush_all, instances, writable_files
from lightning_debugkit.preflight.scratch import ScratchFiles

_CLASSES = (
    ("tarfile", "TarFile", "fileobj.fileno"),
    ("zipfile", "_ZipWriteFile", "_fileobj.fileno"),
    ("zipfile", "ZipFile", "fp.fileno"),
    ("gzip", "GzipFile", "fileno"),
    ("bz2", "BZ2File", "fileno"),
    ("lzma", "LZMAFile", "fileno"),
)
"""Module, class and the way to the descriptor, in the order in which they must be closed."""
_MAX_SECONDS = 60


class Archive(NamedTuple):
    descriptor: int
    close: Callable[[], None]


def finish_archives(paths: dict[int, str]) -> set[int]:
    """Leave the archives among these open files on disk as if they were closed now.

    Returns their descriptors, which must write no more. What the parent process has open is for it to close.
    """
    if not paths or sys.platform != "linux":
        return set()
    inherited: set[str] = set()
    with suppress(psutil.Error):
        inherited = set(writable_files(os.getppid()).values())
    own = {descriptor for descriptor, path in paths.items() if path not in inherited}
    found = [archive for archive in _open_archives() if archive.descriptor in own]
    if found:
        flush_all()
        _call_in_fork([*(archive.close for archive in found), flush_all])
    return {archive.descriptor for archive in found}


def finish_shelves(scratch: ScratchFiles) -> None:
    """``shelve`` may write its index only when it is closed. One that a step has changed no longer fits its files."""
    if (dumb := sys.modules.get("dbm.dumb")) is None:
        return
    for shelf in instances(dumb._Database):
        paths = [os.path.realpath(os.fsdecode(path)) for path in (shelf._datfile, shelf._dirfile) if path]
        if not any(path in scratch.places for path in paths):
            shelf.sync()


def _open_archives() -> Iterator[Archive]:
    ways = {getattr(sys.modules[module], name): way for module, name, way in _CLASSES if module in sys.modules}
    items = instances(*ways)
    for kind, way in ways.items():
        for item in items:
            with suppress(AttributeError, OSError, ValueError):  # it is closed, or in memory
                if isinstance(item, kind):
                    yield Archive(attrgetter(way)(item)(), item.close)
    if h5py := sys.modules.get("h5py"):
        # A dataset keeps its file open, also when the File object is gone.
        for part in h5py.h5f.get_obj_ids(types=h5py.h5f.OBJ_FILE | h5py.h5f.OBJ_GROUP | h5py.h5f.OBJ_DATASET):
            file = h5py.File(h5py.h5i.get_file_id(part))
            if file.driver == "sec2":  # the default, and the only one with a plain descriptor
                yield Archive(file.id.get_vfd_handle(), file.close)


def _call_in_fork(calls: Iterable[Callable[[], None]]) -> None:
    """Let the calls finish their files, while this process's objects stay open."""
    if child := os.fork():
        os.waitpid(child, 0)
        return
    try:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(_MAX_SECONDS)  # another thread may have held a lock
        for call in calls:
            with suppress(Exception):
                call()
    finally:
        os._exit(0)
