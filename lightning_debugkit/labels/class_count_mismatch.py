"""Heads, datasets and metrics that disagree about the number of classes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torchmetrics import Metric

from lightning_debugkit.codes import Code, all_codes
from lightning_debugkit.config import ChecksConfig
from lightning_debugkit.findings import Finding, listed
from lightning_debugkit.labels.declared import Declared, declared_by
from lightning_debugkit.labels.label_fixes import LabelUse
from lightning_debugkit.labels.label_out_of_range import explain_labels, labels_seen, outside
from lightning_debugkit.options import ConfigError, suggestion
from lightning_debugkit.probe.call import Call, is_integral
from lightning_debugkit.probe.observation import Bounds
from lightning_debugkit.probe.registry import rule
from lightning_debugkit.run.inventory import Inventory, output_width, weights_of
from lightning_debugkit.run.run import Run

CLASS_COUNT_MISMATCH = Code(
    "class-count-mismatch",
    "warning",
    detects="A head whose width disagrees with `checks.num_classes` (an error), with a torchmetrics metric, or with "
    "the dataset's or datamodule's `classes`, `class_to_idx` or `num_classes` while it is scored on those classes; "
    "and labels that a metric has no class for. A head for only some of the declared classes gets a note.",
    matters="Metrics accept such labels silently and report wrong scores, or fail with an unrelated reshape error.",
    example='Accuracy(task="multiclass", num_classes=3)(logits_with_10_columns, y)',
    fix="use one number of classes for the head, the data and the metrics",
    searches=("shape '[3, 3]' is invalid for input of size", "Detected more unique values in `target` than expected"),
)
HEAD_TOO_WIDE = Code(
    "head-too-wide",
    "note",
    detects="Outputs that were never a target during a whole training epoch. A head that predicts tokens or pixel "
    "values is left out.",
    matters="It is often a pretrained head that was not replaced.",
    example="resnet18(num_classes=1000)  # on 10 classes",
    fix="size the head to the classes in the data",
)

_ENOUGH_LABELS = 50


class ClassCounts:
    """The numbers of classes that a run's options and data declare. Each is compared with the heads once."""

    def __init__(self, run: Run) -> None:
        self.declared: dict[str, int] = {}
        self._run = run
        self._started = False
        self._to_compare: list[Declared] = []

    def start(self) -> None:
        """Gather what is declared, once the model is built."""
        if self._started:
            return
        self._started = True
        config = self._run.config.checks or ChecksConfig()
        layers = Inventory(self._run.module).layers
        head = (config.head or "").removeprefix("self.")
        if head not in layers:
            raise ConfigError(f"the model has no module {head!r}; {suggestion(head, layers)}", "checks.head")
        if config.num_classes:
            option = Declared("checks.num_classes", config.num_classes, is_option=True)
            self.declare(option, binding=not self._is_settled(option, head))
        if (datamodule := self._run.datamodule) is not None:
            self.declare(declared_by(datamodule, type(datamodule).__name__), binding=True)

    def declare(self, item: Declared | None, *, binding: bool) -> None:
        if item is not None:
            self.declared[item.origin] = item.classes
            if binding and item not in self._to_compare:
                self._to_compare.append(item)

    def compare_with_labels(self, labels: Mapping[tuple[str, int], Counter[int]], *, final: bool) -> list[Finding]:
        """Compare what the data declares with each head, once the labels so far show that it is scored on them."""
        findings = []
        for item in list(self._to_compare) if labels else ():
            # Higher labels are something else than these classes, such as sample numbers.
            heads = {key: counts for key, counts in labels.items() if max(counts, default=0) <= item.classes}
            if heads and not any(item.fits(width) for _, width in labels):
                (head, width), counts = next(iter(heads.items()))
                if not final and counts.total() < min(2 * item.classes, _ENOUGH_LABELS):
                    continue
                findings.append(self._mismatch(item, width, head))
            self._to_compare.remove(item)
        return findings

    def _is_settled(self, option: Declared, head: str) -> bool:
        """Stop before the first step, if the named head or else no part of the model has that many outputs."""
        layers = Inventory(self._run.module).layers
        inside = [name for name in layers if not head or f"{name}.".startswith(f"{head}.")]
        widths = {name: width for name in inside if (width := output_width(layers[name]))}
        if not widths:
            return False
        last, width = list(widths.items())[-1]
        sizes = {width}
        if not head:  # it can be any layer, or a bare matrix as with a cosine classifier
            bare = [weight for name, weight in weights_of(self._run.module) if name.rpartition(".")[0] not in widths]
            sizes = {*widths.values(), *(size for weight in bare for size in weight.shape)}
        if any(map(option.fits, sizes)):
            return bool(head)
        self._run.reporter.emit(self._mismatch(option, width, last))
        return True

    def _mismatch(self, declared: Declared, width: int, head: str | None) -> Finding:
        severity = "warning"
        fix = f"give the head {declared.classes} outputs, or correct {declared.origin}"
        if declared.is_option:
            severity = "error"
        elif width < declared.classes:
            severity = "note"
            fix = f"unless only some of the classes are used, give the head {declared.classes} outputs"
        return CLASS_COUNT_MISMATCH.finding(
            f"{head or 'the head'} has {width} outputs, but {declared.origin} says {declared.classes} classes",
            fix,
            severity=severity,
            module=head or None,
            subject=declared.origin,
        )


