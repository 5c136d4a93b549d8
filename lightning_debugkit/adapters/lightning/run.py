"""A run's facts, read from its Trainer."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from torch.amp import GradScaler
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from lightning_debugkit import conventions
from lightning_debugkit.adapters.lightning import private as lightning
from lightning_debugkit.adapters.lightning.checkpoints import LightningCheckpoints
from lightning_debugkit.adapters.lightning.logs import LightningLogs
from lightning_debugkit.adapters.lightning.rerun_target import LightningTarget
from lightning_debugkit.adapters.lightning.trainer_stand_in import trainer_facts
from lightning_debugkit.adapters.session import BaseRun
from lightning_debugkit.config import KitConfig
from lightning_debugkit.findings import first_line
from lightning_debugkit.loaders.tracked import TrackedLoaders
from lightning_debugkit.patches import Patch
from lightning_debugkit.run.progress import Position
from lightning_debugkit.run.reporter import Reporter
from lightning_debugkit.run.run import Hooks, Limits, Ranks, Schedule
from lightning_debugkit.run.steps import Stage

if TYPE_CHECKING:
    import lightning.pytorch as pl

_BATCH_END = Patch(
    "the Trainer's logger connector",
    "on_batch_end",
    "a skipped step",
    "Takes back what the batch has logged. The module's `on_train_batch_end` may log, and comes after the callbacks.",
)
_STAGES: dict[Any, Stage] = {stage.value: stage for stage in Stage}


def ranks_of(trainer: pl.Trainer) -> Ranks:
    on_node = max(1, trainer.world_size // max(1, trainer.num_nodes))
    return Ranks(trainer.global_rank, trainer.local_rank, trainer.world_size, on_node)


class LightningRun(BaseRun):
    """The `Run` of a Trainer. ``lead`` is the callback that passes its hooks on."""

    module: pl.LightningModule

    def __init__(self, trainer: pl.Trainer, lead: object, config: KitConfig, reporter: Reporter) -> None:
        super().__init__(config, trainer.lightning_module, trainer.strategy.root_device, ranks_of(trainer), reporter)
        self.loaders = TrackedLoaders(self.batches_of)
        self.lead = lead
        self._trainer = trainer
        self.fitting = trainer.state.fn == "fit"
        self.trial = any(getattr(trainer, name, 0) for name in ("fast_dev_run", "overfit_batches"))
        self.precision = str(trainer.precision)
        self.strategy = type(trainer.strategy).__name__
        self.datamodule = lightning.datamodule_of(trainer)
        self.logs = LightningLogs(trainer)
        self.checkpoints = LightningCheckpoints(trainer)
        self.depth = 0
        """How many calls of the Trainer's loops are under way."""
        self._listed = lead in self.callbacks
        self._accumulation_varies = any(
            "GradientAccumulationScheduler" in lightning.class_names(callback) for callback in self.callbacks
        )

    def position(self) -> Position:
        trainer = self._trainer
        stage = trainer.state.stage
        # An enum's `value` is slow to read.
        return Position(_STAGES.get(stage and stage._value_), trainer.current_epoch, trainer.global_step)

    def limits(self) -> Limits:
        trainer = self._trainer
        epochs, steps = (n if n is not None and n >= 0 else math.inf for n in (trainer.max_epochs, trainer.max_steps))
        whole = isinstance(trainer.limit_train_batches, float) and trainer.limit_train_batches == 1
        batches = trainer.num_training_batches
        return Limits(epochs, steps, batches, trainer.accumulate_grad_batches, whole, self._accumulation_varies)

    def hooks(self) -> Hooks:
        owners = self.module, self.datamodule
        return Hooks(
            before_transfer=any(lightning.overrides(owner, "on_before_batch_transfer") for owner in owners),
            transfer=any(lightning.overrides(owner, hook) for owner in owners for hook in lightning.TRANSFER_HOOKS),
            batch_start=any(map(_has_batch_start_hook, (self.module, *self.callbacks))),
        )

    def batches_of(self, loader: DataLoader[Any]) -> float:
        count = self.barrier.call("counting a loader's batches", lightning.batch_limit, self._trainer, loader)
        return math.inf if count is None else count

    def next_batch_index(self) -> int:
        trainer = self._trainer
        loop: Any = trainer.fit_loop.epoch_loop if trainer.training else trainer._active_loop
        return loop.batch_progress.current.completed

    @property
    def nested(self) -> bool:
        """Whether a hook has called the same Trainer again, as for a test after each epoch."""
        return self.depth > 1

    @property
    def paused(self) -> bool:
        # Lightning's Tuner takes the callbacks out for its trials.
        return self.depth > 1 or (self._listed and self.lead not in self._trainer.callbacks)  # type: ignore[attr-defined]

    @property
    def sharded(self) -> bool:
        names = " ".join(lightning.class_names(self._trainer.strategy))
        # Even on one rank, DeepSpeed's engine owns the gradients, the optimizer's state and the checkpoint's format.
        return "DeepSpeed" in names or ("FSDP" in names and self.ranks.world_size > 1) or super().sharded

    @property
    def automatic(self) -> bool:
        return self.module.automatic_optimization

    @property
    def optimizers(self) -> Sequence[Optimizer]:
        return self._trainer.optimizers

    @property
    def scaler(self) -> GradScaler | None:
        scaler = getattr(self._trainer.precision_plugin, "scaler", None)
        return scaler if scaler is not None and scaler.is_enabled() else None

    @property
    def callbacks(self) -> Sequence[object]:
        return lightning.callbacks_of(self._trainer)

    def schedulers(self) -> list[Any]:
        return [config.scheduler for config in self._trainer.lr_scheduler_configs]

    def after_this_batch(self, action: Callable[[], None]) -> Callable[[], None]:
        def end_batch(original: Callable[[], None]) -> None:
            patch.remove()
            action()
            original()

        patch = _BATCH_END.install(self._trainer._logger_connector, end_batch)
        return patch.remove

    @property
    def validates_every(self) -> int:
        return (self._trainer.check_val_every_n_epoch or 1) if self._trainer.enable_validation else 0

    def schedules(self) -> list[Schedule]:
        configs = (config for config in self._trainer.lr_scheduler_configs if not config.reduce_on_plateau)
        return [Schedule(item.scheduler, item.interval if self.automatic else None, item.frequency) for item in configs]

    def mixed_packages(self) -> tuple[str, list[str]]:
        package = _package_of(self._trainer) or ""
        parts = [*self.callbacks, *self._trainer.loggers, self.datamodule]
        return package, [type(part).__name__ for part in parts if _package_of(part) not in (None, package)]

    def rerun_target(self) -> LightningTarget:
        trainer = self._trainer
        return self._target(LightningTarget, trainer_facts(trainer), training=trainer.training, trainer=trainer)

    def protect_error(self, *, device_lost: bool) -> None:
        def tell(error: Exception) -> None:
            if not device_lost:
                self.reporter.say(f"Lightning's clean-up then failed as well: {first_line(error)}", "WARNING")

        if not lightning.starts_ranks_by_multiprocessing(self._trainer):
            lightning.protect_error_from_teardown(self._trainer, tell, device_lost=device_lost)


def _has_batch_start_hook(owner: object) -> bool:
    """Whether a module or a callback has code of its own, and not Lightning's, at the start of a batch."""
    hooks = (getattr(owner, f"on_{stage}_batch_start", None) for stage in ("train", "validation", "test", "predict"))
    modules = {str(getattr(hook, "__module__", "")).partition(".")[0] for hook in hooks if hook is not None}
    return not modules <= conventions.FRAMEWORKS


def _package_of(value: object) -> str | None:
    """The Lightning package whose base class an object derives from, if it is exactly one."""
    found = {kind.__module__.partition(".")[0] for kind in type(value).__mro__} & {"lightning", "pytorch_lightning"}
    return found.pop() if len(found) == 1 else None
