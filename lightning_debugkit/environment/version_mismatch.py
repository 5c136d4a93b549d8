"""Packages that do not fit the installed torch, or one another."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from importlib import metadata

import torch
from packaging.requirements import InvalidRequirement, Requirement
from packaging.version import Version

from lightning_debugkit.codes import Code
from lightning_debugkit.findings import Finding, listed
from lightning_debugkit.run.events import Monitor

VERSION_MISMATCH = Code(
    "version-mismatch",
    detects="torchvision, torchaudio or an extension built for another torch; an import of a removed torch API; "
    "`lightning` and `pytorch_lightning` mixed in one run.",
    matters="The error names a missing operator or symbol, but not the packages that conflict.",
    example="pip install -U torch  # and not torchvision",
    fix="install the packages together, so that pip picks versions that match",
    searches=("operator torchvision::nms does not exist", "undefined symbol", "torch.utils.ffi is deprecated"),
)
REINSTALL = "reinstall {} for this torch, by naming both in one pip install; `debugkit doctor` shows the versions"


class VersionMismatchMonitor(Monitor):
    """Finds the two Lightning packages in one run. `debugkit doctor` looks for those built for another torch."""

    title = "package versions"
    section = "environment"
    order = 55

    def on_start(self) -> None:
        package, strangers = self.run.mixed_packages()
        if strangers:
            other = "pytorch_lightning" if package == "lightning" else "lightning"
            message = f"the Trainer is from {package}, but {listed(strangers)} from {other}: the two are mixed"
            fix = f"import everything from {package}"
            self.reporter.emit(VERSION_MISMATCH.finding(message, fix, subject="lightning"))


def built_for_another_torch(packages: Iterable[str]) -> Iterator[Finding]:
    """A finding for each of these packages whose metadata asks for another torch."""
    installed = Version(torch.__version__)
    if installed.is_prerelease:  # nightly and vendor builds carry versions of their own
        return
    for package in packages:
        try:
            distribution = metadata.distribution(package)
            wanted = [item for item in map(Requirement, distribution.requires or ()) if item.name == "torch"]
        except (metadata.PackageNotFoundError, InvalidRequirement):
            continue
        wanted = [item for item in wanted if item.marker is None or item.marker.evaluate({"extra": ""})]
        if unmet := [str(item.specifier) for item in wanted if installed not in item.specifier]:
            built_for = f"was built for torch {unmet[0].removeprefix('==')}"
            message = f"{package} {distribution.version} {built_for}, but torch {installed} is installed"
            yield VERSION_MISMATCH.finding(message, REINSTALL.format(package), subject=package)
