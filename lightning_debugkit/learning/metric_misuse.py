"""torchmetrics objects that are shared between stages, never reset, or called with their arguments swapped."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from torch import nn
from torchmetrics import Metric

from lightning_debugkit.codes import Code
from lightning_debugkit.compat import plain_name
from lightning_debugkit.findings import Finding, listed
from lightning_debugkit.learning.calls import CallMonitor
from lightning_debugkit.probe.call import Call
from lightning_debugkit.run.run import Run
from lightning_debugkit.run.steps import Stage, Step

METRIC_MISUSE = Code(
    "metric-misuse",
    detects="One torchmetrics object that accumulates over both training and validation, one that is computed and "
    "never reset, and predictions and targets that are swapped.",
    matters="The logged score does not measure the current model on the validation data.",
    example='self.log("val_acc", self.accuracy.compute())  # never reset',
    fix="use one metric object for each stage, reset it after compute(), and call it as metric(preds, target)",
)

_PASSES = 4
# These match the names of torchmetrics' own classes.
_MEANT_TO_LAST = re.compile(r"(Max|Min|Sum)Metric|^Running$|MetricTracker|InceptionDistance")
_ORDER_MATTERS = re.compile(
    r"Precision|Recall|Specificity|FBetaScore$|R2Score|ExplainedVariance|Percentage|Relative|ConfusionMatrix|ROC"
    r"|StatScores|KLDivergence|Calibration|Hinge|MulticlassAccuracy"
)


@dataclass(eq=False)
class _Watched:
    """One metric, as it was when a pass over a loader began."""

    name: str
    metric: Metric
    updates: int = 0
    in_training: bool | None = None
    """Whether it was last updated there."""
    computed: bool = False
    mixed: bool = False


class MetricMisuseMonitor(CallMonitor):
    """Reads each metric's count of updates around the first batch of the first passes. It never calls a metric."""

    title = "metrics"
    order = 240
    follows_evaluation = True

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._watched: list[_Watched] = []
        self._passes: Counter[Stage] = Counter()
        self._looking = False

    def on_fit_start(self) -> None:
        self._watched = [_Watched(plain_name(name), metric) for name, metric in _metrics("", self.run.module)]

    def inspect(self, call: Call) -> Finding | None:
        metric = call.owner
        if not isinstance(metric, Metric) or not type(metric).update.__module__.startswith("torchmetrics."):
            return None
        predictions = call.origin(call.get("preds"))
        if not predictions.carried or predictions.learned or not call.origin(call.get("target")).learned:
            return None
        kind = _library_classes(metric)[0]
        symmetric = kind.startswith("Multiclass") and vars(metric).get("average") == "micro"
        name = call.context.inventory.name_of(metric) or kind
        return METRIC_MISUSE.finding(
            f"{name} got the labels as its predictions and the model's output as its target",
            "swap the arguments: torchmetrics takes (preds, target), unlike scikit-learn",
            severity=None if _ORDER_MATTERS.search(kind) and not symmetric else "note",
            location=call.location(),
            module=name,
        )

    def on_batch_start(self, step: Step) -> None:
        self._looking = not step.batch_idx and not step.dataloader_idx and self._passes[step.stage] < _PASSES
        if self._looking:
            self._passes[step.stage] += 1
            self._look()

    def on_batch_end(self, step: Step) -> None:
        if not self._looking or not self._watched:
            return
        never_reset = []
        for item in self._watched:
            if item.metric.update_count > item.updates:
                item.mixed |= bool(item.updates and item.in_training and not step.training)
                if item.updates and item.computed and item.in_training == step.training:
                    never_reset.append(item)
                item.in_training = step.training
            item.updates = item.metric.update_count
        if not self.run.disposable:  # `check` does not run the hooks that end an epoch
            self._report(
                never_reset,
                "is computed but never reset, so its result includes the batches of earlier epochs",
                "call reset() on it at the end of each epoch, or pass the metric object itself to self.log",
            )
        logged = {id(entry.metric) for entry in self.run.logs.logged().values()}
        self._report_mixed([item for item in self._watched if item.computed or id(item.metric) in logged])

    def on_train_end(self) -> None:
        self._look()

    def _look(self) -> None:
        used = []
        for item in self._watched:
            has_result = vars(item.metric).get("_computed") is not None
            was_reset = item.metric.update_count < item.updates
            # Where only the values that forward returns for each batch are used, the state does not matter.
            if has_result or was_reset:
                used.append(item)
            item.computed = has_result or (item.computed and item.updates > 0 and not was_reset)
            item.updates = item.metric.update_count
        self._report_mixed(used)

    def _report_mixed(self, used: list[_Watched]) -> None:
        self._report(
            [item for item in used if item.mixed],
            "is updated in training and in validation with no reset in between, so it mixes the two",
            "give training and validation a metric object each, for example with metric.clone()",
        )

    def _report(self, items: list[_Watched], fact: str, fix: str) -> None:
        if items:
            self._watched = [item for item in self._watched if item not in items]
            names = [item.name for item in items]
            self.reporter.emit(METRIC_MISUSE.finding(f"{listed(names, 3)} {fact}", fix, module=names[0]))


def _metrics(name: str, module: nn.Module) -> Iterator[tuple[str, Metric]]:
    if not isinstance(module, Metric):
        for child, layer in module.named_children():
            yield from _metrics(f"{name}.{child}".lstrip("."), layer)
    elif not any(map(_MEANT_TO_LAST.search, _library_classes(module))):
        yield name, module


def _library_classes(metric: Metric) -> list[str]:
    return [kind.__name__ for kind in type(metric).__mro__ if kind.__module__.startswith("torchmetrics.")]