def unused_outputs(counts: Mapping[int, int], width: int, head: str | None) -> Finding | None:
    unused = [label for label in range(width) if not counts.get(label)]
    if not 0 < len(unused) < width:  # labels that come on the device are not counted
        return None
    needed = 1 + max((label for label in counts if label < width and counts[label]), default=0)
    return HEAD_TOO_WIDE.finding(
        f"{len(unused)} of the head's {width} outputs were never a target in a whole epoch: {listed(unused, 5)}",
        f"if no class is missing from the data, {needed} outputs are enough" if 1 < needed < width else "",
        module=head,
        unused=len(unused),
    )


def other_classes(trained: Counter[int], evaluated: Counter[int]) -> Finding | None:
    """A split by class. Learning some classes at a time is no such split: its validation has those too."""
    untrained = Counter({label: count for label, count in evaluated.items() if not trained[label]})
    unevaluated = sum(count for label, count in trained.items() if not evaluated[label])
    is_enough = evaluated.total() >= max(_ENOUGH_LABELS, 5 * len(evaluated))
    if not is_enough or 2 * untrained.total() <= evaluated.total() or 2 * unevaluated <= trained.total():
        return None
    return all_codes()["train-val-mismatch"].finding(
        f"{untrained.total() / evaluated.total():.0%} of the validation labels are of classes that training never "
        f"sees: {listed(sorted(untrained), 5)}",
        "shuffle the samples before you split them, as random_split does, and number the classes alike in both sets",
        subject="classes",
    )


@rule(Metric)
@rule(Metric, when="failed")
def metric_inputs_fit(call: Call) -> Finding | None:
    if not isinstance(call.get("preds"), Tensor) or not is_integral(call.get("target")):
        return None
    name = f"metric {call.context.inventory.name_of(call.owner) or type(call.owner).__name__}"
    kinds = [kind.__name__ for kind in type(call.owner).__mro__ if kind.__module__.startswith("torchmetrics.")]
    if any(kind.startswith("Multiclass") for kind in kinds) and (count := getattr(call.owner, "num_classes", None)):
        metric = Declared(name, count)
        return _metric_fits_head(call, metric) or _metric_fits_labels(call, metric, "give the head and the metric")
    if any(kind.startswith(("Binary", "Multilabel")) for kind in kinds):
        return _metric_fits_labels(call, Declared(name, 2), "use a multiclass metric with")
    return None


def _metric_fits_head(call: Call, metric: Declared) -> Finding | None:
    predictions = call["preds"]
    labels = call["target"]
    count = metric.classes
    ignored = getattr(call.owner, "ignore_index", None)
    if predictions.ndim == labels.ndim + 1 > 1:
        width = predictions.shape[1]
        if count in (width, predictions.shape[-1]):  # torchmetrics says itself that the classes come last
            return None
    else:
        width = call.origin(predictions).choices or count
        has_spare_class = width == count + 1 and not (labels == count).any()
        if width == count or has_spare_class or width == ignored == count - 1:
            return None
    seen = {*labels.unique().tolist(), *labels_seen(call, labels)} - {ignored}
    if any(width <= label < count for label in seen):
        fix = f"give the head {count} outputs: the labels have the metric's classes"
    else:
        fix = f"build the metric with num_classes={width}"
    message = f"{metric.origin} has num_classes={count}, but its predictions come from {width} outputs"
    return _metric_finding(call, metric, message, fix)


def _metric_fits_labels(call: Call, metric: Declared, grow: str) -> Finding | None:
    labels = call["target"]
    ignored = getattr(call.owner, "ignore_index", None)
    call.context.expect(labels, Bounds(0, metric.classes - 1))
    bad = outside(labels, metric.classes, ignored)
    if not bad.any():
        return None
    values = labels[bad].unique().tolist()
    use = LabelUse(metric.classes, f"{grow} {{}} classes", "build the metric with ignore_index={0}", ignored)
    notes, fix = explain_labels(call, labels, values, use)
    message = f"{metric.origin} has {metric.classes} classes, but got label {listed(values, 5)}"
    return _metric_finding(call, metric, message, fix, notes=notes, at=(labels, bad), values=values[:32])


def _metric_finding(call: Call, metric: Declared, message: str, fix: str, **details: Any) -> Finding:
    return call.finding(
        CLASS_COUNT_MISMATCH,
        message,
        fix,
        head=call.origin(call["preds"]).layer,
        module=call.context.inventory.name_of(call.owner),
        subject=metric.origin,
        **details,
    )
