"""A loss that stays at chance, rises or explodes, and the loss for the run's summary."""

from __future__ import annotations

from dataclasses import replace

from lightning_debugkit import severity
from lightning_debugkit.codes import Code, all_codes
from lightning_debugkit.config import LearningConfig
from lightning_debugkit.findings import Finding, Severity
from lightning_debugkit.learning.base import in_order
from lightning_debugkit.learning.calls import CallMonitor
from lightning_debugkit.learning.chance import OPERATIONS, FollowedStep, chance_of
from lightning_debugkit.learning.loss_causes import Cause, Training
from lightning_debugkit.learning.losses import LossHistory
from lightning_debugkit.probe.call import Call
from lightning_debugkit.probe.mode import Probe
from lightning_debugkit.report.model import LossSummary
from lightning_debugkit.run.run import Run
from lightning_debugkit.run.sketches import WeightSample
from lightning_debugkit.run.steps import Step

NOT_LEARNING = Code(
    "not-learning",
    detects="A loss that is still at chance (ln C for C classes, or the targets' variance) after learning.min_steps "
    "batches, or that rises steadily, when no other finding or suspect explains it. It names a layer whose output "
    "no longer depends on the input, dead units, data that is not normalised, a flipped sign, and how far the weights "
    "have moved.",
    matters="The model is no better than a constant guess.",
    example="torch.optim.Adam(self.parameters(), lr=1.0)  # every ReLU dies",
    fix="try to overfit two batches (in Lightning, with overfit_batches=2): if that works, check the labels against "
    "the inputs, and otherwise the learning rate and the model",
)

_FIRST_LOOK = 128
_LONGEST_PAUSE = 1024
_LAST_LOOK = 4096
_LOOK_STEPS = 8
_NEAR_CHANCE = 0.9
_FAR_ABOVE = 1.5
_UNKNOWN_CAUSE = Cause(
    "no cause was found, and more training may be the answer",
    f"some models stay at chance for a thousand steps. If this one has had more, {NOT_LEARNING.fix}",
)


