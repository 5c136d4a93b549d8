"""Acting on a package once the user imports it. Importing it sooner would take time, and precede their set-up."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import find_spec
from types import ModuleType
from typing import Any, TypeVar

from lightning_debugkit.patches import Patch
from lightning_debugkit.source import is_library_file

T = TypeVar("T")

_IMPORT = Patch(
    "the import of torch, Lightning, Accelerate, transformers or a file format's library",
    "exec_module",
    "`watch` and the commands",
    "Adapts to a package only when the script imports it, through an entry in `sys.meta_path`. "
    "The process of `check()` has it too.",
)


class _Finder:
    """Acts after a module's import, or after that of the installed package that brings torch in.

    That package is still half made when torch is complete, and the action may need it.
    """

    def __init__(self, name: str, action: Callable[[ModuleType], None]) -> None:
        self._name = name
        self._action = action
        self._busy = False

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        def execute(original: Callable[[ModuleType], None], module: ModuleType) -> None:
            patch.remove()
            if name == self._name:
                self._unseen(original, module)
                return self._action(module)
            try:
                return self._unseen(original, module)
            finally:  # the script may go on without an optional package
                if "torch" in sys.modules:
                    self._action(sys.modules["torch"])

        awaits_torch = self._name == "torch" and "torch" not in sys.modules
        if self._busy or not (name == self._name or awaits_torch):
            return None
        spec = self._unseen(find_spec, name)
        if spec is not None and spec.loader is not None and (name == self._name or _is_installed(spec)):
            patch = _IMPORT.install(spec.loader, execute)
        return spec

    def _unseen(self, function: Callable[[Any], T], argument: object) -> T:
        self._busy = True
        try:
            return function(argument)
        finally:
            self._busy = False


def _is_installed(spec: ModuleSpec) -> bool:
    return isinstance(spec.loader, SourceFileLoader) and is_library_file(spec.loader.path)


@contextmanager
def when_imported(name: str, action: Callable[[ModuleType], None]) -> Iterator[None]:
    """Call ``action`` with a module: now if it is imported, or else when that happens within the block."""
    if name in sys.modules:
        action(sys.modules[name])
        yield
        return
    sys.meta_path.insert(0, finder := _Finder(name, action))
    try:
        yield
    finally:
        sys.meta_path.remove(finder)
