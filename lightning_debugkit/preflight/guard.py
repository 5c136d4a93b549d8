"""The guard that keeps the steps and hooks of a check from changing files.

The usual calls get paths in a scratch folder, so that they succeed. An audit hook refuses what Python would change in
any other way. Neither can be taken off again, so this is only for a process that is thrown away.
"""

from __future__ import annotations

import itertools
import logging
import multiprocessing
import os
import shutil
import sqlite3
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from pkgutil import resolve_name
from types import ModuleType
from typing import Any, Self

from lightning_debugkit import source
from lightning_debugkit.findings import listed, short_path, text_of
from lightning_debugkit.import_hook import when_imported
from lightning_debugkit.patches import Patch
from lightning_debugkit.preflight.archives import finish_archives, finish_shelves
from lightning_debugkit.preflight.open_files import OpenFiles, point_at_copy, writable_files
from lightning_debugkit.preflight.scratch import Refused, ScratchFiles
from lightning_debugkit.run.exceptions import chain

Function = Callable[..., Any]

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND
_FLAGS_OF_MODE = {"w": os.O_CREAT | os.O_TRUNC, "a": os.O_CREAT, "x": os.O_CREAT | os.O_EXCL, "+": os.O_RDWR}
_MODE_FOLLOWS = ""
_OPENERS: list[tuple[str, str, int, str, str]] = [
    # The owner, its function, the position and the name of the path, and the mode in which that is opened.
    *(("os:", name, 0, "path", "r") for name in ("stat", "lstat", "readlink", "access", "chdir", "listxattr")),
    ("os:", "open", 0, "path", _MODE_FOLLOWS),
    ("os:", "truncate", 0, "path", "r+"),
    ("io:", "open", 0, "file", _MODE_FOLLOWS),
    ("sqlite3:", "connect", 0, "database", "a+"),
    ("torch:_C", "PyTorchFileWriter", 0, "file_name", "w"),
    ("torch:", "load", 0, "f", "r"),
    ("torch:jit", "load", 0, "f", "r"),
    ("torch:_C.ScriptModule", "save", 1, "filename", "w"),
    ("torch:jit.ScriptFunction", "save", 1, "filename", "w"),
    ("torch:profiler.profile", "export_chrome_trace", 1, "path", "w"),
    ("safetensors:", "serialize_file", 1, "filename", "w"),
    ("safetensors:", "safe_open", 0, "filename", "r"),
    ("numpy:lib._datasource", "open", 0, "path", _MODE_FOLLOWS),
    ("tokenizers:Tokenizer", "save", 1, "path", "w"),
    ("tables:", "open_file", 0, "filename", _MODE_FOLLOWS),
    ("pyarrow.parquet:ParquetWriter", "__init__", 1, "where", "w"),
    ("cv2:", "imwrite", 0, "filename", "w"),
    ("cv2:", "imread", 0, "filename", "r"),
    ("h5py:File", "__init__", 1, "name", _MODE_FOLLOWS),
]
_CHANGES: dict[str, Callable[[ScratchFiles, str], object]] = {
    "mkdir": ScratchFiles.mkdir,
    "rmdir": ScratchFiles.rmdir,
    "remove": ScratchFiles.remove,
    "unlink": ScratchFiles.remove,
    # A change of a file's attributes is dropped, if the file exists.
    **dict.fromkeys(("chmod", "chown", "chflags", "utime", "setxattr", "removexattr"), ScratchFiles.for_reading),
}
FILE_CALLS = Patch(
    "os, io, sqlite3, torch, safetensors, NumPy, tokenizers, OpenCV, h5py, PyTables, pyarrow",
    " ".join(sorted({*(row[1] for row in _OPENERS), *_CHANGES, "rename", "replace", "listdir", "scandir"})),
    "the process of `check`",
    "What steps and hooks change goes to a scratch folder, and is found there again. An audit hook can only refuse.",
)
PROCESSES = Patch(
    "_posixsubprocess and ProcessPoolExecutor",
    "fork_exec submit",
    "the process of `check`",
    "Refuses work for a process that has no guard.",
)

