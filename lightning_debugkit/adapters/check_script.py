"""Turning the first training of an unchanged script into a check. It imports torch only when the script does."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from types import ModuleType
from typing import TYPE_CHECKING, Any, NoReturn, Self

from lightning_debugkit.import_hook import when_imported
from lightning_debugkit.patches import Patch

if TYPE_CHECKING:
    from lightning_debugkit.preflight.request import Request
    from lightning_debugkit.report.model import Report

_COMMAND = "`debugkit check`"
TRAINERS = Patch(
    "the Trainer, its launcher, and its and Fabric's connectors",
    "__init__ on_trainer_init fit _call_children_scripts",
    _COMMAND,
    "The first `fit` becomes the check, also on the other ranks. It uses the CPU where the script's GPU is missing.",
)
CUDA_CALLS = Patch(
    "torch.cuda",
    "current_device set_device synchronize reset_peak_memory_stats",
    f"{_COMMAND}, with no GPU",
    "They would fail. A function mode keeps the script's tensors on the CPU.",
)

_CLUSTER_VARIABLES = ("WORLD_SIZE", "NODE_RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_SIZE")
_ON_CPU = {"accelerator": "cpu", "devices": 1, "strategy": "auto", "num_nodes": 1, "sync_batchnorm": False}
_DEVICES = "the script's own devices"
_BEFORE_CUDA = 15
"""Where ``torch.load`` asks among its deserializers."""


class ScriptCheck(ExitStack):
    """While it is open, the script's first training is checked. All that comes before it runs as usual.

    Args:
        request: What to check.
        argv: The arguments that start this same check, for the other ranks.
        on_done: Given the report, or else the error that has ended the check. It must not return to the script.
    """

    def __init__(
        self, request: Request, argv: list[str], on_done: Callable[[Report | BaseException], NoReturn]
    ) -> None:
        super().__init__()
        self.is_first_rank = True
        self._request = request
        self._argv = argv
        self._on_done = on_done
        self._checking = False
        self._loop_watch = ExitStack()

    def __enter__(self) -> Self:
        self.enter_context(when_imported("torch", self._adopt_torch))
        for package in ("lightning.pytorch", "pytorch_lightning"):
            self.enter_context(when_imported(package, self._adopt_lightning))
        self.enter_context(when_imported("lightning.fabric", self._adopt_fabric))
        return self

    def _adopt_torch(self, torch: ModuleType) -> None:
        from lightning_debugkit.adapters.check_loop import CheckLoop
        from lightning_debugkit.adapters.watch import watch

        if not torch.cuda.device_count():  # which does not initialise CUDA
            self._replace_cuda(torch)
        CheckLoop.request = self._request
        CheckLoop.on_done = self._on_done
        watch.loop_type = CheckLoop  # also for a block of the script's own
        kit = watch()
        kit.automatic = True
        self.enter_context(self._loop_watch).enter_context(kit)

    def _replace_cuda(self, torch: ModuleType) -> None:
        from lightning_debugkit.rerun.redirect import OnHost

        def note() -> None:
            self._request.omissions.setdefault(_DEVICES, "what it puts on a GPU stayed on the CPU")

        def restore(storage: object, location: str) -> object:
            return storage if mode.replaces(location) else None

        mode = OnHost(note)
        self.enter_context(mode)
        torch.serialization.register_package(_BEFORE_CUDA, lambda storage: None, restore)
        for name in CUDA_CALLS.names.split():
            CUDA_CALLS.install(torch.cuda, lambda *_, **__: 0, name)

    def _adopt_lightning(self, package: ModuleType) -> None:
        connectors = package.trainer.connectors
        devices = connectors.accelerator_connector._AcceleratorConnector
        callbacks = connectors.callback_connector._CallbackConnector
        TRAINERS.install(devices, partial(self._choose_devices, package), "__init__")
        TRAINERS.install(callbacks, self._adopt_trainer, "on_trainer_init")

    def _adopt_fabric(self, package: ModuleType) -> None:
        TRAINERS.install(package.connector._Connector, partial(self._choose_devices, package), "__init__")

    def _choose_devices(self, package: Any, original: Callable[..., None], connector: object, **options: Any) -> None:
        omissions = self._request.omissions
        if _lacks_its_device(package, options):
            omissions[_DEVICES] = "this machine lacks its accelerator, so one CPU process ran without mixed precision"
            plugins = options.get("plugins") or []
            plugins = plugins if isinstance(plugins, list | tuple) else [plugins]
            options = {name: _ON_CPU.get(name, value) for name, value in options.items()}
            options["plugins"] = [plugin for plugin in plugins if isinstance(plugin, package.plugins.CheckpointIO)]
            self._request.lacks_mixed_precision = "16" in str(options.get("precision"))
            if "64" not in str(options.get("precision")):
                options["precision"] = None
        elif str(options.get("num_nodes", 1)) != "1" and not any(name in os.environ for name in _CLUSTER_VARIABLES):
            omissions["the other nodes"] = "none is running, so this one ran alone"
            options["num_nodes"] = 1
        original(connector, **options)

    def _adopt_trainer(self, original: Callable[..., None], connector: Any, *args: object, **kwargs: object) -> None:
        from lightning_debugkit.preflight.guard import GUARD

        if not self._checking:  # the script has no loop of its own, unless that has trained and now ends the check
            self._loop_watch.close()
            GUARD.pause()
        original(connector, *args, **kwargs)
        trainer = connector.trainer
        TRAINERS.install(trainer, partial(self._fit, trainer), "fit")
        # An earlier `validate` may be the call that starts the ranks.
        if hasattr(launcher := trainer.strategy.launcher, "_call_children_scripts"):
            TRAINERS.install(launcher, self._start_ranks, "_call_children_scripts")

    def _fit(self, trainer: Any, original: Callable[..., object], /, *args: Any, **kwargs: Any) -> object:
        from lightning_debugkit.adapters.lightning.check import entry

        if self._checking or entry.is_checking(trainer):  # the script may call `check` itself
            return original(*args, **kwargs)
        self._checking = True
        outcome: Report | BaseException
        try:
            outcome = entry.run_check(trainer, partial(original, *args, **kwargs), self._request)
        except (Exception, SystemExit, KeyboardInterrupt) as error:
            outcome = error
        self.is_first_rank = trainer.is_global_zero
        for process in getattr(trainer.strategy.launcher, "procs", ()):
            try:
                process.wait(10)
            except Exception:
                process.kill()
        self._on_done(outcome)

    def _start_ranks(self, original: Callable[[], None]) -> None:
        """Lightning starts them with this process's arguments."""
        arguments = sys.argv
        sys.argv = self._argv
        try:
            original()
        finally:
            sys.argv = arguments


def _lacks_its_device(package: Any, options: dict[str, Any]) -> bool:
    """A misspelt name is not made up for: Lightning's error is the answer."""
    accelerators = package.accelerators
    strategy = options.get("strategy")
    asked = getattr(strategy, "accelerator", None) or options.get("accelerator")
    kinds = {"cuda": accelerators.CUDAAccelerator, "mps": accelerators.MPSAccelerator}
    has_gpu = any(kind.is_available() for kind in kinds.values())
    if isinstance(asked, accelerators.Accelerator):
        return not asked.is_available()
    if asked == "auto":
        devices = options.get("devices")
        by_id = not (devices == "auto" or str(devices).isdigit())
        name = strategy if isinstance(strategy, str) else type(strategy).__name__
        return not has_gpu and (by_id or "fsdp" in name.lower() or "deepspeed" in name.lower())
    if asked == "gpu":
        return not has_gpu
    kinds["tpu"] = accelerators.XLAAccelerator
    return asked in kinds and not kinds[asked].is_available()
