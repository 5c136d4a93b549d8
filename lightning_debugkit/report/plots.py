"""The geometry of the report's plots. The template draws them as inline SVG."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from lightning_debugkit.findings import Finding, Severity

LEFT, RIGHT, TOP, BOTTOM = 52, 412, 10, 150
_MAX_BARS = 100


def line_plot(title: str, points: Sequence[tuple[int, Any]], findings: Sequence[Finding]) -> dict[str, Any] | None:
    """A series over steps with the findings marked, on a log scale where it spans orders of magnitude."""
    known = [(step, value) for step, value in points if isinstance(value, int | float) and math.isfinite(value)]
    if len(known) < 2:
        return None
    marked = [(item.step, item) for item in findings if item.step is not None and item.severity is not Severity.NOTE]
    steps, values = [step for step, _ in (*known, *marked)], [value for _, value in known]
    low, high, first, last = min(values), max(values), min(steps), max(steps)
    logarithmic = low > 0 and high / low > 100
    scale = math.log10 if logarithmic else float

    def x(step: int) -> float:
        return round(LEFT + (RIGHT - LEFT) * (step - first) / ((last - first) or 1), 1)

    def y(value: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * (scale(value) - scale(low)) / ((scale(high) - scale(low)) or 1), 1)

    middle = math.sqrt(low) * math.sqrt(high) if logarithmic else (low + high) / 2
    return {
        "title": title + (" (log scale)" if logarithmic else ""),
        "points": " ".join(f"{x(step)},{y(value)}" for step, value in known),
        "y_ticks": [(y(value), f"{value:.3g}") for value in dict.fromkeys((low, middle, high))],
        "x_ticks": [(LEFT, f"step {first}", "start"), (RIGHT, str(last), "end")],
        "marks": [(x(step), item.severity, item.code, step) for step, item in marked],
    }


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


def label_plot(entry: dict[str, Any]) -> dict[str, Any]:
    bins, width = entry["bins"], entry["width"]
    tallest, room = max(count for *_, count in bins) or 1, (RIGHT - LEFT) / len(bins)
    bars = []
    for position, (first, last, count) in enumerate(bins):
        height = max(2.0, (BOTTOM - TOP) * count / tallest) if count else 0
        kind = "inside" if 0 <= first < width else "ignored" if first == entry.get("ignored") else "outside"
        name = f"label {first}" if first == last else f"labels {first}..{last}"
        bars.append((round(LEFT + position * room, 1), round(BOTTOM - height, 1), round(height, 1), kind, name, count))
    return {
        "title": f"Labels ({entry['stage']}) against {entry['head'] or 'the head'}, {width} outputs",
        "bars": bars,
        "bar_width": round(room * 0.8, 1),
        "y_ticks": [(BOTTOM, "0"), (TOP, str(tallest))],
        "x_ticks": [(LEFT, f"label {bins[0][0]}", "start"), (RIGHT, str(bins[-1][1]), "end")],
        "outside": [name for *_, kind, name, _ in bars if kind == "outside"],
    }


def loader_rows(loaders: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """A bar of waiting and computing for each setting of each loader, on one scale for each loader."""
    rows = []
    for loader in loaders:
        phases = loader["phases"]
        longest = max((phase["wait_ms"] + phase["compute_ms"] for phase in phases), default=0) or 1
        for phase in phases:
            shares = {f"{part}_share": round(100 * phase[f"{part}_ms"] / longest, 1) for part in ("wait", "compute")}
            rows.append(phase | shares | {"name": loader["name"]})
    return rows
