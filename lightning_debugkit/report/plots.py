"""What the report's plots show, in percent of their width and height. The browser does the rest."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import NamedTuple

from lightning_debugkit import conventions
from lightning_debugkit.findings import Finding, Severity
from lightning_debugkit.report.model import Report

_MAX_BARS = 100
_MAX_MARKS = 12
_MAX_LINES = 6
_OUTLIER = 1000
_RATE = "Learning rate"

Points = list[tuple[int, float]]


class Axis:
    """Places values between 0 and 100. If it may, it takes a log scale for those that span orders of size."""

    def __init__(self, values: Iterable[float], *, may_be_log: bool = False) -> None:
        ordered = sorted(values) or [0]
        self.low = ordered[0]
        self.high = ordered[-1]
        self.logarithmic = may_be_log and 0 < 100 * self.low < self.high
        if self.logarithmic:  # the last steps of a divergence would flatten all that came before them
            self.high = min(self.high, _OUTLIER * ordered[len(ordered) * 9 // 10])
        self.is_cut = self.high < ordered[-1]

    def __call__(self, value: float) -> float:
        if value < self.low:
            return 0
        # Halves, since the distance between two finite floats can overflow.
        low, high, scaled = (math.log(x) if self.logarithmic else x / 2 for x in (self.low, self.high, value))
        return round(100 * ((min(scaled, high) - low) / (high - low)), 1) if high > low else 50

    @property
    def middle(self) -> float:
        return math.sqrt(self.low) * math.sqrt(self.high) if self.logarithmic else self.low / 2 + self.high / 2


def finite(pairs: Iterable[tuple[int, object]]) -> Points:
    return [(step, value) for step, value in pairs if isinstance(value, int | float) and math.isfinite(value)]


def line_plot(points: Points, x: Axis, y: Axis) -> str:
    """The points of an SVG polyline."""
    return " ".join(f"{x(step)},{y(value)}" for step, value in points)


def label_bins(counts: dict[int, int], width: int) -> list[list[int]]:
    """At most about a hundred ``[first label, last label, count]``. Labels outside the head keep bins of their own."""
    size = -(-width // _MAX_BARS)
    inside = [[start, min(start + size, width) - 1, 0] for start in range(0, width, size)]
    outside = []
    for label, count in sorted(counts.items()):
        if 0 <= label < width:
            inside[label // size][2] += count
        else:
            outside.append([label, label, count])
    return sorted(inside + outside[:4] + outside[4:][-4:])


class Chart(NamedTuple):
    """Named curves on one scale."""

    title: str
    lines: list[tuple[str, Points]]
    y: Axis


def marks(report: Report) -> list[tuple[int, Finding, int]]:
    """The number, finding and step of the fit's warnings, errors and spikes. A later test has no place among those."""
    found = []
    for number, item in enumerate(report.findings, 1):
        if item.severity is not Severity.NOTE and item.stage not in ("test", "predict"):
            steps = item.evidence.get("spike_steps", [item.step])[:_MAX_MARKS]
            found += [(number, item, step) for step in steps if step is not None]
    return found[: 2 * _MAX_MARKS]


def step_axis(report: Report) -> Axis:
    """All plots of a page share it."""
    steps = [row[0] for row in report.trend] + [step for curve in report.curves for step in curve["steps"]]
    return Axis([*steps, *report.layers.get("steps", ()), *(step for _, _, step in marks(report))])


def curves(report: Report) -> list[Chart]:
    """The loss, each other logged value with training and validation together, the rate and the gradient norm."""
    loss, norm, rate = (finite((row[0], row[column]) for row in report.trend) for column in (1, 2, 3))
    groups = {"Loss": [("loss of each step", loss)]}
    rates = []
    for curve in sorted(report.curves, key=lambda curve: curve["kind"]):
        line = curve["name"], finite(zip(curve["steps"], curve["values"], strict=True))
        measure = conventions.without_stage(curve["name"])
        if curve["kind"] == "lr":
            rates.append(line)
        elif measure.lower() != "loss":
            groups.setdefault(measure, []).append(line)
        elif not (loss and curve["name"].endswith("_step")):  # the trend has more points of it
            groups["Loss"].append(line)
    groups[_RATE] = [("learning rate", rate)] if rate and len(rates) <= 1 else rates
    groups["Gradient norm"] = [("of the optimizer's parameters, after clipping", norm)]

    charts = []
    for title, lines in groups.items():
        if shown := [line for line in lines if line[1]][:_MAX_LINES]:
            values = (value for _, points in shown for _, value in points)
            charts.append(Chart(title, shown, Axis(values, may_be_log=title != _RATE)))
    return charts


def layer_columns(report: Report) -> list[tuple[list[Points], Axis]]:
    """Each layer's gradient norms, then its update sizes. A column has one scale, with 0 at the bottom."""
    layers = report.layers
    columns = []
    for column in (layers.get("gradients", []), layers.get("updates", [])):
        rows = [finite(zip(layers["steps"], values, strict=True)) for values in column]
        positive = [value for points in rows for _, value in points if value > 0]
        columns.append((rows, Axis(positive or [1], may_be_log=True)))
    return columns


def findings_on(report: Report, row: str) -> list[tuple[int, Finding]]:
    """The numbered findings that name a layer of this row of the layer table, or one of its weights."""
    found = []
    for number, item in enumerate(report.findings, 1):
        weights = [*(item.tensors or ()), *item.evidence.get("parameters", ())]
        layers = {item.module, *(name.rpartition(".")[0] or name for name in map(str, weights))}
        if layers.intersection(row.split(" to ")):
            found.append((number, item))
    return found
