"""A resumed run that does not continue the earlier one: in its samples, its rate, its optimizer's state or its loss."""

from __future__ import annotations

import math
from statistics import fmean, median
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR
from torch.utils import data

from lightning_debugkit.codes import Code
from lightning_debugkit.learning.base import LearningMonitor, in_order, largest_setting, loader_of, sample_fields
from lightning_debugkit.learning.earlier_run import report_behind
from lightning_debugkit.learning.losses import LossHistory
from lightning_debugkit.report.model import Report
from lightning_debugkit.run import passive, sketches
from lightning_debugkit.run.abilities import Resume
from lightning_debugkit.run.run import Run
from lightning_debugkit.run.steps import Step

RESUME_MISMATCH = Code(
    "resume-mismatch",
    detects="A resume in mid-epoch whose loader starts over, so that samples are repeated and others left out; a "
    "learning rate or a scheduler that does not continue the checkpoint's; optimizer state that was not restored; and "
    "a loss that jumps above where the earlier run stood.",
    matters="The resumed run is not the run that was interrupted, and nothing else tells you so.",
    example='ModelCheckpoint(every_n_train_steps=1000); trainer.fit(model, loader, ckpt_path="last")',
    fix="use a loader with state_dict and load_state_dict, such as torchdata's StatefulDataLoader, or save checkpoints "
    "only at the end of an epoch",
)

_RESTORE_SCHEDULER = "return the scheduler from configure_optimizers, and keep the checkpoint's 'lr_schedulers'"
_RESTORE_OPTIMIZER = "keep the checkpoint's 'optimizer_states', and build the optimizer only in configure_optimizers"
_FIRST_LOSSES = 5
_FIRST_UPDATES = 3
_ROUND_FACTORS = (0.01, 0.1, 0.2, 0.25, 0.3, 1 / 3, 0.5)
_EARLIER_LOSSES = 20
_SHUFFLING = (data.RandomSampler, data.SubsetRandomSampler, data.DistributedSampler)


