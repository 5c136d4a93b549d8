"""Validation inputs on another scale than the training inputs."""

from __future__ import annotations

from collections import defaultdict
from statistics import median

import numpy as np

from lightning_debugkit.codes import Code
from lightning_debugkit.learning.base import LearningMonitor, sample_fields
from lightning_debugkit.learning.calls import BatchFields, Scale, Scales
from lightning_debugkit.run import sketches
from lightning_debugkit.run.run import Run
from lightning_debugkit.run.steps import Stage, Step
from lightning_debugkit.trees import KeyPath, path_name

TRAIN_VAL_MISMATCH = Code(
    "train-val-mismatch",
    detects="An input whose mean or spread is far different in validation: normalised on one side only, or 0..255 "
    "against 0..1. Also a split that has put most classes on one side only.",
    matters="The validation scores say nothing about the model.",
    example="train = Compose([ToTensor(), Normalize(mean, std)]); val = ToTensor()",
    fix="apply the same scaling and normalisation to training and validation data",
)

_BATCHES = 8


class TrainValMismatchMonitor(LearningMonitor):
    """Measures the first batches of each loader on the host, and holds them against what the first layer gets."""

    title = "the scale of validation data"
    order = 224
    needs_real_fit = True

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._loaded: dict[KeyPath, Scales] = defaultdict(lambda: Scales([], []))
        self._sample_means: dict[KeyPath, list[float]] = defaultdict(list)
        self._done = False

    def on_batch_start(self, step: Step) -> None:
        if self._done or step.dataloader_idx or not self.run.validates_every:
            return
        for path, tensor in sample_fields(step).items():
            self._loaded[path].add(tensor, step)
            if not step.training and tensor.is_floating_point():
                self._sample_means[path] += sketches.thinned_rows(tensor[:32]).float().mean(1).tolist()
        self.run.sample_next |= step.number < _BATCHES

    def on_evaluation_end(self) -> None:
        stage, _, step = self.run.position()
        if self._done or stage is not Stage.VALIDATE or not step:
            return
        self._done = True
        for (path, layer), at_layer in self.run.shared(BatchFields).scales.items():
            self.checked("the first batches of training and validation")
            loaded = self._loaded[path]
            if _are_far_apart(at_layer) and _differ(loaded):
                self._report(path_name(path), loaded, path)
                return
            if _differ(at_layer) and _ratio(loaded) <= 1.5:  # so it is the step that scales them differently
                self._report(f"the input of {layer}", at_layer, path)
                return

    def _report(self, name: str, scales: Scales, path: KeyPath) -> None:
        drifts = _ratio(scales) < 50 and _drifts(self._sample_means[path])
        finding = TRAIN_VAL_MISMATCH.finding(
            f"{name} has {_typical(scales.train)} in training, but {_typical(scales.validation)} in validation",
            severity="note" if drifts else None,
            notes=["the validation samples drift like a time series, which may explain it"] if drifts else [],
        )
        self.reporter.emit(finding)


def _typical(scales: list[Scale]) -> Scale:
    means, stds, lows = zip(*scales, strict=True)
    return Scale(median(means), median(stds), min(lows))


def _ratio(scales: Scales) -> float:
    """How many times wider the values are spread on one side."""
    if not all(scales):
        return 1
    narrow, wide = sorted(_typical(side).std for side in scales)
    return wide / narrow if narrow else 1


def _are_far_apart(scales: Scales) -> bool:
    """Whether the two sides differ by more than augmentation or sampling explains."""
    if not all(scales):
        return False
    centred, raw = sorted(map(_typical, scales), key=lambda scale: scale.low)
    shift = abs(raw.mean - centred.mean)
    normalised = raw.low >= 0 > centred.low and abs(centred.mean) < 0.5 * centred.std
    # Added noise also gives negative values and a wider spread, but it leaves the mean alone.
    if normalised and _ratio(scales) >= 1.8 and shift >= 0.35 * raw.std:
        return True
    return _ratio(scales) >= 4 or shift > 3 * max(raw.std, centred.std) > 0


def _differ(scales: Scales) -> bool:
    """Whether they also differ far more than the batches of either side do among themselves."""
    if not _are_far_apart(scales):
        return False
    narrow, wide = sorted((sorted(scale.std for scale in side) for side in scales), key=median)
    low, high = sorted((sorted(scale.mean for scale in side) for side in scales), key=median)
    return wide[len(wide) // 8] > 1.3 * narrow[-1 - len(narrow) // 8] or high[0] - low[-1] > wide[-1]


def _drifts(means: list[float]) -> bool:
    """Whether each sample is much like the one before, as the windows of a time series are."""
    return len(means) >= 8 and bool(np.square(np.diff(means)).mean() < 0.1 * np.var(means))
