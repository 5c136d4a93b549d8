"""Loaders that keep the step waiting, and the arguments that would help."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial

import torch

from lightning_debugkit import conventions
from lightning_debugkit.codes import Code
from lightning_debugkit.findings import Finding, Severity
from lightning_debugkit.loaders import plan
from lightning_debugkit.loaders.events import LoaderMonitor
from lightning_debugkit.loaders.fetcher import FetchedBatch
from lightning_debugkit.loaders.inspection import reachable
from lightning_debugkit.loaders.timing import Timing
from lightning_debugkit.loaders.tracked import LoaderPass, TrackedLoader
from lightning_debugkit.run.run import Run
from lightning_debugkit.run.steps import Stage
from lightning_debugkit.severity import as_note
from lightning_debugkit.trees import leaves, size_in_bytes

LOADER_SLOW = Code(
    "loader-slow",
    detects="Steps that wait for data for over a third of the time, with the `DataLoader` arguments that should be "
    "fastest on this machine. It is a warning if they would save a minute or more.",
    matters="The GPU sits idle while it waits for batches.",
    example="DataLoader(jpeg_dataset, batch_size=64)  # num_workers=0",
    fix="pass the arguments that the finding names, or set `workers.tune: apply`",
    searches=("does not have many workers which may be a bottleneck",),
)

_SLOW_SHARE = 1 / 3
_WARNING_SECONDS = 60.0
# In seconds. A run with less loading for each batch, and less waiting in all, shows only the machine's noise.
_NOTICEABLE_LOAD = 2e-3
_NOTICEABLE_WAIT = 1.0


class LoaderFacts:
    """What the advice and the tuning of one loader rest on, beside its times."""

    def __init__(self) -> None:
        self.tensors = self.batch_bytes = 0
        self.batches = math.inf
        """In a pass."""
        self.batches_left = math.inf
        self.decisions: list[str] = []
        self.not_applied: str | None = None
        """Why tuning has left the loader as it is."""

    def renew(self, run: Run, current: LoaderPass, batch: object) -> None:
        loader = current.loader
        tensors = [tensor for _, tensor in leaves(batch)]
        self.tensors = len(tensors)
        self.batch_bytes = size_in_bytes(tensors)
        self.batches = loader.batches
        self.batches_left = self.batches - current.delivered
        if run.fitting and self.batches < math.inf:
            limits = run.limits()
            position = run.position()
            by_epochs = self.batches_left + self.batches * (limits.epochs - position.epoch - 1)
            by_steps = (limits.steps - position.step) * limits.accumulation
            if loader.stage is not Stage.TRAIN and by_steps < math.inf:
                by_steps *= self.batches / max(1, limits.batches)
            self.batches_left = max(0, min(by_epochs, by_steps))

    def workload(self, run: Run, loader: TrackedLoader, timing: Timing) -> plan.Workload:
        batches = max(1, min(self.batches, loader.pass_length, plan.MOST_BATCHES))
        return plan.Workload(
            load=timing.load,
            load_cpu=timing.load * timing.cpu_share,
            step=timing.usual_step,
            batches=batches,
            passes=min(loader.delivered + self.batches_left, plan.MOST_BATCHES) / batches,
            step_cores=1 if run.on_accelerator else torch.get_num_threads(),
            tensors=self.tensors,
            batch_bytes=self.batch_bytes,
            slowest=timing.second_longest_load,
        )


class FactsByLoader(dict[TrackedLoader, LoaderFacts]):
    """The facts of all loaders of a run."""

    def __missing__(self, loader: TrackedLoader) -> LoaderFacts:
        return self.setdefault(loader, LoaderFacts())


def fewest_workers(loader: TrackedLoader) -> int:
    """A dataset that the user's ``worker_init_fn`` sets up may not work without a worker. Lightning adds one too."""
    init = getattr(loader.loader.worker_init_fn, "func", loader.loader.worker_init_fn)
    package = str(getattr(init, "__module__", "")).partition(".")[0]
    return int(loader.users_setting.workers > 0 and init is not None and package not in conventions.LIGHTNING_PACKAGES)


