"""Inputs and labels that are the same in every training sample."""

from __future__ import annotations

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from lightning_debugkit import severity
from lightning_debugkit.codes import Code
from lightning_debugkit.findings import Finding, listed
from lightning_debugkit.learning.base import LearningMonitor, in_order, sample_fields
from lightning_debugkit.learning.calls import BatchFields
from lightning_debugkit.run import sketches
from lightning_debugkit.run.run import Run
from lightning_debugkit.run.steps import Step
from lightning_debugkit.trees import KeyPath, path_name

CONSTANT_DATA = Code(
    "constant-data",
    detects="A model input or a label that is the same in every sample seen.",
    matters="There is nothing to learn from.",
    example="def __getitem__(self, index): return self.images[0], self.labels[index]",
    fix="check that __getitem__ uses its index, and that no reused buffer, cast or integer division loses the values",
    stops_learning=True,
)

_FIRST_BATCHES = 8
_MIN_SAMPLES = 32
_MIN_BATCH_SIZE = 8
_MAX_VALUES = 2**20


def constant_label(names: Iterable[str], samples: int) -> Finding:
    return CONSTANT_DATA.finding(
        f"the label {listed(names, 3)} is the same in all {samples} training samples seen",
        "check how the labels are read and mapped, and that the split holds every class",
        subject="label",
    )


class ConstantDataMonitor(LearningMonitor):
    """Compares the samples on the host with the first one, until the inputs and the labels have differed from it."""

    title = "constant data"
    order = 220
    needs_real_fit = True

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._fields = run.shared(BatchFields)
        self._constant: dict[KeyPath, Tensor] = {}
        """The first sample's value of each field that has had no other."""
        self._samples = 0
        self._batches = 0

    def on_batch_start(self, step: Step) -> None:
        if not step.training or (step.number and not self._constant):
            return
        tensors = sample_fields(step)
        if not step.number:
            self._constant = {path: rows[0].clone() for path, rows in tensors.items() if rows[0].numel() <= _MAX_VALUES}
            if tensors:
                self.checked("the first batches, and each label until it varied")
            elif step.leaves:
                self.reporter.not_checked("constant, sorted and differently scaled data", "no batch is on the host")
        used = tensors if step.number < _FIRST_BATCHES else self._fields.labels | self._fields.constant_inputs
        self._constant = {
            path: row for path, row in self._constant.items() if path in used and _all_equal(tensors.get(path), row)
        }
        self._samples += min(map(len, tensors.values()), default=0)
        self._batches += 1
        self.run.sample_next |= bool(self._constant)

    def after_step(self, step: Step, output: object) -> None:
        """Data in its own order may begin with equal samples, so it has to stay constant for a whole epoch."""
        is_random = in_order(step) is False and len(step.sources[0].indices or ()) >= _MIN_BATCH_SIZE
        if step.training and step.number == 1 and is_random:
            self._report_inputs("for every sample of a batch when it reaches the model")

    def on_train_epoch_end(self) -> None:
        if self._fields.inputs <= self._constant.keys() and self._samples >= _MIN_SAMPLES:
            self._report_inputs(f"in all {self._samples} training samples seen")
        labels = self._fields.labels & self._constant.keys()
        self._constant = {}
        if not labels or self._samples < _MIN_SAMPLES or self.explained or self.run.disposable:
            return
        limits = self.run.limits()
        saw_all = limits.whole_epochs and self._samples >= 100 and not self._batches < limits.batches < math.inf
        # One target among several may be constant on purpose, such as a residual of 0.
        matters = labels == self._fields.labels or bool(labels & self._fields.classes)
        finding = constant_label(sorted(map(path_name, labels)), self._samples)
        self.reporter.emit(finding if saw_all and matters and self._fields.inputs else severity.as_note(finding))

    def _report_inputs(self, how: str) -> None:
        if inputs := self._fields.constant_inputs:
            self._constant = {}
            message = f"the input {listed(sorted(map(path_name, inputs)), 3)} is the same {how}"
            self.reporter.emit(CONSTANT_DATA.finding(message, subject="input"))


def _all_equal(rows: Tensor | None, first: Tensor) -> bool:
    return rows is not None and torch.equal(rows[0], first) and sketches.rows_are_equal(rows)