class ResumeMismatchMonitor(LearningMonitor):
    """Compares the first steps after a resume with the checkpoint, and with the report of the run that saved it."""

    title = "the resume"
    order = 262  # after the loss history has been brought up to date

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._resume: Resume | None = None
        """Until the first steps have been compared."""
        self._earlier: Report | None = None
        self._rates: dict[Optimizer, float] = {}
        """Each optimizer's rate in the checkpoint, and then at its last update."""
        self._without_state: list[Optimizer] = []
        self._first_step = 0
        self._is_shuffled = False

    def on_fit_start(self) -> None:
        self._resume = self.run.checkpoints.resumed()

    def on_batch_start(self, step: Step) -> None:
        if not step.training:
            return
        if not step.global_step:
            self._resume = None
        if not step.number and (resume := self._resume):
            self.checked("its samples, learning rates and optimizer state")
            self._first_step = step.global_step
            self._is_shuffled = in_order(step) is False
            self._earlier = report_behind(resume.path, step.global_step, self.reporter.collector)
            self._rates = dict(zip(self.run.optimizers, resume.rates, strict=False))
            had_state = dict(zip(self.run.optimizers, resume.has_state, strict=False))
            self._without_state = [item for item in self.run.optimizers if not item.state and had_state.get(item, True)]
            self._compare_samples(step, resume)
            self._compare_schedulers(resume)
        if not step.batch_idx and self.run.ranks.rank == 0:
            self.reporter.collector.update_rank(epoch_start=[step.epoch, _fingerprint(step)])

    def before_update(self, step: Step, optimizer: Optimizer) -> None:
        if self._resume and optimizer in self._rates:
            self._compare_rate(step, optimizer)

    def on_batch_end(self, step: Step) -> None:
        if self._resume is None or not step.training:
            return
        if step.number < max(_FIRST_LOSSES, _FIRST_UPDATES * self.run.limits().accumulation):
            self.run.sample_next = True
        else:
            self.on_train_end()

    def on_train_end(self) -> None:
        if resume := self._resume:
            self._resume = None
            self._compare_state(resume)
            self._compare_loss()

    def _emit(self, subject: str, message: str, fix: str = "", *, certain: bool = True, **evidence: Any) -> None:
        severity = None if certain else "note"
        self.emit_once(RESUME_MISMATCH.finding(message, fix, severity=severity, subject=subject, **evidence))

    def _compare_samples(self, step: Step, resume: Resume) -> None:
        """Lightning goes on counting the epoch's batches, but takes them from the start of a new pass."""
        loader = loader_of(step)
        if resume.moved_by:
            self._count_moved(resume, loader)
        limits = self.run.limits()
        if not 0 < step.batch_idx < limits.batches or resume.restores_loader:
            return
        sampler = getattr(getattr(loader, "batch_sampler", None), "sampler", None)
        batch_size = getattr(loader, "batch_size", None) or max(map(len, sample_fields(step).values()), default=0)
        recorded = self._earlier.ranks[0].get("epoch_start") if self._earlier and not self.run.ranks.rank else None
        repeats_order = recorded == [step.epoch, _fingerprint(step)] or type(sampler) is data.SequentialSampler
        if getattr(sampler, "replacement", False):  # such a sampler never promised each sample once
            return
        if not batch_size or not (repeats_order or (type(sampler) in _SHUFFLING and limits.whole_epochs)):
            why = "it is not known whether this loader goes on where it was"
            self.reporter.not_checked("the samples after the resume", why)
            return
        repeats_order |= type(sampler) is data.DistributedSampler and not sampler.shuffle
        total = limits.batches * batch_size
        if sampler is not None and type(sampler) in (data.SequentialSampler, *_SHUFFLING):
            total = min(total, len(sampler))
        earlier_size = self._earlier.hyperparameters.get("batch_size") if self._earlier else None
        done = min(total, step.batch_idx * (earlier_size if type(earlier_size) is int else batch_size))
        to_come = min(total, (limits.batches - step.batch_idx) * batch_size)
        ranks = self.run.ranks.world_size
        repeated = round(min(done, to_come) if repeats_order else done * to_come / total)
        left_out = round(total - done - to_come + repeated) if total < math.inf else 0
        effect = f"{ranks * repeated} samples are trained on twice and {ranks * left_out} are left out"
        if not repeats_order:
            effect = f"in a new shuffle about {effect} ({ranks * min(done, to_come):.0f} if it repeats its order)"
        message = f"the run resumed at batch {step.batch_idx} of epoch {step.epoch}, but its loader starts over"
        self._emit("samples", f"{message}: {effect}", repeated=ranks * repeated, left_out=ranks * left_out)

    def _count_moved(self, resume: Resume, loader: data.DataLoader[object] | None) -> None:
        share = abs(resume.moved_by)
        total = passive.length(getattr(loader, "dataset", None))
        amount = f"about {round(share * total)} samples" if total else f"{share:.0%} of an epoch's samples"
        effect = "trained on twice" if resume.moved_by < 0 else "left out"
        message = f"the run goes on at another place in the data than the checkpoint's: {amount} are {effect}"
        self._emit("samples", message, resume.fix_for_samples)

    def _compare_schedulers(self, resume: Resume) -> None:
        saved = dict(enumerate(resume.scheduler_steps))
        position = self.run.position()
        for number, scheduler in enumerate(self.run.schedulers()):
            count = vars(scheduler).get("last_epoch")
            by_steps = any(item.scheduler is scheduler and item.interval == "step" for item in self.run.schedules())
            expected = saved.get(number, position.step if by_steps else position.epoch)
            if isinstance(count, int) and count < expected:
                self._emit(
                    "learning rate",
                    f"{type(scheduler).__name__} was not restored: its learning rate schedule goes on from its step "
                    f"{count}, although the run resumed at optimizer step {position.step}",
                    resume.fix_for_state or _RESTORE_SCHEDULER,
                )

    def _compare_rate(self, step: Step, optimizer: Optimizer) -> None:
        before = self._rates[optimizer]
        rate = self._rates[optimizer] = largest_setting([optimizer])
        is_at_an_end = min(step.global_step, self.run.limits().steps - step.global_step) < 4  # where a rate is steep
        if before / 1.5 <= rate <= before * 1.5 or is_at_an_end:
            return
        schedulers = [item for item in self.run.schedulers() if item.optimizer is optimizer]
        # The checkpoint holds all of a scheduler, but for a function such as LambdaLR's.
        if step.number >= self.run.limits().accumulation and not all(isinstance(item, LambdaLR) for item in schedulers):
            return
        # The user's own code may change the rate with each epoch, by as much as schedules do.
        may_be_planned = not step.batch_idx and not schedulers and before / 11 < rate < 2.1 * before
        if schedulers and step.number:  # a function that lowers the rate in stages does so by a round factor
            may_be_planned = any(math.isclose(rate, factor * before) for factor in _ROUND_FACTORS)
        self._emit(
            "learning rate",
            f"the learning rate does not continue the checkpoint's: it went from {before:.3g} to {rate:.3g} at step "
            f"{step.global_step}",
            "unless that is meant, compute the rate from global_step and with the earlier run's settings, and do not "
            "set it or build the optimizer again after the checkpoint has been loaded",
            certain=not may_be_planned,
        )

    def _compare_state(self, resume: Resume) -> None:
        """An optimizer that began without state and has some by now is one that needs it."""
        for optimizer in self._without_state:
            names = {name for state in optimizer.state.values() for name, value in state.items() if value is not None}
            if names and not self.run.sharded:
                self._emit(
                    "optimizer state",
                    f"the optimizer state of {type(optimizer).__name__} was not restored: {', '.join(sorted(names))} "
                    "began from nothing after the resume",
                    resume.fix_for_state or _RESTORE_OPTIMIZER,
                )

    def _compare_loss(self) -> None:
        trend = self._earlier.trend if self._earlier and len(self.run.optimizers) == 1 else []
        earlier = {step: loss for step, loss, *_ in trend if step < self._first_step and isinstance(loss, float)}
        recent = list(earlier.values())[-_EARLIER_LOSSES:]
        losses = self.run.shared(LossHistory)
        losses.read()
        if len(recent) < _EARLIER_LOSSES // 2 or losses.count < _FIRST_LOSSES:
            why = "it takes the report of the earlier run, with ten losses of a single optimizer, and five new ones"
            self.reporter.not_checked("the loss after the resume", why)
            return
        before = fmean(recent)
        if not self._is_shuffled:  # the loss of data in a fixed order may swing with each epoch
            recent += [loss for step, loss in earlier.items() if step >= self._first_step - self.run.limits().batches]
        now = median(losses.first[:_FIRST_LOSSES]) / losses.factor  # the report has them as they went into backward
        least_jump = max(0.25 * abs(before), 0.1 * (earlier[min(earlier)] - before))
        if now > max(*recent, before + least_jump):
            self._emit(
                "loss",
                f"the loss jumped from {before:.3g} before the checkpoint to {now:.3g} after the resume",
                "look for what the checkpoint does not restore: tensors that are not registered as buffers, weights "
                "that a hook sets again, and data, splits or label maps that are built anew in another way",
            )


def _fingerprint(step: Step) -> int:
    """A number that tells a batch from others, and is the same in each process."""
    indices = step.sources[0].indices if step.sources else None
    if not indices or type(indices[0]) is not int:
        indices = sketches.sample_hashes(sample_fields(step).values())
    return hash(tuple(indices)) % 2**32
