"""`watch`: DebugKit around any training loop."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from functools import partial, wraps
from types import ModuleType, TracebackType
from typing import TYPE_CHECKING, Any, ParamSpec, Self, TypeVar

from torch import nn
from torch.optim import Optimizer

from lightning_debugkit import environment_options
from lightning_debugkit.adapters.huggingface import HuggingFace
from lightning_debugkit.adapters.plain.loop import Loop
from lightning_debugkit.config import KitConfig
from lightning_debugkit.config_file import read_config
from lightning_debugkit.findings import DebugKitError
from lightning_debugkit.import_hook import when_imported
from lightning_debugkit.loaders.worker_start import stop_if_importing_main
from lightning_debugkit.patches import Patch
from lightning_debugkit.report import console
from lightning_debugkit.report.model import Report
from lightning_debugkit.run.barrier import Barrier
from lightning_debugkit.run.tracebacks import hide_own_frames

if TYPE_CHECKING:
    from lightning_debugkit.adapters.lightning.callback import KitCallback

P = ParamSpec("P")
T = TypeVar("T")

_TRAINER_CALLS = Patch(
    "Lightning's trainer.call",
    "_call_and_handle_interrupt",
    "`watch`",
    "Leaves a call of a Trainer to the callback. `fit` itself stays as it is, since LightningCLI inspects it.",
)
_NOTHING_WATCHED = "nothing was watched: the block ran no batch through a model"

_open = threading.local()


class watch:
    """Watches the training loop in a ``with`` block, as `DebugKit` watches a Lightning Trainer.

    The loop may be plain PyTorch, or use Fabric or Accelerate. It needs no other change.

    Args:
        model: A model, a list of them, or a ``transformers.Trainer``. Default: the models that an optimizer updates.
        optimizer: An optimizer, or a list of them. Default: those that update the models.
        **options: Those of `DebugKit`.

    Raises:
        TypeError: If ``model`` or ``optimizer`` is something else.
        ConfigError: If an option is unknown or has a value that it cannot take.

    Example::

        with watch(model, optimizer) as kit:
            for x, y in loader:
                loss = criterion(model(x), y)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
        print(kit.report.findings)
    """

    loop_type: type[Loop] = Loop

    def __init__(self, model: object = None, optimizer: object = None, **options: Any) -> None:
        self.config = KitConfig.from_mapping(options)
        self.automatic = False
        """Whether a command has opened it around a whole script. It then yields to the script's own."""
        # The Trainer's model is learnt when it trains, since it may wrap or rebuild it first.
        self._models = [] if _is_trainer(model) else _as_list(model, nn.Module, "model")
        self._optimizers = _as_list(optimizer, Optimizer, "optimizer")
        self._loop: Loop | None = None
        self._callback: KitCallback | None = None
        """The DebugKit callback of the last Lightning Trainer that ran in the block."""

    @classmethod
    def from_yaml(cls, path: str | os.PathLike[str], model: object = None, optimizer: object = None) -> Self:
        """Take the options from a YAML file, as `DebugKit.from_yaml` does."""
        return cls(model, optimizer, **vars(read_config(path)))

    @property
    def report(self) -> Report:
        """The report of the block: also while it runs, and after a failure."""
        if self._loop is not None and self._loop.session is not None:
            return self._loop.session.run.reporter.collector.report()
        return self._callback.report if self._callback is not None else Report()

    def step(self, function: Callable[P, T]) -> Callable[P, T]:
        """Mark the function that computes the loss, so that a rerun covers it, and not only the model's call.

        After an error or a NaN it is called again with the same arguments. It must not call backward.
        """
        if not callable(function):
            raise TypeError(f"kit.step marks a function, as in `@kit.step`; it got a {type(function).__name__}")

        @wraps(function)
        def marked(*args: P.args, **kwargs: P.kwargs) -> T:
            if self._loop is None:
                return function(*args, **kwargs)
            return self._loop.call(function, function, args, kwargs)

        return marked

    def __enter__(self) -> Self:
        stop_if_importing_main()
        if (outer := getattr(_open, "watch", None)) is not None:
            if not outer.automatic:
                raise RuntimeError("this code is inside a watch block already: remove one of the two")
            outer.__exit__(None, None, None)
        self._loop = loop = self.loop_type(environment_options.overridden(self.config), self._models, self._optimizers)
        self._callback = None
        _open.watch = self
        loop.installed.callback(setattr, _open, "watch", None)
        loop.attempt(self._install, loop)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        if getattr(_open, "watch", None) is not self or (loop := self._loop) is None:
            return
        loop.busy = True
        with loop.installed:
            if error is None or (isinstance(error, SystemExit) and not error.code):
                self._finish(loop)
            else:
                self._fail(loop, error)

    def _install(self, loop: Loop) -> None:
        loop.install()
        HuggingFace(loop)
        for package in ("lightning.pytorch", "pytorch_lightning"):
            loop.installed.enter_context(when_imported(package, partial(self._patch_trainer, loop)))

    def _patch_trainer(self, loop: Loop, package: ModuleType) -> None:
        loop.installed.enter_context(_TRAINER_CALLS.install(package.trainer.call, partial(self._run_trainer, loop)))

    def _run_trainer(self, loop: Loop, original: Callable[..., T], trainer: Any, /, *args: Any, **kwargs: Any) -> T:
        from lightning_debugkit.adapters.lightning.callback import KitCallback
        from lightning_debugkit.adapters.lightning.kit import DebugKit

        if not loop.is_watching():
            return original(trainer, *args, **kwargs)
        if loop.steps is not None:
            loop.attempt(loop.steps.end_step)
        own = [callback for callback in trainer.callbacks if isinstance(callback, KitCallback)]
        if own:
            self._callback = own[0]
        else:
            self._callback = self._callback or DebugKit(**vars(self.config))
            trainer.callbacks = [self._callback, *trainer.callbacks]
        try:
            return loop.unseen(original, trainer, *args, **kwargs)
        finally:
            if not own:
                trainer.callbacks = [callback for callback in trainer.callbacks if callback is not self._callback]

    def _finish(self, loop: Loop) -> None:
        if self._drop_if_idle(loop) or (steps := loop.attempt(loop.start)) is None:
            return
        session = steps.session
        try:
            loop.attempt(steps.finish)
        except BaseException as error:
            session.fail(error)
            raise
        watched = session.run.progress.batches > 0
        if not watched:
            session.run.reporter.not_checked("the loop", _NOTHING_WATCHED)
            session.run.reporter.say(_NOTHING_WATCHED, "WARNING")
        session.close("finished")
        if not watched and session.run.config.strict:
            raise RuntimeError(f"{_NOTHING_WATCHED}, which fails under strict")

    def _fail(self, loop: Loop, error: BaseException) -> None:
        if loop.session is not None:
            loop.session.run.loaders.ignore_deaths()
        has_model = isinstance(error, Exception) and loop.attempt(loop.settle_for_last_model)
        has_begun = has_model or loop.session is not None or not self.automatic
        if console.has_note(error) or not has_begun:  # the error is not this loop's
            if not self._drop_if_idle(loop) and loop.session is not None:
                loop.session.close("failed")
            return
        if (steps := loop.attempt(loop.start)) is None:
            return
        try:
            loop.attempt(steps.fail, error)
        except DebugKitError as explained:
            error = explained
            raise
        finally:
            steps.session.fail(error)
            Barrier().call("shortening the traceback", hide_own_frames, error)

    def _drop_if_idle(self, loop: Loop) -> bool:
        """A script may look at a batch before its Trainer runs, or never train at all. That needs no report."""
        if not self.automatic and self._callback is None:
            return False
        if (steps := loop.steps) is None:
            return True
        has_evaluated = self._callback is None and steps.run.progress.batches
        if steps.has_trained or has_evaluated or steps.run.reporter.collector.has_news:
            return False
        steps.session.events.leave_step()
        loop.attempt(steps.session.discard)
        loop.session = None
        return True


def _is_trainer(value: object) -> bool:
    return any(kind.__module__.endswith((".trainer.trainer", "transformers.trainer")) for kind in type(value).__mro__)


def _as_list(given: object, kind: type[T], name: str) -> list[T]:
    if given is None:
        return []
    items: list[Any] = list(given) if isinstance(given, list | tuple) else [given]
    for item in items:
        if not isinstance(item, kind):
            got = f"the class {item.__name__}" if isinstance(item, type) else f"a {type(item).__name__}"
            raise TypeError(f"watch takes as its {name} a torch {kind.__name__}, or a list of them; it got {got}")
    return items
