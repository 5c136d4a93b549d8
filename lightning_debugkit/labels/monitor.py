"""Labels, targets and indices: a cheap look at every batch picks the steps in which the call rules are applied."""

from __future__ import annotations

from collections import Counter
from contextlib import AbstractContextManager
from functools import partial

from lightning_debugkit.errors.step_failed import with_values
from lightning_debugkit.findings import Finding
from lightning_debugkit.labels.class_count_mismatch import ClassCounts, other_classes, unused_outputs
from lightning_debugkit.labels.class_map_mismatch import ClassMaps
from lightning_debugkit.labels.declared import declared_by_dataset
from lightning_debugkit.labels.failed_call import explain_failed_call
from lightning_debugkit.probe import float_guard
from lightning_debugkit.probe.call import NonFiniteOperand
from lightning_debugkit.probe.fields import LARGE
from lightning_debugkit.probe.lineage import Carried
from lightning_debugkit.probe.mode import Probe, step_probe
from lightning_debugkit.probe.observation import Observation
from lightning_debugkit.probe.rules import backward_cause
from lightning_debugkit.probe.scheduler import ProbeScheduler
from lightning_debugkit.report.plots import label_bins
from lightning_debugkit.run.events import Monitor
from lightning_debugkit.run.exceptions import may_be_late
from lightning_debugkit.run.run import Run
from lightning_debugkit.run.steps import Phase, Stage, Step, loss_of
from lightning_debugkit.severity import Effect, stop
from lightning_debugkit.trees import is_under

_OF_LOADER = {stage: stage.of_loader for stage in Stage}


