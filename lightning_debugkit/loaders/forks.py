"""What a forked process shares with its parent, and should not."""

from __future__ import annotations

import os
import socket
import stat
from contextlib import suppress

import psutil
from torch import Tensor

from lightning_debugkit.loaders.inspection import reachable

_CONNECTIONS = {
    *("h5py", "tables", "netCDF4", "lmdb", "shelve", "dbm", "gzip", "bz2", "lzma"),
    *("socket", "sqlite3", "psycopg", "psycopg2", "pymongo"),
}
"""Their objects hold a file or a connection that two processes cannot use at once."""


def unshareable(**roots: object) -> str | None:
    """The name of a connection, or of a tensor on a GPU."""
    for name, value in reachable(**roots):
        package = str(type(value).__module__).partition(".")[0]
        if package in _CONNECTIONS or (isinstance(value, Tensor) and not value.is_cpu):
            return name
    return None


def reopen_files(*, also_writable: bool) -> None:
    """In a fork on Linux: read each open file at a position of one's own, so that the parent's does not move."""
    for file in psutil.Process().open_files():
        if file.mode == "r" or (also_writable and file.mode.endswith("+")):
            with suppress(OSError):
                own = os.open(f"/proc/self/fd/{file.fd}", file.flags & (os.O_ACCMODE | os.O_APPEND))
                os.lseek(own, file.position, os.SEEK_SET)
                os.dup2(own, file.fd, os.get_inheritable(file.fd))
                os.close(own)


def drop_connections() -> None:
    """In a fork on Linux: let go of the parent's TCP connections, on which two processes would get mixed answers."""
    timeout = socket.getdefaulttimeout()
    socket.setdefaulttimeout(None)  # or a look at a socket would make it non-blocking, for the parent too
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        is_open = os.path.lexists(f"/proc/self/fd/{descriptor}")  # that of the listing itself is closed by now
        if descriptor > 2 and is_open and stat.S_ISSOCK(os.fstat(descriptor).st_mode):
            with socket.socket(fileno=os.dup(descriptor)) as shared, socket.socket() as unconnected:
                if shared.family in (socket.AF_INET, socket.AF_INET6) and shared.type == socket.SOCK_STREAM:
                    os.dup2(unconnected.fileno(), descriptor, inheritable=False)
    socket.setdefaulttimeout(timeout)
