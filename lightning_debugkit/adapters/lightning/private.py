"""Private Lightning names, and the differences between ``lightning.pytorch`` and ``pytorch_lightning``."""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from importlib import import_module
from typing import TYPE_CHECKING, Any

from torch import Tensor

from lightning_debugkit import conventions, patches, source
from lightning_debugkit.missing_names import MissingName
from lightning_debugkit.run.steps import Stage

TRANSFER_HOOKS = ("transfer_batch_to_device", "on_after_batch_transfer")

STEP_METHODS = {
    Stage.TRAIN: "training_step",
    Stage.SANITY_CHECK: "validation_step",
    Stage.VALIDATE: "validation_step",
    Stage.TEST: "test_step",
    Stage.PREDICT: "predict_step",
}

_NAMES = ("lightning.pytorch", "pytorch_lightning")

# Importing the package that the user has not would take time, and would redirect Lightning's own log lines.
PACKAGES = [import_module(name) for name in _NAMES if name in sys.modules] or [import_module(_NAMES[0])]
STATES = import_module(f"{PACKAGES[0].__name__}.trainer.states")


def classes(name: str) -> tuple[type[Any], ...]:
    """The class of this name from each Lightning package."""
    return tuple(getattr(package, name) for package in PACKAGES)


if TYPE_CHECKING:
    import lightning.pytorch as pl

    Callback = pl.Callback
else:

    class Callback(*classes("Callback")):
        """A callback that the Trainers and the CLIs of both packages accept."""


def adopt_packages() -> None:
    """Take in the other package, if it has been imported since. Its ``Callback`` becomes a base of ours."""
    for package in filter(None, map(sys.modules.get, _NAMES)):
        if package not in PACKAGES and hasattr(package, "Trainer"):
            PACKAGES.append(package)
            Callback.__bases__ += (package.Callback,)


def class_names(value: object) -> set[str]:
    """Those of an object's class and its bases. By name, the classes of both packages count."""
    return {kind.__name__ for kind in type(value).__mro__}


def connector_in_construction() -> Any:
    """The callback connector of the Trainer that is calling a callbacks factory. Factories get no arguments."""
    frames = (frame for frame, _ in source.stack() if frame.f_code.co_name == "on_trainer_init")
    return next(map(source.owner_of, frames), None)


def keep_out_of_callers_list(connector: object, callback: object) -> None:
    """Lightning is about to append a callback to the list that the user gave it, and then to go on with a copy."""

    def reorder(original: Callable[[list[Any]], list[Any]], callbacks: list[Any]) -> list[Any]:
        patch.remove()
        reordered = original(callbacks)
        callbacks[:] = [other for other in callbacks if other is not callback or reordered is callbacks]
        return reordered

    with suppress(MissingName):
        patch = patches.CALLBACK_LIST.install(connector, reorder)


def is_iterating(loader: object) -> bool:
    """Whether it is Lightning that has called ``iter`` on this loader, perhaps through a subclass's own method."""
    for frame, _ in source.stack():
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if package != __package__.partition(".")[0] and frame.f_locals.get("self") is not loader:
            return package in conventions.LIGHTNING_PACKAGES
    return False


def starts_ranks_by_multiprocessing(trainer: pl.Trainer) -> bool:
    return hasattr(trainer.strategy.launcher, "_start_method")


def overrides(owner: object, hook: str) -> bool:
    """Whether a module or a datamodule has its own version of a hook."""
    function = getattr(owner, hook, None)
    return function is not None and not getattr(function, "__module__", "").endswith("core.hooks")


def datamodule_of(trainer: pl.Trainer) -> Any:
    return getattr(trainer, "datamodule", None)


def callbacks_of(trainer: pl.Trainer) -> list[Any]:
    return trainer.callbacks  # type: ignore[attr-defined]


def untoggled(module: object) -> dict[Tensor, bool]:
    """The ``requires_grad`` flags that ``toggle_optimizer`` has set aside for the moment."""
    return dict(getattr(module, "_param_requires_grad_state", {}))


def batch_limit(trainer: pl.Trainer, loader: object) -> float:
    """The most batches that one pass of a loop takes from this loader."""
    for loop in _loops(trainer):
        combined = loop._combined_loader
        for position, member in enumerate(combined.flattened if combined is not None else ()):
            if member is loader:
                return combined.limits[position] if combined.limits else float("inf")
    return float("inf")


def protect_error_from_teardown(trainer: pl.Trainer, tell: Callable[[Exception], None], *, device_lost: bool) -> None:
    """Keep the clean-up after a failure from raising a second error over the first.

    The wrappers remove themselves when Lightning tears down. With a lost device the steps that move tensors are
    left out: each would fail, and freeing some tensors can abort the process.
    """

    def quietly(original: Callable[..., Any], *args: object, **kwargs: object) -> bool:
        try:
            original(*args, **kwargs)
        except Exception as error:
            tell(error)
            return False
        return True

    def teardown(original: Callable[[], None]) -> None:
        installed.close()
        if device_lost or not quietly(original):
            quietly(stop_without_tensors)

    def stop_without_tensors() -> None:
        for loop in _loops(trainer):
            if loop._combined_loader is not None:
                quietly(loop._combined_loader.reset)
            loop._data_fetcher = None
        quietly(trainer.strategy.checkpoint_io.teardown)
        quietly(trainer._signal_connector.teardown)

    installed = ExitStack()
    installed.enter_context(patches.TEARDOWN.install(trainer, teardown))
    if device_lost:
        for owner in filter(None, [*callbacks_of(trainer), datamodule_of(trainer), trainer.strategy]):
            if hasattr(owner, "on_exception"):
                installed.enter_context(patches.CLEAN_UP_HOOKS.install(owner, quietly, "on_exception"))
        for logger in trainer.loggers:
            installed.enter_context(patches.CLEAN_UP_HOOKS.install(logger, quietly, "finalize"))


def _loops(trainer: pl.Trainer) -> list[Any]:
    fit = trainer.fit_loop
    loops = [fit, fit.epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop, trainer.predict_loop]
    return sorted(loops, key=lambda loop: loop is not trainer._active_loop)