_PATHS_OF_EVENT = {
    **{f"os.{name}": slice(1) for name in (*_CHANGES, "truncate")},
    "os.rename": slice(2),
    "os.link": slice(2),
    "os.symlink": slice(1, 2),
    "open": slice(1),
    "sqlite3.connect": slice(1),
}
_PROGRAM_EVENTS = {"subprocess.Popen", "os.system", "os.exec", "os.posix_spawn", "os.spawn", "os.startfile"}
_EVENTS = {*_PATHS_OF_EVENT, *_PROGRAM_EVENTS, "tempfile.mkstemp", "tempfile.mkdtemp"}
_START_FOR_OTHERS = ("lightning_debugkit", "subprocess", "os", "multiprocessing")
_MAY_START_PROGRAMS = {"torch", "triton", "deepspeed", "ctypes", "platform"}
"""They run compilers, and ask about the machine."""
_REPORT_WRITERS = tuple(
    f"lightning_debugkit.{name}" for name in ("report.", "adapters.report_handle", "environment_options")
)


class _ThreadState(threading.local):
    lifted = False
    busy = False
    """Whether the guard itself is using the file system."""


class FileGuard:
    """The guard of this process. It does nothing before `start`."""

    def __init__(self) -> None:
        self.on = False
        self.scratch = ScratchFiles("")
        self.before_shared_write: Callable[[], None] | None = None
        """Called before a file is opened for writing that another process may be writing too."""
        self._open_files = OpenFiles()
        self._thread = _ThreadState()
        self._installed = False
        self._import_hooks = ExitStack()
        self._paused = False
        """Whether all threads may change files, as in a process that loads samples."""
        self._free: list[str] = []
        """Files and folders that are not the user's, each with a separator at its end."""
        self._refused: dict[str, None] = {}
        self._older_processes: set[int | None] = set()
        """They have no guard."""

    def start(self, folder: str) -> None:
        if not self._paused:
            self.scratch = ScratchFiles(os.path.realpath(folder))
        self._paused = False
        self._free = [os.path.join(os.path.realpath(free), "") for free in (folder, *_library_caches())]
        self._older_processes = {process.pid for process in multiprocessing.active_children()}
        if not self._installed:
            self._install()
        self.on = True
        self.protect_open_files()

    def pause(self) -> None:
        """Let files change until the next `start`. Those that were added in the scratch folder are still found."""
        self._open_files.protect(False)
        self._open_files = OpenFiles()
        self._paused = self.on

    def stop(self) -> None:
        self.pause()
        self.on = self._paused = False

    def protect_open_files(self) -> None:
        with self._busy():
            finish_shelves(self.scratch)
            paths = {descriptor: path for descriptor, path in writable_files().items() if not self._is_free(path)}
            for descriptor in finish_archives(paths):
                point_at_copy(descriptor, paths.pop(descriptor), self.scratch)
            self._open_files.find_more(paths, self.scratch, self._is_free)

    def finish_files(self) -> None:
        """Before this process ends without closing its files."""
        with self._busy():
            finish_shelves(self.scratch)
            finish_archives(writable_files())

    @contextmanager
    def lifted(self) -> Iterator[None]:
        """Let this thread, and any process that it forks, change files. It still finds those that a hook has added."""
        was_lifted = self._thread.lifted
        self._thread.lifted = True
        self._open_files.protect(False)
        try:
            yield
        finally:
            self._open_files.protect(not was_lifted)
            self._thread.lifted = was_lifted

    def held_back(self) -> list[str]:
        """What would have happened without the guard, in words."""
        with self._busy():
            changes = {
                "writing": self.scratch.written(),
                "removing": self.scratch.removed(),
                "any change to the memory map of": self._open_files.mapped,
            }
        lines = [f"{what} {listed(map(short_path, sorted(paths)), 12)}" for what, paths in changes.items() if paths]
        return lines + [f"{what} (refused)" for what in list(self._refused)[:12]]

    def caused(self, error: BaseException) -> bool:
        """Whether an error comes from a refusal, or from compiled code that cannot see into the scratch folder."""
        for link in chain(error):
            if isinstance(link, Refused):
                return True
            if self.on and getattr(link, "sqlite_errorcode", None) == sqlite3.SQLITE_READONLY:
                self._refused["writing to an open SQLite database"] = None
                return True
            if self.on and "bad file descriptor" in text_of(link).lower():
                self._refused["writing to an open file that is too large to copy"] = None
                return True
            from_python = isinstance(link, OSError) and link.filename is not None
            if self.scratch.places and not from_python and "no such file" in text_of(link).lower():
                return True
        return False

    @contextmanager
    def _busy(self) -> Iterator[None]:
        was_busy = self._thread.busy
        self._thread.busy = True
        try:
            yield
        except Refused as refusal:
            self._refused[refusal.args[0]] = None
            raise
        finally:
            self._thread.busy = was_busy

    def _is_free(self, path: str) -> bool:
        is_device = path.startswith(("/dev/", "/proc/", "/sys/")) and not path.startswith("/dev/shm/")
        return is_device or (path + os.sep).startswith(tuple(self._free))

    def _absolute(self, path: str | bytes | os.PathLike[str]) -> str:
        with self._busy():
            folder, name = os.path.split(os.path.abspath(os.fsdecode(path)))
            return os.path.join(os.path.realpath(folder), name)

    def _guarded(self, path: object, *, writing: bool = True) -> str | None:
        """The absolute path, if a call with it belongs in the scratch folder."""
        if not self.on or self._thread.busy or not isinstance(path, str | bytes | os.PathLike) or not os.fspath(path):
            return None
        lifted = self._thread.lifted or self._paused
        only_if_changed = lifted or not writing
        if only_if_changed and not self.scratch.places:
            return None
        full = self._absolute(path)
        with self._busy():
            if only_if_changed and full not in self.scratch.places:
                return None
            if (lifted and os.path.lexists(full)) or self._is_free(full):
                return None
        return None if any(caller.startswith(_REPORT_WRITERS) for caller in _callers()) else full

    def _open(self, position: int, name: str, mode: str, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        path = args[position] if len(args) > position else kwargs.get(name)
        if kwargs.get("dir_fd") is not None or (name == "database" and (kwargs.get("uri") or _is_in_memory(path))):
            return original(*args, **kwargs)  # it is left to the audit hook
        given = args[position + 1] if len(args) > position + 1 else kwargs.get("flags", kwargs.get("mode", "r"))
        flags = _flags_of(mode or given)
        is_text_log = name == "file" and given in ("a", "at")  # any number of processes may append lines
        if self.before_shared_write and flags & _WRITING and not is_text_log and self._may_be_shared(path, flags):
            self.before_shared_write()
        if full := self._guarded(path, writing=bool(flags & _WRITING)):
            with self._busy():
                place = self.scratch.for_writing(full, flags) if flags & _WRITING else self.scratch.for_reading(full)
            if name in kwargs:
                kwargs[name] = place
            else:
                args = (*args[:position], place, *args[position + 1 :])
        return original(*args, **kwargs)

    def _may_be_shared(self, path: object, flags: int) -> bool:
        """A new file that is written from its start is rather one sample's own."""
        if self._thread.busy or not isinstance(path, str | bytes | os.PathLike):
            return False
        is_rewritten = flags & (os.O_TRUNC | os.O_EXCL)
        return not self._is_free(self._absolute(path)) and (not is_rewritten or os.path.isfile(path))

    def _change(self, change: Function, original: Function, /, path: object, *args: object, **kwargs: object) -> None:
        if kwargs.get("dir_fd") is None and (full := self._guarded(path)):
            with self._busy():
                change(self.scratch, full)
        else:
            original(path, *args, **kwargs)

    def _rename(self, original: Function, src: str, dst: str, **folders: int) -> None:
        old = self._guarded(src)
        new = self._guarded(dst)
        if folders or new is None or (old is None and os.path.isdir(src)):
            original(src, dst, **folders)  # if the audit hook refuses that, shutil.move makes a copy
            return
        with self._busy():
            if old is None:  # a temporary file
                shutil.move(src, self.scratch.for_writing(new, _flags_of("w")))
            else:
                self.scratch.rename(old, new)

    def _list(self, scans: bool, original: Function, path: object = ".") -> object:
        if self.on and not self._thread.busy and self.scratch.places and isinstance(path, str | os.PathLike):
            full = self._absolute(path)
            if self._guarded(full, writing=False) or self.scratch.changed_in(full):
                with self._busy():
                    names = self.scratch.listdir(full)
                return _Entries(_Entry(os.path.join(path, name)) for name in names) if scans else names
        return original(path)

    def _start_program(self, original: Function, /, *args: object) -> object:
        """multiprocessing and joblib start an interpreter without an audit event."""
        self._audit("os.exec", ())
        return original(*args)

    def _submit(self, original: Function, pool: ProcessPoolExecutor, /, *args: object, **kwargs: object) -> object:
        if self._older_processes.intersection(pool._processes or ()):
            self._audit("os.exec", ())
        return original(pool, *args, **kwargs)

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event not in _EVENTS or not self.on or self._thread.busy or self._thread.lifted or self._paused:
            return
        if event.startswith("tempfile."):
            if os.path.dirname(arguments[0]) == tempfile.gettempdir():
                self._free.append(os.path.join(self._absolute(arguments[0]), ""))
        elif event in _PROGRAM_EVENTS:
            packages = (caller.partition(".")[0] for caller in _callers())
            starter = next((name for name in packages if name not in _START_FOR_OTHERS), "")
            is_tracker = any(caller.endswith("resource_tracker") for caller in _callers())
            if starter not in _MAY_START_PROGRAMS and not is_tracker:
                self._refuse("starting another program")
        elif _changes_a_file(event, arguments):
            for full in filter(None, map(self._guarded, arguments[_PATHS_OF_EVENT[event]])):
                self._refuse(f"{event} of {short_path(full)}")

    def _refuse(self, what: str) -> None:
        if line := source.user_line(source.stack()):
            what = f"{what} at {line}"
        self._refused[what] = None
        raise Refused(what)

    def _install(self) -> None:
        self._installed = True
        sys.dont_write_bytecode = True
        handlers: dict[tuple[str, str], Function] = {
            **{row[:2]: partial(self._open, *row[2:]) for row in _OPENERS},
            **{("os:", name): partial(self._change, change) for name, change in _CHANGES.items()},
            ("os:", "rename"): self._rename,
            ("os:", "replace"): self._rename,
            ("os:", "listdir"): partial(self._list, False),
            ("os:", "scandir"): partial(self._list, True),
        }
        patches = {}

        def patch_module(module_name: str, _: ModuleType) -> None:
            for (owner, name), handler in handlers.items():
                if owner.partition(":")[0] == module_name and hasattr(resolve_name(owner), name):
                    patch = FILE_CALLS.install(resolve_name(owner), handler, name)
                    patches[id(patch.__wrapped__)] = patch

        # pandas and transformers import a writer only when they save.
        for module_name in {owner.partition(":")[0] for owner, _ in handlers}:
            self._import_hooks.enter_context(when_imported(module_name, partial(patch_module, module_name)))
        PROCESSES.install(ProcessPoolExecutor, self._submit, "submit")
        if posix := sys.modules.get("_posixsubprocess"):
            PROCESSES.install(posix, self._start_program, "fork_exec")
        _replace_references(patches)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._after_fork)
        sys.addaudithook(self._audit)

    def _after_fork(self) -> None:
        if self._thread.lifted:
            self._paused = True
            self._open_files = OpenFiles()