class NotLearningMonitor(CallMonitor):
    """Looks at the losses after 128, 256, 512... batches and at the end.

    While the loss is not falling, it follows up to eight steps at each look, to see what the layers put out. A loss
    that stays near chance raises the run's suspects to warnings.
    """

    title = "the loss"
    order = 260
    operations = OPERATIONS

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._min_steps = (run.config.learning or LearningConfig()).min_steps
        self._losses = run.shared(LossHistory)
        self._training = Training(run)
        self._steps: list[FollowedStep] = []
        self._current: FollowedStep | None = None
        self._first_step = 0
        self._next_look = _FIRST_LOOK
        self._looking = False
        self._at_chance = False
        self._done = False

    def on_batch_start(self, step: Step) -> None:
        if not step.training:
            return
        if not step.number:
            self._first_step = step.global_step
        self._training.sample_weights(step)
        # Reading an accelerator makes it wait, which costs least where an epoch begins.
        convenient = not self.run.on_accelerator or not step.batch_idx or step.number % _LONGEST_PAUSE == 0
        if step.number >= self._next_look and convenient:
            self._next_look = step.number + min(step.number, _LONGEST_PAUSE)
            self._read()
            self._report(self._explosion(), final=False)
            if step.number <= _LAST_LOOK + _LONGEST_PAUSE and self._looks_stuck():
                self._steps = []
                self._looking = True
                self.follow_next_step()

    def begin(self, step: Step, probe: Probe) -> None:
        self._current = FollowedStep(shuffled=in_order(step) is False, measures_layers=self._looking)

    def inspect(self, call: Call) -> None:
        if self._current is not None:
            self._current.record(call)

    def on_batch_end(self, step: Step) -> None:
        followed = self._current
        self._current = None
        self._losses.take(self.run.new_losses)
        if followed is None or not step.training or self._losses.last_batch != step.number:
            return
        followed.loss = self._losses.factor * float(self._losses.latest)
        if not self._steps:
            self._training.rates.append(self._training.rate)
        self._steps.append(followed)
        if not self._looking:
            return
        # More steps serve only to confirm a constant or dead layer, or to estimate chance from the targets.
        if len(self._steps) < _LOOK_STEPS and (followed.constant_from or followed.dead or not followed.classifies):
            self.follow_next_step()
        else:
            self._looking = False
            self._losses.read()
            self._report(self._lack_of_progress(final=False), final=False)

    def on_train_end(self) -> None:
        self._read()
        self._report(self._explosion() or self._lack_of_progress(final=True) or self._standstill(), final=True)
        if self._losses.count and not self._must_fall and not self._losses.improved() and not self.run.disposable:
            why = "only a single loss that compares the output with targets from the batch has to"
            self.reporter.not_checked("whether the loss falls", why)

    def on_end(self) -> None:
        self._training.weights = WeightSample()

    def summarize(self) -> None:
        losses = self._losses
        if self.run.disposable:  # so few steps can show a loss that explodes, but not one that fails to fall
            return
        if not self.run.on_accelerator:  # which would have to wait, or may be lost
            self._read()
        if losses.count:
            summary = LossSummary(steps=losses.count, start=losses.start, end=losses.end, improved=losses.improved())
            self.reporter.collector.set_loss(summary | {"at_chance": self._at_chance, "checked": self._must_fall})
            self.checked(f"in {losses.count} batches")
        elif self.followed and losses.last_batch < 0 and not self.run.new_losses:
            self.reporter.collector.set_loss(LossSummary(steps=0))

    @property
    def explained(self) -> bool:
        """Samples that are known to make the loss jump also keep it high."""
        findings = self.reporter.collector.findings()
        return super().explained or any(item.code == "loss-spike" and item.field for item in findings)

    @property
    def _competing(self) -> bool:
        """Whether several networks are trained, which may work against each other."""
        several_losses = self._losses.several_in_a_batch and not self.run.automatic  # LBFGS repeats the step
        return several_losses or len(self.run.optimizers) > 1

    @property
    def _must_fall(self) -> bool:
        """Self-supervised, adversarial and reinforcement losses need not fall, and nothing is known of other ones."""
        return not self._competing and 2 * sum(step.is_supervised for step in self._steps) > len(self._steps)

    @property
    def _can_tell(self) -> bool:
        return self._losses.count >= 16 and not (self._done or self._competing or self.run.trial)

    @property
    def _is_flipped(self) -> bool:
        """Whether the loss is the negative of one that training has driven far above its start."""
        return bool(self._steps) and self._steps[-1].is_negated and self._losses.end < 2 * self._losses.start < 0

    def _read(self) -> None:
        self._losses.take(self.run.new_losses)
        self._losses.read()
        batches = self.run.limits().accumulation
        if batches > 1 and self._losses.factor == 1 and self._steps and self._steps[0].is_divided_by(batches):
            self._losses.multiply(batches)
            for step in self._steps:
                step.loss *= batches

    def _looks_stuck(self) -> bool:
        if not self._can_tell or self.explained:
            return False
        _, second, _, last = self._losses.quarters()
        if chance := chance_of(self._steps):
            return last > 0.7 * chance.value
        return self._is_flipped or (last > second - 0.1 * abs(second) and self._losses.end > 0.25 * self._losses.start)

    def _share_of_chance(self) -> float:
        """The recent loss as a share of a constant guess's; 0 where that is not known."""
        if (chance := chance_of(self._steps)) is None:
            return 0
        recent = self._losses.quarters()[3] / chance.value
        if chance.exact:
            return recent
        # An estimate from a few batches is rough, so the loss on those same batches decides.
        is_measured = self._steps[0].measures_layers and recent >= 0.8
        return chance.share / 0.95 if is_measured and not chance.is_beaten else 0

    def _report(self, finding: Finding | None, *, final: bool) -> None:
        if finding is not None and (final or finding.severity is not Severity.NOTE):
            self._done = True
            if not self.explained:
                self.reporter.emit(finding)

    def _explosion(self) -> Finding | None:
        if not self._can_tell:
            return None
        losses = self._losses
        chance = chance_of(self._steps)
        growth = 100 if self._must_fall else 10_000  # the loss of a value estimate grows with the agent's rewards
        usual = max(abs(losses.first[0]), chance.value if chance else 1)
        if losses.late_median <= growth * usual or losses.end <= losses.quarters()[2] / 2:
            return None
        if 0 < losses.recent_low <= usual:  # tasks take turns, and one of them has a much larger loss
            return None
        rate = self._training.rate
        return all_codes()["divergence"].finding(
            f"training diverged at learning rate {rate:g}: the loss grew from {losses.first[0]:.3g} to "
            f"{losses.end:.3g} in {losses.count} batches",
            f"lower the learning rate (try {rate / 10:g} or less), normalise the inputs, or clip the gradients",
            severity="warning",
        )

    def _lack_of_progress(self, *, final: bool) -> Finding | None:
        losses = self._losses
        if not self._can_tell or losses.count < 48:
            return None
        if self._is_flipped:
            term = self._steps[-1].terms[0]
            return NOT_LEARNING.finding(
                f"the loss has the wrong sign: it is minus the {term.name}, which training drove from "
                f"{-losses.first[0]:.3g} up to {-losses.end:.3g} in {losses.count} batches",
                "flip the sign of the loss: the optimizer minimises it",
                location=term.location,
            )
        if self._must_fall and losses.is_rising():
            course = " -> ".join(f"{value:.3g}" for value in losses.quarters())
            return NOT_LEARNING.finding(
                f"the loss rises steadily over {losses.count} batches: {course}",
                "check the sign of the update (maximize=True, a reversed gradient), or lower the learning rate",
                severity=None if losses.count >= self._min_steps and self._share_of_chance() > _FAR_ABOVE else "note",
            )
        # On data of a huge scale the loss starts so high that it can fall all the time, and still end far above chance.
        is_out_of_scale = final and self._share_of_chance() > _FAR_ABOVE and self._training.fault_in_scale(self._steps)
        if losses.is_falling(0.05 if final else 0.002) and not is_out_of_scale:
            return None
        return self._plateau(final=final)

    def _plateau(self, *, final: bool) -> Finding | None:
        count = self._losses.count
        share = self._share_of_chance()
        collapsed = len(self._steps) >= 4 and all(step.constant_from for step in self._steps)
        at_chance = share > _FAR_ABOVE or (share >= 0.99 and not self._losses.is_falling(0.003))
        self._at_chance = final and at_chance
        limits = self.run.limits()
        planned = min(limits.steps * limits.accumulation, limits.epochs * limits.batches)
        is_over = final or count >= _LAST_LOOK
        long_enough = count >= self._min_steps
        if not collapsed and not (share >= _NEAR_CHANCE and long_enough and (is_over or count >= planned / 2)):
            return None
        chance = chance_of(self._steps)
        training = self._training
        cause = training.fault_in_scale(self._steps) or training.fault_in_layers(self._steps)
        cause = cause or training.fault_in_rate(self._losses)
        fact = f"after {count} batches the loss is {self._losses.end:.3g}"
        if long_enough and not (cause and cause.is_definite):
            harm = f"; for a constant guess, {chance.text}" if chance else ", and the output ignores the input"
            self._raise_suspects(f"this may be why the run does not learn: {fact}{harm}")
        if self._done or not (collapsed or (cause and share >= 0.97) or (at_chance and is_over)):
            return None
        fact += f", no better than chance ({chance.text})" if chance and at_chance else ", and has hardly fallen"
        cause = cause or _UNKNOWN_CAUSE
        start = f"the first batch's loss was {self._losses.first[0]:.3g}; the learning rate is {self._training.rate:g}"
        finding = NOT_LEARNING.finding(f"{fact}: {cause.text}", cause.fix, module=cause.layer, notes=[start])
        return finding if long_enough else severity.as_note(finding)

    def _raise_suspects(self, harm: str) -> None:
        if not self.explained:
            for finding in filter(severity.is_suspect, self.reporter.collector.findings()):
                self._done = True
                self.reporter.emit(severity.confirmed(replace(finding, count=0), harm))

    def _standstill(self) -> Finding | None:
        """For a run of any length and with any loss, whose weights end almost as they began."""
        losses = self._losses
        if self._done or self.run.trial or losses.count < 16 or self.run.position().step < self._first_step + 8:
            return None
        if losses.improved() and losses.end < 0.7 * losses.start:
            return None
        finding = self._training.barely_moved(losses.count, untrained=self._share_of_chance() >= _NEAR_CHANCE)
        chance = chance_of(self._steps)
        is_trained = chance is not None and losses.end < 0.7 * chance.value  # fine-tuning may take a tiny rate
        return severity.as_note(finding) if finding and is_trained else finding
