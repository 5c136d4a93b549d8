"""The check before each optimizer step: the loss, the gradients and the running statistics, in one read."""

from __future__ import annotations

import math
from collections import deque
from dataclasses import dataclass
from itertools import islice

import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.amp.grad_scaler import OptState
from torch.optim import Optimizer

from lightning_debugkit.compat import is_recording, scale_from_own_scaler
from lightning_debugkit.config import NonFiniteConfig
from lightning_debugkit.findings import Finding, text_of
from lightning_debugkit.nonfinite import diagnosis, state
from lightning_debugkit.nonfinite.actions import Actions, BadUpdate, Damage
from lightning_debugkit.nonfinite.asserting_kernels import Marks
from lightning_debugkit.nonfinite.divergence import DIVERGENCE, Reading, Trend
from lightning_debugkit.nonfinite.inputs import LabelFields
from lightning_debugkit.nonfinite.loop_variables import at_first_bad_variable
from lightning_debugkit.run import reductions
from lightning_debugkit.run.events import Monitor
from lightning_debugkit.run.exceptions import may_come_of_nan
from lightning_debugkit.run.run import Run
from lightning_debugkit.run.steps import Step
from lightning_debugkit.severity import Effect

_MANUAL_ACCUMULATION = 16
"""The batches kept where the user's code calls the optimizer, so that nothing says how many make one update."""
_KEPT_BYTES = 64 * 2**20
"""The most that the batches of one update may take. A NaN in an earlier one is stopped, but not traced."""
_MAX_LOSSES = 1024


@dataclass(slots=True)
class Update:
    """One optimizer step. Its numbers are on the device until they are read."""

    optimizer: Optimizer
    step: Step
    batches: list[Step]
    """The step of each loss."""
    scalars: tuple[list[Tensor], ...]
    """The losses, the norms of the gradients, their scale, the float guard's marks, the running statistics."""
    lr: float
    has_scaler: bool
    losses: list[float] | tuple[()] = ()
    norm: float = math.nan
    still_scaled: bool = False


class FiniteUpdates(deque[Update]):
    """The updates that have passed, for the check for spikes to take."""

    def __init__(self) -> None:
        super().__init__(maxlen=256)


