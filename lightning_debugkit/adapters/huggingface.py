"""Accelerate's loaders and the Hugging Face Trainer. Both run a plain loop, and read its batches ahead."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from functools import partial
from itertools import count
from types import ModuleType
from typing import Any

from torch import Tensor

from lightning_debugkit.adapters.plain.batches import NO_LOADER, Delivery
from lightning_debugkit.adapters.plain.loop import Loop
from lightning_debugkit.import_hook import when_imported
from lightning_debugkit.learning.base import largest_setting
from lightning_debugkit.patches import Patch
from lightning_debugkit.run.abilities import Checkpoints, Resume
from lightning_debugkit.run.barrier import Barrier
from lightning_debugkit.run.steps import Stage, Step

_LOADERS = Patch("Accelerate's loaders", "__iter__", "`watch`", "They read one batch ahead of the one that they give.")
_TRAINER = Patch(
    "transformers.Trainer",
    "get_batch_samples _prepare_inputs",
    "`watch`",
    "It reads all batches of an update ahead, and its callbacks see none of them.",
)


class _Resumed(Checkpoints):
    """The checkpoint that a Trainer has resumed from, as its state tells before the first step."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer

    def resumed(self) -> Resume:
        trainer = self._trainer
        state = trainer.state
        return Resume(
            os.path.join(trainer.args.output_dir, f"checkpoint-{state.global_step}"),
            rates=[largest_setting([trainer.optimizer])],
            has_state=[],
            scheduler_steps=[state.global_step],
            restores_loader=True,
            moved_by=_epochs_moved(trainer),
            fix_for_samples=(
                "keep the batch size, the accumulation and the number of devices, and leave ignore_data_skip off"
            ),
            fix_for_state="resume from a whole checkpoint: save_only_model=True leaves the optimizer and schedule out",
        )


def _epochs_moved(trainer: Any) -> float:
    """The Trainer finds its place in the data from the count of updates, which may have had another size."""
    state = trainer.state
    saved = state.epoch or 0
    if trainer.args.ignore_data_skip:
        return -(saved % 1)
    if trainer.args.max_steps > 0 or trainer.args.num_train_epochs % 1:  # the length of an epoch is not known
        return 0.0
    updates = state.max_steps / trainer.args.num_train_epochs
    moved = state.global_step / updates - saved
    return moved if abs(moved) > 1 / updates else 0.0


def _has_own_loss(trainer: Any) -> bool:
    """Whether the user's code computes the loss, and is called as the Trainer's own step calls it."""
    subclasses = (kind for kind in type(trainer).__mro__ if not kind.__module__.startswith("transformers."))
    own = {name for kind in subclasses for name in vars(kind)}
    is_plain_step = own.isdisjoint({"training_step", "_prepare_inputs"})
    return is_plain_step and ("compute_loss" in own or trainer.compute_loss_func is not None)


class HuggingFace:
    """Hands each batch to the loop's step only when the library does. Its patches last as long as the loop's."""

    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._read_ahead: list[Delivery] = []
        self._num_items: object = None
        loop.installed.enter_context(when_imported("accelerate.data_loader", self._patch_loaders))
        loop.installed.enter_context(when_imported("transformers.trainer", self._patch_trainer))

    def _patch_loaders(self, module: ModuleType) -> None:
        for name in ("DataLoaderShard", "DataLoaderDispatcher"):
            self._patch(_LOADERS, getattr(module, name, None), self._iterate, "__iter__")

    def _patch_trainer(self, module: ModuleType) -> None:
        self._patch(_TRAINER, module.Trainer, self._read_update, "get_batch_samples")
        self._patch(_TRAINER, module.Trainer, self._prepare, "_prepare_inputs")

    def _patch(self, patch: Patch, owner: object, handler: Callable[..., Any], name: str) -> None:
        """Without it, the loop notices that batches are read ahead, and says that it cannot name their samples."""
        if installed := Barrier().call(patch.owner, patch.install, owner, handler, name):
            self._loop.installed.enter_context(installed)

    def _iterate(self, original: Callable[[Any], Iterator[Any]], loader: Any) -> Iterator[Any]:
        loop = self._loop
        batches = original(loader)
        # A dispatcher joins and splits the batches of all ranks, so that their indices say nothing.
        keeps_batches = type(loader).__name__ == "DataLoaderShard"
        fetched: list[Delivery] = []
        for index in count():
            with loop.collecting() as new:
                batch = next(batches, self)
            fetched = [*fetched[-1:], *new]
            if batch is self:
                break
            own = fetched[-1:] if loader.end_of_dataloader else fetched[-2:-1]
            if own and keeps_batches:
                own[0].batch = batch
                loop.hand_over(own[0])
            else:
                loop.hand_over(Delivery(Step(), batch, batch, fetched[-1].source if fetched else NO_LOADER, index))
            yield batch
        if fetched:
            loop.end_pass(fetched[-1].source)

    def _read_update(self, original: Callable[..., Any], trainer: object, /, *args: object, **kwargs: object) -> Any:
        if self._loop.is_watching() and not self._read_ahead:
            self._loop.attempt(self._follow, trainer)
        with self._loop.collecting() as self._read_ahead:
            batches, self._num_items = original(trainer, *args, **kwargs)
        return batches, self._num_items

    def _prepare(self, original: Callable[..., Any], trainer: object, inputs: object) -> Any:
        """The first thing that a training step does with its batch."""
        for position, delivery in enumerate(self._read_ahead):
            if delivery.batch is inputs:
                del self._read_ahead[: position + 1]
                delivery.source.trains = True
                self._loop.hand_over(delivery)
                break
        return original(trainer, inputs)

    def _compute_loss(self, trainer: Any, batch: object) -> Tensor:
        inputs = trainer._prepare_inputs(batch)
        with trainer.compute_loss_context_manager():
            return trainer.compute_loss(trainer.model_wrapped, inputs, num_items_in_batch=self._num_items).mean()

    def _follow(self, trainer: Any) -> None:
        loop = self._loop
        steps = loop.start()
        if not steps.has_model:
            loop.add_model(trainer.model_wrapped)
        run = steps.run
        # It may hold collectives, which one rank cannot rerun alone. A check reruns only the model, on other batches.
        if run.ranks.world_size == 1 and not run.disposable and _has_own_loss(trainer):
            run.compute_loss = partial(self._compute_loss, trainer)
        state = trainer.state
        if state.global_step and run.stage is not Stage.TRAIN and not run.updates:
            run.checkpoints = _Resumed(trainer)
            run.earlier_updates = state.global_step
            run.epoch = int(state.epoch or 0)
        run.plan = run.plan._replace(
            epochs=state.num_train_epochs, steps=state.max_steps, accumulation=trainer.args.gradient_accumulation_steps
        )