class LoaderSlowMonitor(LoaderMonitor):
    """Puts each loader's times into the report, and gives advice. It only reads what the iterator has timed."""

    title = "loader speed"
    order = 30

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._facts = run.shared(FactsByLoader)
        self._warned: set[TrackedLoader] = set()

    @classmethod
    def is_on(cls, run: Run) -> bool:
        return super().is_on(run) and not run.disposable

    def on_look(self, current: LoaderPass, fetched: FetchedBatch) -> None:
        """Warn while the run goes on, if much of its time can still be saved."""
        loader = current.loader
        facts = self._facts[loader]
        facts.renew(self.run, current, fetched.batch)
        may_be_tuned = self.options.tune == "apply" and not loader.streaming and not facts.not_applied
        if loader in self._warned or may_be_tuned or self.run.paused or not loader.timings[-1].warm:
            return
        if (finding := self._advice(loader)) and finding.severity is Severity.WARNING:
            self._warned.add(loader)
            self.reporter.emit(finding)

    def on_train_epoch_end(self) -> None:
        self.summarize()

    def summarize(self) -> None:
        collector = self.reporter.collector
        for loader, facts in self._facts.items():
            timings = [timing for timing in loader.timings if timing.batches]
            phases = [_for_report(timing) for timing in timings]
            names = collector.set_loader({"name": loader.name, "phases": phases, "decisions": facts.decisions})
            self.reporter.checked("loaders", f"timed and supervised: {', '.join(names)}")
            if loader.name == Stage.TRAIN and timings and timings[-1].steps:
                collector.set_metric("data_wait_share", round(timings[-1].wait_share, 4))

    def on_end(self) -> None:
        for loader in self._facts:
            if loader not in self._warned and (finding := self._advice(loader)):
                self.reporter.record(as_note(finding))  # no time is left to save

    def _advice(self, loader: TrackedLoader) -> Finding | None:
        timing = next((timing for timing in reversed(loader.timings) if timing.steps), None)
        if timing is None or not _is_slow(timing):
            return None
        facts = self._facts[loader]
        work = facts.workload(self.run, loader, timing)
        resources = plan.resources_of(loader.start_method, self.options.max_workers, self.run.ranks.on_node)
        advise = partial(plan.advise, resources=resources, current=timing.setting, fewest=fewest_workers(loader))
        advice = advise(work)
        if too_short := advice.gain <= plan.MIN_GAIN:
            advice = advise(replace(work, batches=plan.MOST_BATCHES))
        finding = LOADER_SLOW.finding(
            f"{timing.wait_share:.0%} of the time is spent waiting for the {loader.name} loader "
            f"({timing.wait * 1e3:.1f} ms per batch)",
            notes=[facts.not_applied and f"not applied: {facts.not_applied}"],
            subject=loader.name,
            wait_share=timing.wait_share,
        )
        if not loader.setting.workers and (holder := self._model_in(loader.loader.dataset)):
            finding.fix = f"keep num_workers=0 if loading uses {holder}: a worker's copy of the model would not learn"
        elif advice.gain <= plan.MIN_GAIN or "no faster" in (facts.not_applied or ""):
            finding.fix = (
                "load less for each batch, by caching or preprocessing: no other num_workers within "
                f"workers.max_workers should be much faster with this rank's usable cores ({resources.cores:g})"
            )
        else:
            self._add_setting(finding, loader, advice, too_short)
            # A run with no known end is taken to go on for as long as it has so far.
            batches_left = facts.batches_left if facts.batches_left < math.inf else loader.delivered
            if not too_short and (timing.wait + timing.step) * (1 - 1 / advice.gain) * batches_left >= _WARNING_SECONDS:
                return finding
        return as_note(finding)

    def _model_in(self, dataset: object) -> str | None:
        layers = set(map(id, self.run.module.modules()))
        held = (name for name, value in reachable(dataset=dataset) if id(value) in layers)
        return next(held, None)

    def _add_setting(self, finding: Finding, loader: TrackedLoader, advice: plan.Advice, too_short: bool) -> None:
        finding.evidence.update(arguments=str(advice.setting), expected_gain=advice.gain)
        finding.fix = f"use DataLoader(..., {advice.setting}), which should be about {advice.gain:.1f} times as fast"
        if self._facts[loader].not_applied:
            finding.fix = f"once workers can load this dataset, {finding.fix}"
        if too_short:
            finding.fix += " in epochs long enough to pay for starting the workers"
        if loader.streaming:
            finding.fix += (
                ", if __iter__ needs nothing that the steps change, and gives each worker a share (get_worker_info)"
            )
        elif self.options.tune != "apply":
            finding.fix += ", or set workers.tune: apply"
        if advice.setting.persistent and not loader.setting.persistent:
            finding.notes.append("persistent workers do not see changes that are made to the dataset between epochs")
        if not loader.setting.workers and (method := loader.start_method) != "fork":
            finding.notes.append(f"workers start by {method}: they need a __main__ guard and a dataset that pickles")


def _is_slow(timing: Timing) -> bool:
    noticeable = timing.load >= _NOTICEABLE_LOAD or timing.wait * (timing.batches - 1) >= _NOTICEABLE_WAIT
    return noticeable and timing.wait_share > _SLOW_SHARE


def _for_report(timing: Timing) -> dict[str, object]:
    return {
        "setting": str(timing.setting),
        "batches": timing.batches,
        "wait_ms": round(1e3 * timing.wait, 2),
        "compute_ms": round(1e3 * timing.step, 2),
    }