class NonFiniteUpdateMonitor(Monitor):
    """Keeps NaN and Inf out of the weights."""

    title = "NaN and Inf"
    section = "nonfinite"
    order = 130

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._config = run.config.nonfinite or NonFiniteConfig()
        self._skips = self._config.action == "skip"
        self.sampled_events = () if self._skips else ("on_batch_start",)
        self._state = state.ModelState(run)
        self._actions = Actions(run, self._config, self._state)
        self._trend = run.shared(Trend)
        self._passed = run.shared(FiniteUpdates) if run.config.learning else deque(maxlen=0)
        self._marks = run.shared(Marks)
        self._buffers: reductions.Buffers | None = None
        self._scaler: GradScaler | None = None
        self._batches: list[Step] = []
        self._losses: list[Tensor] = []
        self._last_batches: list[Step] = []
        self._unread: list[Update] = []
        self._count = 0
        self._seen_gradients = False
        self._has_optimizer = True

    def on_train_start(self) -> None:
        if self.run.sharded:
            why = "the weights are sharded: a NaN stops the rank that sees it, with no rerun, skip or checkpoint"
            self.reporter.not_checked("the origin of NaN and Inf", why)
        self._emit(self.run.barrier.call(state.PART, self._state.check_start))
        self._buffers = self._state.buffers or None

    def on_train_epoch_start(self) -> None:
        if self._skips:  # the batches of one update may span two epochs
            self._actions.rollback.save(buffers=False)

    def on_batch_start(self, step: Step) -> None:
        run = self.run
        if not step.training:
            self._read()  # while the training batches are still kept
            return
        if step.sampled:
            wanted = run.limits().accumulation * self._config.every_n_steps
            wanted = min(256, wanted if run.automatic else max(wanted, _MANUAL_ACCUMULATION))
            run.history.keep_at_least(max(1, min(wanted, _KEPT_BYTES // max(1, step.size))))
        if self._skips and not self._losses:
            self._actions.rollback.save()

    def on_loss(self, step: Step, loss: Tensor) -> None:
        if step.sampled:
            self._scaler = self.run.scaler
            self._has_optimizer = self.run.automatic or bool(self.run.optimizers)
        if step.label_fields:
            self.run.shared(LabelFields).learn(step)
        if not self._has_optimizer:
            self._check_loss_alone(step, loss)
        if len(self._losses) == _MAX_LOSSES:
            del self._batches[0], self._losses[0]
        self._batches.append(step)
        self._losses.append(loss.detach().sum())  # a copy, since a CUDA graph reuses its outputs

    def before_update(self, step: Step, optimizer: Optimizer) -> None:
        batches, self._batches = self._batches, []
        losses, self._losses = self._losses, []
        if self.run.on_accelerator and is_recording():
            self.reporter.not_checked("NaN and Inf in a captured optimizer step", "a CUDA graph allows no read")
            return
        groups = optimizer.param_groups
        gradients = [grad for group in groups for weight in group["params"] if (grad := weight.grad) is not None]
        norms = reductions.sizes(gradients)
        # A GradScaler leaves it to a fused optimizer to skip an overflow.
        has_scaler = self._scaler is not None or "found_inf" in vars(optimizer)
        scale = self._scale_in(optimizer, norms[0]) if has_scaler and norms else []
        marks = self._marks.take_all() if self._marks.waiting else []
        statistics = self._buffers.measure() if self._buffers is not None else []
        lr = groups[0].get("lr") if groups else None
        lr = lr if isinstance(lr, (float, int)) else math.nan
        self._unread.append(Update(optimizer, step, batches, (losses, norms, scale, marks, statistics), lr, has_scaler))
        self._count += 1
        if len(self._unread) >= self._config.every_n_steps:
            self._read(gradients if self._config.every_n_steps == 1 else None)

    def on_train_epoch_end(self) -> None:
        self._actions.skipped.report(self._count)

    def on_train_end(self) -> None:
        self._read()
        if self.run.shared(Damage).finding is None:
            self._emit(self.run.barrier.call(state.PART, self._state.check_end))

    def on_end(self) -> None:
        self._actions.rollback.cancel()
        self._actions.skipped.report(self._count)

    def summarize(self) -> None:
        if self._count:
            self.reporter.collector.set_trend(self._trend.series())
            skipped = f", of which {n} were skipped" if (n := self._actions.skipped.count) else ""
            summary = f"loss, gradients and running statistics at {self._count} optimizer steps{skipped}"
            self.reporter.checked(f"{self.title} (train)", summary)

    def explain(self, error: Exception) -> Finding | None:
        """A check that NaN fails raises within the step, as BCE does on the CPU. The weights are then still good."""
        run = self.run
        step = run.current_step
        if step is None or run.health.lost or not may_come_of_nan(error):
            return None
        in_clipping = "The total norm of order" in text_of(error)
        if not (step.in_rerunnable_code or in_clipping):
            return None
        steps = list(dict.fromkeys([*self._batches, step])) if in_clipping else [step]
        traced = diagnosis.trace(run, steps)
        if (finding := traced.finding) is None or finding.code in self.reporter.ignored:
            return None
        step = steps[traced.position or 0]
        finding = diagnosis.prefer_divergence(run, finding)
        if step.training:
            finding = self._state.initial.blame(finding)
            if finding.code == DIVERGENCE.name or self._state.damage() is None:
                finding = self._actions.save_last_good(finding)
        return self.reporter.record_fatal(diagnosis.into_dataset(run, finding, step), step)

    def _check_loss_alone(self, step: Step, loss: Tensor) -> None:
        """In a loop that updates its weights by hand, no update is seen. Its first bad loss can still be named."""
        damage = self.run.shared(Damage)
        self._has_optimizer = bool(self.run.optimizers)
        if self._has_optimizer or damage.finding or is_recording():
            return
        (value,) = self.run.reads.read([loss.detach().sum()])
        if not math.isfinite(value):
            finding = diagnosis.without_rerun(self.run, diagnosis.BadStep(step, [step], value))
            damage.finding = at_first_bad_variable(finding)
            self.reporter.emit(damage.finding, step, Effect.SURVIVED)

    def _read(self, gradients: list[Tensor] | None = None) -> None:
        """Check the updates so far. ``gradients`` are those of the only one, if it has not been applied yet."""
        updates, self._unread = self._unread, []
        scalars: list[Tensor] = []
        for update in updates:
            for group in update.scalars:
                scalars += group
        values = self.run.reads.read(scalars)
        all_finite = math.isfinite(sum(values))
        numbers = iter(values)
        for update in updates:
            groups = [list(islice(numbers, len(group))) for group in update.scalars]
            losses, norms, scale, _, _ = groups
            update.scalars = ()
            for batch in (*update.batches, update.step):
                batch.checked = True
            self._seen_gradients |= bool(norms)
            # A second optimizer steps on the gradients of the same batches.
            if update.batches or update.step not in self._last_batches:
                self._last_batches = update.batches
            if not all_finite and (bad := self._what_is_bad(update, groups, gradients)):
                self._actions.respond(bad)
                continue
            if self._actions.streaks:
                self._actions.streaks.pop(update.optimizer, None)
            if self._buffers is not None:
                self._buffers.accept()
            if norms:
                update.norm = math.hypot(*norms) / (scale[0] if scale and scale[0] else 1)
            if losses or norms:
                update.losses = losses
                update.still_scaled = bool(scale)
                loss = sum(losses) / len(losses) if losses else math.nan
                self._trend.add(Reading(update.step.global_step, loss, update.norm, update.lr))
                self._passed.append(update)

    def _what_is_bad(
        self, update: Update, groups: list[list[float]], gradients: list[Tensor] | None
    ) -> BadUpdate | None:
        run = self.run
        losses, norms, scale, marks, statistics = groups
        bad_losses = (pair for pair in zip(update.batches, losses, strict=True) if not math.isfinite(pair[1]))
        guarded = not math.isfinite(sum(marks))
        step, loss = next(bad_losses, (update.step, math.nan if guarded else None))
        # Gradients that were there at other steps have been dropped by the user, which protects the weights.
        never_seen = run.automatic and self._count > 1 and not self._seen_gradients
        hidden = loss is not None and not norms and ("DeepSpeed" in run.strategy or never_seen)
        bad = BadUpdate(
            step,
            sorted({*self._last_batches, update.step}, key=lambda batch: batch.number),
            loss,
            optimizer=update.optimizer,
            gradients=hidden or not (math.isfinite(sum(norms)) or self._only_huge(update, gradients, norms)),
            statistics=not math.isfinite(sum(statistics))
            and bool(reductions.not_finite(self._state.buffers.statistics())),
            guarded=guarded,
            hidden=hidden,
            in_time=gradients is not None,
            has_scaler=update.has_scaler or (hidden and run.precision.startswith("16")),
            scale=scale[0] if scale else None,
        )
        return bad if loss is not None or bad.gradients or bad.statistics else None

    def _only_huge(self, update: Update, gradients: list[Tensor] | None, norms: list[float]) -> bool:
        """Whether the gradients are finite, and only their norm has overflowed."""
        if gradients is None:  # they are gone, but an infinite gradient has left its mark on the weights
            return not math.isnan(sum(norms)) and (update.has_scaler or self._state.damage() is None)
        return all(map(reductions.all_finite, gradients))

    def _scale_in(self, optimizer: Optimizer, like: Tensor) -> list[Tensor]:
        """The GradScaler's scale, if the gradients still have it."""
        if scale := scale_from_own_scaler(optimizer):
            return scale
        if self._scaler is None or "found_inf" in vars(optimizer):
            return []
        stage = self._scaler._per_optimizer_states.get(id(optimizer), {}).get("stage", OptState.READY)
        return [self._scaler.scale(torch.ones_like(like))] if stage is OptState.READY else []

    def _emit(self, finding: Finding | None) -> None:
        if finding is not None:
            self.reporter.emit(finding, effect=Effect.SURVIVED if self._config.action == "warn" else Effect.USUAL)
