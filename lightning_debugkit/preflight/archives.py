"""HDF5, zip and compressed files, which cannot be read if the process that writes them ends without closing them."""

from __future__ import annotations

import os
import signal
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

_CLASSES = (("zipfile", "ZipFile"), ("gzip", "GzipFile"), ("bz2", "BZ2File"), ("lzma", "LZMAFile"))
_MAX_SECONDS = 60


class Archive(NamedTuple):
    descriptor: int
    close: Callable[[], None]


def open_archives(instances: Callable[..., list[Any]]) -> Iterator[Archive]:
    """Those of this process. ``instances`` gives the live objects of some classes."""
    kinds = [getattr(sys.modules[module], name) for module, name in _CLASSES if module in sys.modules]
    for item in instances(*kinds):
        with suppress(AttributeError, OSError, ValueError):  # it is closed, or in memory
            yield Archive(getattr(item, "fp", item).fileno(), item.close)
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
