"""The fused check before each optimizer step."""

from __future__ import annotations

import math
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from lightning_debugkit.capture import vitals
from lightning_debugkit.capture.steps import Step
from lightning_debugkit.compat.torch import steps_on_scaled_gradients
from lightning_debugkit.config import NonFiniteConfig
from lightning_debugkit.rules.divergence import Reading
from lightning_debugkit.run.incidents import Incident, Responder
from lightning_debugkit.run.session import Session
from lightning_debugkit.run.state_watch import StateWatch

_MAX_WINDOW = 1024


@dataclass(slots=True)
class _Update:
    """One optimizer step, as numbers that are still on the device."""

    optimizer: Any
    steps: list[Step]
    losses: list[tuple[Step, Tensor]]
    groups: tuple[list[Tensor], ...]
    """Guarded operands, gradients, running statistics, weights, other state, and the GradScaler's scale."""
    lr: Any


class UpdateWatch:
    """Reduces the loss, the gradients and the running statistics to a few numbers, and reads them together."""

    def __init__(self, session: Session, config: NonFiniteConfig) -> None:
        self.state = StateWatch(session)
        self.responder = Responder(session, config, self.state)
        self.updates = 0
        self._session, self._config = session, config
        self._window: list[Step] = []
        self._unread: list[_Update] = []
        scaler = getattr(session.trainer.precision_plugin, "scaler", None)
        self._scaler = scaler if scaler is not None and scaler.is_enabled() else None

    def add_loss(self, step: Step, loss: Tensor | None) -> None:
        if loss is not None:
            step.losses.append(loss.detach() if loss.ndim == 0 else loss.detach().sum())
        if not self._window or self._window[-1] is not step:
            self._window.append(step)
            del self._window[:-_MAX_WINDOW]

    def before_update(self, optimizer: Any, step: Step) -> None:
        self.add_loss(step, None)
        steps, self._window = self._window, []
        losses, guarded = [], []
        for item in steps:
            losses += [(item, loss) for loss in item.losses]
            guarded += item.guarded
            item.losses, item.guarded = [], []
        groups = optimizer.param_groups
        gradients = [grad for group in groups for parameter in group["params"] if (grad := parameter.grad) is not None]
        with torch.no_grad():
            sizes = vitals.sizes(gradients)
            scaled = self._scaler is not None and sizes and steps_on_scaled_gradients(optimizer)
            scale = [self._scaler.scale(torch.ones_like(sizes[0]))] if scaled and self._scaler else []
            numbers = (guarded, sizes, self.state.buffers.measure(), *self.state.measure(self.updates), scale)
        self._unread.append(_Update(optimizer, steps, losses, numbers, groups[0].get("lr") if groups else None))
        self.updates += 1
        if len(self._unread) >= self._config.every_n_steps:
            self.read(gradients if self._config.every_n_steps == 1 else None)

    def read(self, gradients: list[Tensor] | None = None) -> None:
        """Judge the updates so far. ``gradients`` are those of the only one, if it has not been applied yet."""
        updates, self._unread = self._unread, []
        scalars: list[Tensor] = []
        for update in updates:
            scalars += [loss for _, loss in update.losses]
            for group in update.groups:
                scalars += group
        values = iter(vitals.read(scalars))
        for update in updates:
            losses = list(islice(values, len(update.losses)))
            self._judge(update, losses, [list(islice(values, len(group))) for group in update.groups], gradients)

    def _judge(self, update: _Update, losses: list[float], groups: list[list[float]], gradients: Any) -> None:
        guarded, sizes, statistics, weights, others, scale = groups
        session, step = self._session, update.steps[-1]
        loss = sum(losses) / len(losses) if losses else math.nan
        norm = math.hypot(*sizes) / (scale[0] if scale and scale[0] else 1) if sizes else math.nan
        if weights:
            session.trend.add_weight_norm(step.global_step, math.hypot(*weights))
        if not math.isfinite(sum(losses) + sum(map(sum, groups))):
            bad_loss = next(
                (pair for pair in zip(update.losses, losses, strict=True) if not math.isfinite(pair[1])), None
            )
            incident = Incident(
                optimizer=update.optimizer,
                steps=update.steps,
                suspect=bad_loss[0][0] if bad_loss else step,
                loss=bad_loss and bad_loss[1],
                asserted=not _finite(guarded),
                # The norm of a huge but finite gradient overflows too.
                gradients=not _finite(sizes) and not self._finite_after_all(gradients, sizes),
                statistics=not _finite(statistics) and bool(vitals.not_finite(self.state.buffers.statistics())),
                weights=not _finite(weights),
                scaled=self._scaler is not None,
                in_time=gradients is not None,
            )
            if not _finite(others) and not incident.any and (finding := self.state.lesser_damage()):
                session.report(finding)
            if incident.any and self.responder.respond(incident):
                return
        self.responder.all_well(update.optimizer)
        self.state.buffers.accept()
        if losses or sizes:
            lr = update.lr if isinstance(update.lr, int | float) else math.nan
            session.trend.add(Reading(step.global_step, loss, norm, lr))

    def _finite_after_all(self, gradients: list[Tensor] | None, sizes: list[float]) -> bool:
        if gradients is None:  # they are gone, but an infinite gradient has left its mark on the weights
            return not any(map(math.isnan, sizes)) and (self._scaler is not None or self.state.damage() is None)
        return all(map(vitals.all_finite, gradients))


def _finite(values: list[float]) -> bool:
    return all(map(math.isfinite, values))