class _Entry:
    """An ``os.DirEntry`` of a folder that has changed."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.name = os.path.basename(path)
        self.is_symlink = partial(os.path.islink, path)
        self.is_junction = lambda: False
        self.stat = partial(os.stat, path)

    def __fspath__(self) -> str:
        return self.path

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isdir(self.path) and (follow_symlinks or not self.is_symlink())

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isfile(self.path) and (follow_symlinks or not self.is_symlink())


class _Entries(itertools.chain):  # type: ignore[type-arg]
    """What ``os.scandir`` returns."""

    def __enter__(self) -> Self:
        return self

    def close(self, *_: object) -> None:
        pass

    __exit__ = close


def _callers() -> Iterator[str]:
    return (str(frame.f_globals.get("__name__")) for frame, _ in source.stack())


def _flags_of(mode: str | int) -> int:
    if isinstance(mode, int):
        return mode
    return sum({_FLAGS_OF_MODE.get(letter, 0) for letter in str(mode)})


def _is_in_memory(database: object) -> bool:
    return ":memory:" in str(database) or "mode=memory" in str(database)


def _changes_a_file(event: str, arguments: tuple[Any, ...]) -> bool:
    path = arguments[0]
    if event == "open":  # a pipe or a socket is no file
        return bool(arguments[2] & _WRITING) and (os.path.isfile(path) or not os.path.exists(path))
    return event != "sqlite3.connect" or not (_is_in_memory(path) or "mode=ro" in str(path))


def _library_caches() -> list[str]:
    """Where libraries keep downloads and compiled kernels, which a hook may need."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    defaults: dict[str, str | Path] = {
        "HF_HOME": cache / "huggingface",
        "TORCH_EXTENSIONS_DIR": cache / "torch_extensions",
        "TRITON_CACHE_DIR": os.path.expanduser("~/.triton"),
    }
    folders = [os.path.realpath(os.environ.get(name) or default) for name, default in defaults.items()]
    folders.append(os.path.realpath(Path(os.environ.get("TORCH_HOME") or cache / "torch", "hub")))
    return [folder for folder in folders if not Path.cwd().is_relative_to(folder)]


