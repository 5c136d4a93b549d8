"""``debugkit check`` for a plain loop, Fabric, Accelerate or the Hugging Face Trainer."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterator
from copy import copy
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from lightning_debugkit.adapters.plain import objects
from lightning_debugkit.adapters.plain.batches import Batches, Pass
from lightning_debugkit.adapters.plain.loop import Loop
from lightning_debugkit.config import KitConfig
from lightning_debugkit.findings import listed
from lightning_debugkit.import_hook import when_imported
from lightning_debugkit.patches import Patch
from lightning_debugkit.preflight.guard import GUARD
from lightning_debugkit.preflight.request import Request
from lightning_debugkit.report.model import Report
from lightning_debugkit.run.steps import Step

if TYPE_CHECKING:
    from lightning_debugkit.adapters.check_loop_session import LoopCheckSession

HUGGING_FACE = Patch(
    "transformers.Trainer", "train", "`debugkit check`", "Takes out the trackers, and the upload to the Hub."
)

SPAWN = Patch(
    "torch.multiprocessing",
    "start_processes",
    "`debugkit check`",
    "Refuses to start ranks, which would train to the end and write their files.",
)

_ELSEWHERE = "debugkit check follows a plain loop only in the script's own process and main thread, so it was stopped"


class CheckLoop(Loop):
    """A loop that gets only good samples, changes no file from its first batch on, and ends after a few steps."""

    request: ClassVar[Request]
    on_done: ClassVar[Callable[[Report], NoReturn]]
    session: LoopCheckSession | None

    def __init__(self, config: KitConfig, *args: Any) -> None:
        request = copy(self.request)
        super().__init__(request.adopt(config), *args)
        self.session_type = partial(_open_session, request, type(self).on_done)  # type: ignore[assignment]

    def install(self) -> None:
        super().install()
        self.installed.enter_context(when_imported("transformers.trainer", self._patch_trainer))
        for name in ("torch.multiprocessing", "torch.multiprocessing.spawn"):
            self.installed.enter_context(SPAWN.install(import_module(name), _refuse_to_spawn))

    def _before_optimizer_step(self, *args: Any) -> Any:
        if self._owner != threading.get_ident():
            raise RuntimeError(_ELSEWHERE)
        return super()._before_optimizer_step(*args)

    def _patch_trainer(self, module: ModuleType) -> None:
        self.installed.enter_context(HUGGING_FACE.install(module.Trainer, self._train))

    def _train(self, original: Callable[..., object], trainer: Any, /, *args: Any, **kwargs: object) -> object:
        callbacks = trainer.callback_handler.callbacks
        trackers = [item for item in callbacks if type(item).__module__.startswith("transformers.integrations")]
        callbacks[:] = [item for item in callbacks if item not in trackers]
        if trackers:
            self.request.omissions["loggers"] = f"{listed(type(item).__name__ for item in trackers)} did not run"
        trainer.args.push_to_hub = False
        self._guard_files()
        self.start()
        return original(trainer, *args, **kwargs)

    def _iterate(self, original: Callable[[DataLoader[Any]], Any], loader: DataLoader[Any]) -> Any:
        # A Lightning script may look at a batch before its fit, and has no optimizer then.
        uses_lightning = "lightning.pytorch" in sys.modules or "pytorch_lightning" in sys.modules
        if not self.is_watching() or (uses_lightning and not GUARD.on and not objects.alive(Optimizer)):
            return original(loader)
        self._guard_files()
        current = self.attempt(self._begin_pass, loader)
        if current is None or self.session is None:
            return original(loader)
        if (batches := self.session.serve(current)) is None:
            with GUARD.lifted():  # for its workers
                batches = original(loader)
        return _SizedBatches(batches, current, self._fetch)

    def _fetch(self, batches: Iterator[Any], current: Pass) -> Any:
        if not self.busy:
            self._end_if_done()
        return super()._fetch(batches, current)

    def call(self, *args: Any) -> Any:
        if self._calling is None and self.is_watching():
            self._end_if_done()
        return super().call(*args)

    def add_model(self, model: nn.Module) -> None:
        """A loop without a DataLoader may evaluate and save before its first backward."""
        self._guard_files()
        super().add_model(model)

    def _before_backward(self, loss: Tensor) -> Step | None:
        self._guard_files()
        return super()._before_backward(loss)

    def _guard_files(self) -> None:
        if not GUARD.on:
            GUARD.start(self.request.scratch)

    def _end_if_done(self) -> None:
        if self.session is None or self.steps is None:
            return
        if self.session.has_enough_steps() or "following the loop" in self._barrier.failed:  # then none is counted
            self.busy = True
            self.steps.finish()
            self.session.close("finished")


def _open_session(request: Request, on_done: Callable[[Report], NoReturn], config: KitConfig) -> LoopCheckSession:
    # This imports torchmetrics and so transformers, which must wait until the script has set HF_HOME.
    from lightning_debugkit.adapters.check_loop_session import LoopCheckSession

    return LoopCheckSession(request, on_done, config)


def _refuse_to_spawn(*_: object, **__: object) -> NoReturn:
    raise RuntimeError(f"{_ELSEWHERE}: to check it, call the function that trains directly, with one rank")


class _SizedBatches(Batches):
    def __len__(self) -> int:
        return len(self.source.loader)