class BatchMonitor(Monitor):
    """Applies the call rules in the first steps of each loader, and in the step of any unusual batch."""

    title = "labels, targets and indices"
    section = "checks"
    order = 120

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._schedulers: dict[tuple[Stage, int], ProbeScheduler] = {}
        self._class_counts = ClassCounts(run)
        self._class_maps = ClassMaps()
        self._has_transfer_hooks = run.hooks().transfer
        self._probing: tuple[Probe, ProbeScheduler] | None = None
        self._datasets: set[tuple[int, bool]] = set()
        self._broken_rules: set[object] = set()
        self._backward_faults: list[Finding] = []
        self._epoch_counted = False
        self._splits_compared = False

    def on_fit_start(self) -> None:
        self._class_counts.start()

    def around_step(self, step: Step, batch: object) -> AbstractContextManager[None] | None:
        key = _OF_LOADER[step.stage], step.dataloader_idx
        if (scheduler := self._schedulers.get(key)) is None:
            scheduler = self._schedulers[key] = ProbeScheduler(every_step=self.run.disposable)
        if not scheduler.wants_probe(step):
            return None
        self._class_counts.start()
        probe = step_probe(self.run, step, batch)
        self._probing = probe, scheduler
        probe.applies_rules = True
        probe.rules.broken = self._broken_rules
        if self.run.guards_floats:
            probe.rules.guarded = float_guard.GUARDED
        probe.observation.declared_classes = self._class_counts.declared
        if not self._has_transfer_hooks:
            probe.observation.label_counts = partial(self._labels_seen, scheduler)
        return probe.watching()

    def after_step(self, step: Step, output: object) -> None:
        if self._probing is None:
            return
        probe, scheduler = self._probing
        self._probing = None
        probe.rules.forget_handled_error()
        probe.observation.loss = loss_of(output)
        try:
            probe.rules.finish()
        except Exception:
            self._record_all(probe, scheduler)
            raise
        self._backward_faults = probe.rules.backward_faults
        findings = self._conclude(probe, scheduler)
        if step.training or not self.run.fitting:
            findings += self._class_counts.compare_with_labels(_class_labels(scheduler), final=False)
        for finding in findings:
            self.reporter.emit(finding, step)

    def on_step_error(self, step: Step, error: Exception) -> None:
        probing, self._probing = self._probing, None
        if probing is None or may_be_late(error):
            return
        probe, scheduler = probing
        self._record_all(probe, scheduler)
        cause = probe.rules.cause_of(error)
        may_be_of_nan = isinstance(cause, NonFiniteOperand) or (cause is not None and cause.may_be_of_nan)
        if may_be_of_nan and (origin := self.run.shared(float_guard.NanSearch).origin(step)):
            stop(origin, like=type(error), cause=error)
        if isinstance(cause, Finding):
            target = self.run.rerun_target() if self.run.config.replay and not self.run.sharded else None
            cause.notes = with_values(cause, error, target, step, self.run.config.show_samples).notes
            probe.rules.raise_cause(error)

    def explain(self, error: Exception) -> Finding | None:
        run = self.run
        if (step := run.current_step) is None or may_be_late(error):
            return None
        finding = None
        if step.phase is Phase.BACKWARD:
            finding = backward_cause(self._backward_faults, error)
        elif step.phase is Phase.LOOP:
            probe = Probe(Observation(run.module, step, step.batch), self.reporter.ignored, run.barrier)
            if finding := explain_failed_call(error, probe):
                finding = with_values(finding, error, None, step, run.config.show_samples)
        return finding and self.reporter.record(finding, step, Effect.FATAL)

    def on_train_epoch_end(self) -> None:
        scheduler = self._schedulers.get((Stage.TRAIN, 0))
        if scheduler is None or self._epoch_counted or self.run.disposable:  # a check counts all samples itself
            return
        labels = _class_labels(scheduler)
        findings = self._class_counts.compare_with_labels(labels, final=True)
        if self._has_seen_all(scheduler):
            self._epoch_counted = True
            if all(field.complete for field in scheduler.fields.values() if field.head):
                unused = (unused_outputs(counts, width, head or None) for (head, width), counts in labels.items())
                findings += filter(None, unused)
        for finding in findings:
            self.reporter.emit(finding)

    def on_evaluation_end(self) -> None:
        training = self._schedulers.get((Stage.TRAIN, 0))
        validation = self._schedulers.get((Stage.VALIDATE, 0))
        if not (training and validation) or self._splits_compared or self.run.position().stage is not Stage.VALIDATE:
            return
        if self._has_seen_all(training):
            self._splits_compared = True
            evaluated = _class_labels(validation)
            for key, trained in _class_labels(training).items():
                if finding := other_classes(trained, evaluated.get(key, Counter())):
                    self.reporter.emit(finding)

    def summarize(self) -> None:
        for (stage, index), scheduler in self._schedulers.items():
            name = f"{stage} loader {index}" if index else stage.value
            summary = f"batches scanned: {scheduler.steps}; checked call by call: {scheduler.probes}"
            if scheduler.declined:
                summary += f"; unusual but left out to limit the cost: {scheduler.declined}"
            self.reporter.checked(f"{self.title} ({name})", summary)
            if not self.run.disposable:
                shared = {"stage": name, "ignored": scheduler.ignored}
                plots = [
                    shared | {"head": head, "width": width, "bins": label_bins(counts, width)}
                    for (head, width), counts in scheduler.labels().items()
                ]
                self.reporter.collector.set_labels(name, plots[:4])

    def on_end(self) -> None:
        self._probing = None

    def _has_seen_all(self, training: ProbeScheduler) -> bool:
        limits = self.run.limits()
        return limits.whole_epochs and training.steps >= limits.batches and self.run.ranks.world_size == 1

    def _record_all(self, probe: Probe, scheduler: ProbeScheduler) -> None:
        """Report a failed step's other findings. Its own error ends the run."""
        for finding in self._conclude(probe, scheduler):
            self.reporter.record(finding, probe.observation.step, Effect.SURVIVED)

    def _conclude(self, probe: Probe, scheduler: ProbeScheduler) -> list[Finding]:
        """Take over what a probed step has shown, and return what is to be reported of it."""
        observation = probe.observation
        step = observation.step
        probe.rules.failed = None
        scheduler.learn(observation, same_values=not self._has_transfer_hooks)
        scheduler.blind = probe.met_compiled_code and not observation.uses and probe.calls < 3
        self.run.used_fields.update(path for (path, _), field in scheduler.fields.items() if field.used)
        large = [path for path, tensor in step.leaves if tensor.numel() > LARGE and (path, None) in scheduler.fields]
        findings = []
        for part in step.sources:
            if loader := self.run.loaders.find(part.loader):
                loader.want_scans([path[len(part.path) :] for path in large if is_under(path, part.path)])
            if part.loader is not None and (id(dataset := part.loader.dataset), step.training) not in self._datasets:
                self._datasets.add((id(dataset), step.training))
                # In a fit, an evaluation set may well have fewer classes than the head is trained on.
                self._class_counts.declare(declared_by_dataset(dataset), binding=step.training or not self.run.fitting)
                findings += self._class_maps.add_dataset(dataset, step.stage, step.dataloader_idx)
        self._say_what_was_missed(probe)
        return findings + [finding for finding in probe.rules.findings if "nan_in" not in finding.evidence]

    def _say_what_was_missed(self, probe: Probe) -> None:
        not_checked = self.reporter.not_checked
        step = probe.observation.step
        if probe.observation.lineage.full:
            not_checked("the samples behind a very long step's late operations", "only so many are followed")
        for kind in probe.skipped:
            not_checked(f"calls inside {kind}", "inspecting them would change how they run; a replay covers a failure")
        if not step.leaves:
            not_checked(f"{step.stage} batches after the first", "they hold no tensor, or come by dataloader_iter")

    def _labels_seen(self, own: ProbeScheduler, carried: Carried, stage: str | None) -> Counter[int]:
        if stage is None:
            return own.counts(carried)
        return sum((item.counts(carried) for key, item in self._schedulers.items() if key[0] == stage), Counter())


def _class_labels(scheduler: ProbeScheduler) -> dict[tuple[str, int], Counter[int]]:
    """The labels so far for each head and its width, without vocabularies and the ignored value."""
    labels = {key: counts for key, counts in scheduler.labels().items() if key[0] not in scheduler.vocabularies}
    for counts in labels.values():
        del counts[scheduler.ignored]  # type: ignore[arg-type]
    return labels
