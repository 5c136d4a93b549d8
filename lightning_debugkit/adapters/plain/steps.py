"""Cutting a plain loop into steps, epochs and evaluations.

A step begins when a loader gives a batch or, without one, when the model is called. The user's code is followed from
there to the first backward. The step lasts until the next batch, and trains if a backward or an update is part of it.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from lightning_debugkit.adapters.plain import objects
from lightning_debugkit.adapters.plain.batches import NO_LOADER, Delivery, Pass, combined, shuffles
from lightning_debugkit.adapters.plain.epochs import EpochCount
from lightning_debugkit.adapters.plain.rerun_target import KeptCall, fields_of
from lightning_debugkit.adapters.plain.session import PlainSession
from lightning_debugkit.run.exceptions import may_come_of_nan
from lightning_debugkit.run.recorder import StepRecorder
from lightning_debugkit.run.steps import Phase, Stage, Step
from lightning_debugkit.source import Line

_MOST_CALLS = 8
"""A rerun repeats so many calls of the models in one step."""
_MOST_BATCHES = 16
"""The inputs of so many batches of one update are kept for a rerun."""
_PRECISIONS: dict[torch.dtype | None, str] = {torch.float16: "16-mixed", torch.bfloat16: "bf16-mixed"}


class Steps:
    """Makes a run's events of what `Loop` sees: batches, calls of a model, backward and updates."""

    def __init__(self, session: PlainSession, optimizers: list[Optimizer]) -> None:
        self.session = session
        self.run = session.run
        self.has_model = False
        self.has_trained = False
        """Whether a backward or an update has been part of a training step."""
        self.epoch: Pass | None = None
        """The pass that is being trained on."""
        self._events = session.events
        self._given_optimizers = optimizers
        self._trained_datasets: set[int] = set()
        self._waiting: list[Delivery] = []
        self._unused: Delivery | None = None
        """The last batch, if the next was asked for before the model was called."""
        self._current: Delivery | None = None
        self._training_started = False
        self._evaluating = False
        self._next_index = 0
        """The batch index of a training step that no loader has given a batch."""
        self._epochs = EpochCount()
        self._last_trained: Step | None = None
        self._since_update: deque[Step] = deque()
        self._without_backward: deque[Step] = deque(maxlen=_MOST_BATCHES)
        """The training steps since the last backward."""
        self._batches_since_update = 0

    @cached_property
    def _recorder(self) -> StepRecorder:
        return self.session.start_steps()

    def set_models(self, models: list[nn.Module]) -> None:
        self.run.module = objects.as_one(models)
        self.has_model = True
        if self._training_started:
            self.session.find_optimizers(self._given_optimizers)

    # Batches

    def begin_pass(self, loader: DataLoader[Any]) -> Pass:
        if not self._is_within_step(loader):
            self._drop_batches()
        trains = self.run.module.training or id(loader.dataset) in self._trained_datasets
        trains |= shuffles(loader) and not self.has_trained  # a pretrained model is loaded in eval mode
        source = Pass(loader, trains and torch.is_grad_enabled())
        self.session.track(loader, Stage.TRAIN if source.trains else Stage.VALIDATE, all_at_once=False)
        return source

    def end_pass(self, source: Pass) -> None:
        """A backward may follow the pass, as for the sum of its losses. So its last step can outlast it."""
        current = self._current
        if current is not None and current.source is source and current.awaits_backward and not self._waiting:
            current.outlasts_pass = True
        elif not self._is_within_step(source.loader):
            self._drop_batches()
        self.run.batches_seen[id(source.loader)] = source.delivered
        if source is self.epoch:
            self.run.plan = self.run.plan._replace(batches=source.delivered)
            if self._current is None:
                self._end_epoch()
        elif not source.trains:
            self._end_evaluation()

    def before_fetch(self) -> None:
        """A loop may fetch its next batch between forward and backward. Its step then lasts until the next call."""
        current = self._current
        if current is not None and current.awaits_backward and not self._waiting:
            self._end_forward(current, None)
        else:
            self.end_step()

    def deliver(self, delivery: Delivery) -> None:
        """The user's code gets a batch."""
        source = delivery.source
        if self._current is not None and self._current.awaits_backward and self._current.source is source:
            self._waiting = [delivery]
            return
        if self._is_within_step(source.loader):
            return
        self.end_step()
        if source.is_read_ahead:
            return
        if (unused := self._unused) is not None and unused.source is not source:
            unused.source.is_zipped = True
            unused.step = Step(sources=unused.step.sources)
            self._waiting = [unused]
            self._unused = None
        if self._waiting:
            self._waiting = [item for item in self._waiting if item.source is not source]
        self._waiting.append(delivery)
        if self.has_model and not source.is_zipped:
            self._begin_waiting()

    def end_step(self) -> None:
        if (current := self._current) is None:
            return
        run = self.run
        step = current.step
        if step.training and not current.learned and self._only_evaluates(current):
            self._was_evaluation(current)
        self._current = None
        self._unused = None if current.called or current.learned or current.source is NO_LOADER else current
        self._end_forward(current, current.output)
        if current.awaits_backward and step.training:
            self._without_backward.append(step)
        if run.on_accelerator:
            run.settle_calls(step, read=False)
        elif step not in self._since_update and step not in self._without_backward:
            step.arguments = ()
        self._recorder.end()
        run.history.retired.clear()
        run.between_steps = True
        if current.outlasts_pass:
            self._end_epoch()

    # Within a step

    def before_call(
        self, callee: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], caller: Line | None
    ) -> Delivery:
        """A model or a marked function is called."""
        run = self.run
        inputs = args, kwargs
        current = self._begin_waiting() if self._waiting else self._current
        if current is not None and self._unused is not None and not current.called:
            self._notice_read_ahead(current, self._unused, inputs)
        has_gradients = torch.is_grad_enabled()
        # A loop may evaluate on tensors of its own before it takes the next batch.
        if current is None or _is_over(current) or (current.updated and not has_gradients and not run.module.training):
            # Without gradients, such a call may be an evaluation, an agent's move or a generated token.
            stage = Stage.TRAIN if has_gradients else Stage.PREDICT
            current = self._begin_without_loader([*args, *kwargs.values()], stage)
        step = current.step
        device = run.device.type
        autocast = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
        run.precision = _PRECISIONS.get(autocast, "32-true")
        call = KeptCall(callee=callee, caller=caller, inputs=inputs, autocast=autocast, fields=[], complete=True)
        if not step.arguments and step.batch is not None:
            self._recorder.note_random_state(step)  # the loop may have drawn noise since the batch came
        if step.sampled and run.on_accelerator:
            run.usual_fields[step.stage, len(step.arguments)] = fields_of(inputs, step.batch)
        if not current.had_gradients and has_gradients:
            current.had_gradients = True
            current.awaits_backward = current.source is self.epoch and not current.source.is_read_ahead
        current.called = True
        if len(step.arguments) < _MOST_CALLS:
            step.arguments += (call,)
        step.phase = Phase.STEP
        return current

    def before_backward(self, loss: Tensor) -> Step:
        current = self._current
        if self._waiting and not (current and current.awaits_backward):
            current = self._begin_waiting()
        # Without a loader, a model that is used through other methods than its call shows only by its backward.
        if current is None or (current.updated and current.source is NO_LOADER):
            current = self._begin_without_loader(None, Stage.TRAIN)
        step = current.step
        # An evaluation may take gradients too, as for an adversarial attack.
        if step.training or not self.has_trained:
            self._note_training(current)
        self._end_forward(current, loss)
        if step.training and loss.numel() == 1:
            self._recorder.on_loss(step, loss)
            while self._without_backward:  # the loop may have added their losses to this one
                self._since_update.append(self._without_backward.popleft())
                self._events.on_loss(self._since_update[-1], loss)
        step.phase = Phase.BACKWARD
        return step

    def after_backward(self, step: Step) -> None:
        step.phase = Phase.LOOP
        if step.training:
            self._events.after_backward(step)

    def before_update(self, optimizer: Optimizer) -> None:
        run = self.run
        if self._waiting and self._current is None:
            self._begin_waiting()
        if self._current is None and self._last_trained:  # it follows a pass, and belongs to its last step
            step = self._last_trained
            step.sampled = True
        else:
            current = self._current or self._begin_without_loader(None, Stage.TRAIN)
            self._note_training(current)
            self._end_forward(current, None)
            current.updated = True
            run.between_steps = current.source is NO_LOADER
            step = current.step
        if optimizer not in run.optimizers or not run.updates:
            self._adopt(optimizer)
        if self._batches_since_update > run.plan.accumulation:
            run.plan = run.plan._replace(accumulation=self._batches_since_update)
        self._batches_since_update = 0
        self._events.before_update(step, optimizer)
        run.updates += 1
        self._without_backward.clear()
        for accumulated in self._since_update:
            if run.on_accelerator:
                run.settle_calls(accumulated, read=False)
            else:
                accumulated.arguments = ()  # they belong to weights that are about to change
        self._since_update.clear()

    # The end

    def finish(self) -> None:
        self.end_step()
        self._end_evaluation()
        self._end_epoch()
        if self.has_trained:
            if not self.run.optimizers:
                why = "no optimizer of torch.optim updates the model"
                self.run.reporter.not_checked("NaN before each update, zero_grad and train mode", why)
            self._events.on_train_end()
            self._events.on_fit_end()
        self.run.reporter.raise_queued()

    def fail(self, error: BaseException) -> None:
        """An exception is leaving the block. Raises its finding in its place, if a rule knows the cause."""
        self.session.start_steps()
        if self._current is not None and self._current.awaits_backward and not self._current.in_forward:
            self.end_step()  # the error is more likely about the batch that has been asked for since
            if self._waiting:
                self._begin_waiting()
        self._events.leave_step()
        if (current := self._current) is None:
            return
        if current.in_forward and isinstance(error, Exception):
            current.in_forward = False
            if may_come_of_nan(error):
                current.step.phase = Phase.STEP
            self._events.on_step_error(current.step, error)

    def _is_within_step(self, loader: DataLoader[Any]) -> bool:
        """Whether the loop turns to this other loader between a step's forward and its backward."""
        current = self._current
        if current is None or not current.awaits_backward or current.source.loader is loader:
            return False
        return current.source.is_open and self.run.module.training and torch.is_grad_enabled()

    def _drop_batches(self) -> None:
        self.end_step()
        self._unused = None
        self._waiting = []

    def _begin_waiting(self) -> Delivery:
        self.end_step()
        delivery = combined(self._waiting)
        self._waiting = []
        trains = torch.is_grad_enabled() if delivery.source is NO_LOADER else delivery.source.trains
        return self._begin(delivery, Stage.TRAIN if trains else Stage.VALIDATE)

    def _begin_without_loader(self, batch: object, stage: Stage) -> Delivery:
        self.end_step()
        return self._begin(Delivery(Step(), batch, batch, index=self._next_index), stage)

    def _begin(self, delivery: Delivery, stage: Stage) -> Delivery:
        run = self.run
        step = delivery.step
        recorder = self._recorder
        after_evaluation = False
        if stage is Stage.TRAIN:
            after_evaluation = self._evaluating or (run.stage is Stage.PREDICT and not run.module.training)
            self._end_evaluation()
            self._enter_epoch(delivery.source)
            self._next_index = delivery.index + 1
        self._evaluating |= stage is Stage.VALIDATE
        run.stage = stage
        run.next_step = step
        run.between_steps = stage is Stage.PREDICT
        recorder.keep(step, delivery.host_batch)
        recorder.begin(delivery.index, 0, sampled=after_evaluation)
        self._current = delivery
        recorder.enter(step, delivery.batch)
        delivery.in_forward = True
        step.phase = Phase.LOOP
        return delivery

    def _end_forward(self, current: Delivery, output: object) -> None:
        if current.in_forward:
            current.in_forward = False
            self._events.leave_step()
            self._events.after_step(current.step, output)
            if not current.step.training:
                self._events.after_evaluation_step(current.step, output)

    def _note_training(self, current: Delivery) -> None:
        step = current.step
        source = current.source
        if not step.training:
            step.stage = self.run.stage = Stage.TRAIN
            self._evaluating = False
            self._enter_epoch(source)
        if not self.has_trained:
            self.has_trained = True
            if not self.run.optimizers:
                self.session.find_optimizers(self._given_optimizers)
        self._epochs.has_trained = True
        if not source.has_trained:
            source.trains = source.has_trained = True
            self._trained_datasets.add(id(source.loader.dataset))
        if step not in self._since_update:
            self._batches_since_update += 1
            self._since_update.append(step)
            while len(self._since_update) > _MOST_BATCHES:
                self._since_update.popleft().arguments = ()
        self._last_trained = step
        current.learned = True
        current.awaits_backward = False

    def _only_evaluates(self, current: Delivery) -> bool:
        """For a pass that was taken for training, and whose step has had no backward."""
        if current.source.has_trained or not current.called:
            return False
        is_other_data = self.has_trained and id(current.source.loader.dataset) not in self._trained_datasets
        return is_other_data or not current.had_gradients

    def _was_evaluation(self, current: Delivery) -> None:
        current.source.trains = False
        current.step.stage = self.run.stage = Stage.VALIDATE
        self._evaluating = True
        if current.source is self.epoch:
            self.run.epoch += self._epochs.end()
            self.epoch = None

    def _enter_epoch(self, source: Pass) -> None:
        run = self.run
        if self.epoch is not None and source in (self.epoch, NO_LOADER):
            return
        self._end_epoch()
        if source is not NO_LOADER:
            run.plan = run.plan._replace(batches=run.batches_of(source.loader))
        run.epoch += self._epochs.begin(has_loader=source is not NO_LOADER)
        if not self._training_started:
            self._training_started = True
            self.session.find_optimizers(self._given_optimizers)
            self.session.start_training()
        self.epoch = source
        self._events.on_train_epoch_start()

    def _end_epoch(self) -> None:
        if self.epoch is None:
            return
        if self.has_trained:
            self._events.on_train_epoch_end()
        self.run.epoch += self._epochs.end()
        self.epoch = None

    def _end_evaluation(self) -> None:
        if self._evaluating:
            self._evaluating = False
            self._events.on_evaluation_end()

    def _adopt(self, optimizer: Optimizer) -> None:
        """It takes the place of any that has no other parameters, such as one from an earlier cell of a notebook."""
        own = objects.parameter_ids(optimizer)
        others = [item for item in self.run.optimizers if not objects.parameter_ids(item) <= own]
        self.run.optimizers = [*others, optimizer] if self.run.updates else [optimizer, *others]

    def _notice_read_ahead(self, current: Delivery, unused: Delivery, inputs: object) -> None:
        self._unused = None
        is_of_unused = any(fields_of(inputs, unused.batch)) and not any(fields_of(inputs, current.batch))
        if is_of_unused and current.source is not NO_LOADER:
            current.source.is_read_ahead = True
            self._next_index = unused.index
            why = "the loop fetches batches ahead of its steps, so samples are given by their position in the batch"
            self.run.reporter.not_checked("the indices of samples", why)


def _is_over(current: Delivery) -> bool:
    """Whether a call of the model begins another step, although no loader has given another batch."""
    source = current.source
    if current.outlasts_pass:
        return True
    if source.is_open and not source.is_read_ahead:
        return False
    if not (current.called or current.learned):
        return source.is_read_ahead
    return current.learned or not current.step.training or not current.had_gradients
