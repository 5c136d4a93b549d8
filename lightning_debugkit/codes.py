"""The kinds of finding, built in or the user's own."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from pathlib import Path
from types import FrameType
from typing import Any

from lightning_debugkit.findings import Finding, Location, Severity

_PACKAGE = "lightning_debugkit"
FAMILIES = {
    "labels": "Labels, targets and indices",
    "nonfinite": "NaN and Inf",
    "errors": "Other errors",
    "replay": "Other errors",
    "run": "Other errors",
    "learning": "Runs that do not learn",
    "loaders": "Loaders",
    "environment": "Devices, environment and ranks",
    "preflight": "Checking first",
}
"""The folders that may declare a code, and the manual's heading for each."""

_codes: dict[str, Code] = {}
_built_in: dict[str, str] = {}
"""The module that declares each built-in code."""


@dataclass(frozen=True)
class Code:
    """A kind of finding with its explanation. Making one registers it.

    Args:
        name: Lower-case words with hyphens, stating the problem.
        severity: ``error``, ``warning`` or ``note``: what its findings are unless they say otherwise.
        detects: What it detects.
        matters: Why that matters.
        example: A line that causes it.
        fix: How to fix it in general.
        searches: Error messages under which people meet it.
        raises: The type of torch's own error, which the `DebugKitError` for a stopped call has too. Default:
            ``IndexError`` for a name with "out-of-range" in it, and otherwise ``RuntimeError``.
        stops_learning: Whether it explains a flat loss or unchanged weights, which are then not reported too.
    """

    name: str
    severity: str = "warning"
    detects: str = ""
    matters: str = ""
    example: str = ""
    fix: str = ""
    searches: tuple[str, ...] = ()
    raises: type[Exception] | None = None
    stops_learning: bool = False

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[a-z0-9]+(-[a-z0-9]+)*", self.name):
            raise ValueError(f"a code is lower-case words joined by hyphens, not {self.name!r}")
        Severity(self.severity)
        if self.raises is None:
            object.__setattr__(self, "raises", IndexError if "out-of-range" in self.name else RuntimeError)
        _register(self, sys._getframe(2))

    def finding(
        self,
        message: str,
        fix: str = "",
        *,
        severity: str | None = None,
        location: Location | None = None,
        module: str | None = None,
        notes: Iterable[str | None] = (),
        **evidence: Any,
    ) -> Finding:
        """A finding with this code. Further keyword arguments become its evidence."""
        return Finding(
            code=self.name,
            severity=Severity(severity or self.severity),
            message=message,
            fix=fix or self.fix or "see the message",
            location=location,
            module=module,
            notes=[note for note in notes if note],
            evidence=evidence,
        )


def _register(code: Code, declaring: FrameType) -> None:
    package, _, path = declaring.f_globals.get("__name__", "").partition(".")
    if package != _PACKAGE or declaring.f_code.co_name == "finding":  # a user's rule has named its code by text
        _codes.setdefault(code.name, code)
        return
    if path.partition(".")[0] not in FAMILIES:
        raise ValueError(f"{code.name} must be declared in a feature's folder, where the manual finds it")
    if _built_in.setdefault(code.name, path) != path:
        raise ValueError(f"{code.name} is declared in {_built_in[code.name]} already")
    _codes[code.name] = code


@cache
def built_in_codes() -> dict[str, list[Code]]:
    """Import all features, which registers their codes and rules. Returns the codes by heading."""
    root = Path(__file__).parent
    for file in sorted(file for folder in FAMILIES for file in (root / folder).rglob("[!_.]*.py")):
        import_module(".".join([_PACKAGE, *file.relative_to(root).with_suffix("").parts]))
    found: dict[str, list[Code]] = {family: [] for family in FAMILIES.values()}
    for name, module in sorted(_built_in.items()):
        found[FAMILIES[module.partition(".")[0]]].append(_codes[name])
    return found


def file_of(code: Code) -> str:
    """The file that declares a built-in code, within the package."""
    return _built_in[code.name].replace(".", "/") + ".py"


def all_codes() -> dict[str, Code]:
    """The built-in codes and the user's own, by name."""
    built_in_codes()
    return _codes