def _replace_references(patches: dict[int, Any]) -> None:
    """Also patch ``from os import remove`` and its like. The import system's own modules stay as they are."""
    for name, module in list(sys.modules.items()):
        if name not in ("posix", "nt", "_io") and issubclass(type(module), ModuleType):
            names = object.__getattribute__(module, "__dict__")  # a lazy module would load itself
            if not patches.keys().isdisjoint(map(id, list(names.values()))):  # this halves the time in a fork
                names.update({key: patches[id(value)] for key, value in list(names.items()) if id(value) in patches})
    for method in vars(vars(tempfile)["_TemporaryFileCloser"]).values():  # it has `os.unlink` as a default argument
        if defaults := getattr(method, "__defaults__", None):
            method.__defaults__ = tuple(patches.get(id(value), value) for value in defaults)
    for reference in vars(logging)["_handlerList"]:  # a file's handler keeps `open`, for a late start or a rollover
        if "_builtin_open" in (held := getattr(reference(), "__dict__", {})):
            held["_builtin_open"] = open
    os.supports_follow_symlinks.update([patches.get(id(item), item) for item in os.supports_follow_symlinks])
    # rmtree is to name its files by path, and not by the descriptor of their folder.
    vars(shutil).update(_use_fd_functions=False, _rmtree_impl=vars(shutil).get("_rmtree_unsafe"))


GUARD = FileGuard()
