"""GPUs that torch cannot use, and a ``CUDA_VISIBLE_DEVICES`` that has no effect."""

from __future__ import annotations

import os
from functools import cache

import torch

from lightning_debugkit.codes import Code
from lightning_debugkit.environment import installation
from lightning_debugkit.findings import Finding
from lightning_debugkit.run.events import Monitor

CUDA_UNAVAILABLE = Code(
    "cuda-unavailable",
    detects="A GPU that torch cannot use (a CPU build, an old driver), a CUDA checkpoint loaded without "
    "`map_location`, and a half-precision operation that the CPU lacks.",
    matters="The run silently falls back to the CPU, or fails with an error that does not name the cause.",
    example='torch.load("trained_on_gpu.pt")  # on a machine without one',
    fix="install a torch build that fits the driver, or keep everything on the CPU",
    searches=(
        "Attempting to deserialize object on a CUDA device",
        "Torch not compiled with CUDA enabled",
        "not implemented for 'Half'",
        "no kernel image is available for execution on the device",
    ),
)
VISIBLE_DEVICES_IGNORED = Code(
    "visible-devices-ignored",
    detects="A `CUDA_VISIBLE_DEVICES` that was changed after CUDA started, or that names a GPU that does not exist.",
    matters="The run uses a different GPU than you expect, or none.",
    example='torch.zeros(1).cuda(); os.environ["CUDA_VISIBLE_DEVICES"] = "1"',
    fix="set it in the shell before Python starts, to ids that nvidia-smi -L lists",
    searches=("invalid device ordinal", "No CUDA GPUs are available"),
)

_VARIABLE = "CUDA_VISIBLE_DEVICES"
_HIDE_ALL = ("", "-1", "none", "void", "NoDevFiles")
_MINIMUM_DRIVER = {11: 450, 12: 525, 13: 580}


class DeviceMonitor(Monitor):
    """Records the environment, and finds GPUs that the run cannot use. It never initialises CUDA."""

    title = "devices and environment"
    section = "environment"
    order = 50

    def on_start(self) -> None:
        run = self.run
        of_run = {"strategy": run.strategy, "precision": run.precision, "world_size": run.ranks.world_size}
        self.reporter.collector.set_environment(installation.facts() | of_run)
        self.reporter.checked(self.title, "GPU visibility, versions, memory growth, unused parameters and stalls")
        for finding in device_findings(on_cpu=not run.on_accelerator):
            self.reporter.emit(finding)


def device_findings(*, on_cpu: bool) -> list[Finding]:
    value = os.environ.get(_VARIABLE)
    found = [_set_too_late(value) if torch.cuda.is_initialized() else _hides_all(value or "")]
    if on_cpu and value not in _HIDE_ALL and installation.gpu_count() and not torch.version.hip:
        found.append(_unusable_gpu())
    return [finding for finding in found if finding]


@cache
def _first_value_under_cuda() -> str | None:
    """The variable as the first run with a started CUDA has found it."""
    return os.environ.get(_VARIABLE)


def _set_too_late(value: str | None) -> Finding | None:
    """CUDA may see fewer devices than the variable names, as of several MIG instances, but never more."""
    has_changed = value != _first_value_under_cuda()
    if value is None:
        return None
    named = 0 if value in _HIDE_ALL else len(value.split(","))
    if not has_changed and torch._C._cuda_getDeviceCount() <= named:
        return None
    return VISIBLE_DEVICES_IGNORED.finding(f"{_VARIABLE}={value} was set after CUDA started, and has no effect")


def _hides_all(value: str) -> Finding | None:
    """CUDA uses the devices before the first wrong name, so correct programs get by with one later in the list."""
    gpus = installation.gpu_count()
    first = value.partition(",")[0].strip()
    if not gpus or first in (*_HIDE_ALL, *map(str, range(gpus))) or first.startswith(("GPU-", "MIG-")):
        return None
    return VISIBLE_DEVICES_IGNORED.finding(f"{_VARIABLE}={value} hides all GPUs: their ids are 0 to {gpus - 1}")


def _unusable_gpu() -> Finding | None:
    if (cuda := torch.version.cuda) is None:
        message = f"this machine has an NVIDIA GPU, but torch {torch.__version__} is a CPU build"
        return CUDA_UNAVAILABLE.finding(message, "install a CUDA build of torch")
    needed = _MINIMUM_DRIVER.get(int(cuda.partition(".")[0]))
    driver = installation.driver_version()
    if needed and driver and int(driver.partition(".")[0]) < needed:
        message = f"torch is built for CUDA {cuda}, which needs driver {needed} or newer, but the driver is {driver}"
        return CUDA_UNAVAILABLE.finding(message, "update the driver, or install a torch built for an older CUDA")
    return None
