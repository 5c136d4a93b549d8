"""Archives and HDF5 files, which cannot be read if the process that writes them never closes them."""

from __future__ import annotations

import os
import signal
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from operator import attrgetter
from typing import Any, NamedTuple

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


def open_archives(instances: Callable[..., list[Any]]) -> Iterator[Archive]:
    """Those of this process. ``instances`` gives the live objects of some classes."""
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


def call_in_fork(calls: Iterable[Callable[[], None]]) -> None:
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
