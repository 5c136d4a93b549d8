"""What the passes over the loaders have shown, beyond single bad samples."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from lightning_debugkit.environment.ranks_out_of_step import batch_counts_differ
from lightning_debugkit.findings import listed
from lightning_debugkit.labels import declared
from lightning_debugkit.labels.class_count_mismatch import unused_outputs
from lightning_debugkit.learning.calls import BatchFields
from lightning_debugkit.learning.constant_data import constant_label
from lightning_debugkit.learning.sorted_data import are_long_blocks, sorted_by_class
from lightning_debugkit.loaders.loader_slow import fewest_workers
from lightning_debugkit.loaders.plan import MIN_GAIN, Setting
from lightning_debugkit.preflight import overlap, summary
from lightning_debugkit.preflight.field_uses import FieldUses
from lightning_debugkit.preflight.loader_pass import NOT_NEEDED, LoaderPass
from lightning_debugkit.preflight.reporter import identity
from lightning_debugkit.preflight.sample_tester import SampleTester
from lightning_debugkit.preflight.step_runner import StepRunner
from lightning_debugkit.probe.lineage import Carried
from lightning_debugkit.report.plots import label_bins
from lightning_debugkit.run.samples import name_samples
from lightning_debugkit.run.steps import Stage
from lightning_debugkit.severity import Effect, as_note

_FEWEST_FOR_CONSTANT = 32
_FEWEST_FOR_ORDER = 100
_MOST_EXACT_COUNTS = 1000


def search_failed_batches(tester: SampleTester) -> None:
    """A real step may have failed on a sample without naming it. A finding that does takes the place of its own."""
    checked = tester.runner.checked
    for samples in checked.failed:
        for fault in tester.search(checked.good_part(samples, len(samples))):
            if fault.key is not None:
                checked.reporter.collector.withdraw(fault.finding)
            checked.record([fault])


def try_last_batch(done: LoaderPass, runner: StepRunner) -> None:
    """The step may fail on the short batch at the end of an epoch, whatever is in it."""
    checked = done.checked
    batches = checked.loader.batch_sampler if done.order.total else None
    if batches is None or batches.drop_last:
        return
    count = len(batches.sampler)
    is_reached = checked.run.batches_of(checked.loader) >= count / batches.batch_size
    size = checked.ranks.gather(count % batches.batch_size if is_reached else 0)[0]
    if 0 < size < len(runner.good) and (finding := runner.fault_in(runner.good[:size])):
        notes = [*finding.notes, f"the last batch of the {checked.name} loader has {size} of its samples"]
        checked.reporter.record(replace(finding, notes=notes, rows=None, stage=checked.stage.value))


def refine_label_fixes(done: LoaderPass, tester: SampleTester, training: LoaderPass) -> None:
    """Run the step once more for each cause. With all labels known, a stray is told from a wrong mapping."""
    checked = done.checked
    owners = [declared.declared_by_dataset(checked.maker.dataset)]
    if (datamodule := checked.run.datamodule) is not None:
        owners.append(declared.declared_by(datamodule, type(datamodule).__name__))

    def label_counts(carried: Carried, stage: str | None) -> Counter[int]:
        counted = training if stage == Stage.TRAIN else done
        measure = counted.tester and counted.tester.runner.uses.measure_of(carried)
        return counted.labels[measure].shifted(carried.offset) if measure else Counter()

    tester.runner.label_counts = label_counts
    tester.runner.declared_classes = {owner.origin: owner.classes for owner in owners if owner}
    for name, (_, sample) in tester.examples.items():
        finding = tester.runner.fault_in(tester.batch_with(sample))
        if finding and identity(checked.bad_samples(), finding) == name and name in checked.reporter.causes:
            checked.reporter.causes[name].finding = finding


def compare_stream_lengths(done: LoaderPass) -> None:
    """A rank whose training stream ends first leaves the others waiting. Other loaders have a length."""
    checked = done.checked
    if checked.stage is not Stage.TRAIN or not checked.maker.streaming or checked.ranks.size == 1:
        return
    counts = [int(min(count, done.batches_taken())) for count in done.stream_batches]
    if done.unread_because not in (None, NOT_NEEDED):
        checked.reporter.not_checked("whether all ranks have as many training batches", "not all of them were read")
    elif len(set(counts)) > 1:
        checked.reporter.record(batch_counts_differ(dict(enumerate(counts))), effect=Effect.FATAL)


def report_reading(done: LoaderPass) -> None:
    checked = done.checked
    reporter = checked.reporter
    pool = checked.pool
    where = f"in the main process, because {pool.context}" if isinstance(pool.context, str) else "in workers"
    reporter.checked(f"{summary.SAMPLES}{checked.name} loader)", f"{done.summary()}; {where}")
    if pool.gave_up:
        reporter.not_checked(f"some samples of the {checked.name} loader", pool.gave_up)
    elif done.unread_because:
        reporter.not_checked(f"the rest of the {checked.name} loader", done.summary())


def report_setting(done: LoaderPass) -> None:
    """The fastest setting, going by what loading took. A stream's workers are its dataset's own business."""
    checked = done.checked
    if checked.tracked is None or checked.maker.streaming or isinstance(checked.pool.context, str) or not done.read:
        return
    own = Setting.of(checked.loader)
    if advice := checked.pool.advice(own, fewest_workers(checked.tracked)):
        text = f"{own} is as fast as any setting on this machine"
        if advice.gain > MIN_GAIN:
            text = f"{advice.setting} is fastest on this machine: it loads about {advice.gain:.1f}x as fast as {own}"
        checked.reporter.checked(f"{summary.LOADER_SETTING}{checked.name} loader)", text)


def report_tests(tester: SampleTester) -> None:
    runner = tester.runner
    reporter = runner.checked.reporter
    name = runner.checked.name
    if not runner.good:
        why = runner.gave_up or "no batch was found that passes the step"
        if runner.uses.expected.active:
            why += ", so only labels and ids were held to their range"
        reporter.not_checked(f"labels, ids and NaN in the {name} loader", why)
        return
    if runner.limitation:
        reporter.not_checked(f"other faults of samples in the {name} loader", runner.limitation)
    how = f"steps run on odd samples: {tester.runs}"
    if tester.inferred:
        how += f"; {tester.inferred:,} samples were found bad without one, as their values had failed it before"
    reporter.checked(f"labels, ids and NaN ({name} loader)", how)


def report_classes(done: LoaderPass, uses: FieldUses) -> None:
    """The class counts, and what they show: one label for all, data sorted by class, unused outputs."""
    checked = done.checked
    reporter = checked.reporter
    is_whole = checked.stage is Stage.TRAIN and not done.unread_because and done.read >= (done.total or 0)
    has_order = done.order.as_in_training and checked.ranks.size == 1 and done.read >= _FEWEST_FOR_ORDER
    plots = []
    for measure, head in uses.heads.items():
        if not (counts := done.labels[measure].shifted(head.offset)):
            continue
        name = uses.name_of(measure)
        plot: dict[str, object] = {"stage": checked.name, "head": head.name, "width": head.width}
        plot |= {"ignored": head.ignored, "bins": label_bins(counts, head.width)}
        if len(counts) <= _MOST_EXACT_COUNTS:
            plot["counts"] = dict(counts)
        plots.append(plot)
        text = listed((f"{label}: {count:,}" for label, count in counts.items()), 20)
        reporter.checked(f"class counts ({checked.name} loader, {name})", text)
        if not is_whole:
            continue
        del counts[head.ignored]  # type: ignore[arg-type]
        # Other labels may name one of a sample's own candidates, of which the first is always right.
        if uses.prefix + measure.path in checked.run.shared(BatchFields).classes and measure.axis is None:
            blocks = done.labels[measure].sorted_blocks()
            if len(counts) == 1 and done.read >= _FEWEST_FOR_CONSTANT:
                reporter.record_once(constant_label([name], done.read))
            elif has_order and are_long_blocks(blocks, checked.maker.batch_size):
                reporter.record_once(sorted_by_class(name, blocks))
        if head.may_be_too_wide and all(0 <= label < head.width for label in counts):
            reporter.record_once(unused_outputs(counts, head.width, head.name or None))
    reporter.collector.set_labels(checked.name, plots[:4])


def report_overlap(done: LoaderPass, training: list[LoaderPass], *, is_only: bool) -> None:
    checked = done.checked
    reporter = checked.reporter
    what = f"validation samples in the training set ({checked.name} loader)"
    try:
        found = overlap.compare([item.fingerprints for item in training], done.fingerprints)
    except summary.NotChecked as why:
        reporter.not_checked(what, str(why))
        return
    reporter.checked(what, found.summary)
    if found.finding is not None:
        finding = replace(found.finding, subject=checked.name, stage=Stage.VALIDATE.value)
        # A second validation loader, or any of a hand-written loop, may be there to measure the fit.
        if finding.evidence["share"] == 1 and not (is_only and checked.run.automatic):
            finding = as_note(finding)
        name_samples(finding, [(checked.maker.dataset, index) for index in found.indices if index >= 0])
        record = reporter.record_once if checked.name == Stage.VALIDATE else reporter.record
        record(finding)
