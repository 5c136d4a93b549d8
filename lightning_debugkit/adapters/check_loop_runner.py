"""Testing samples for a plain loop, whose step cannot be called again. Only the calls of its model can."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from lightning_debugkit.adapters.plain.rerun_target import KeptCall, fields_of
from lightning_debugkit.findings import Finding, Location
from lightning_debugkit.labels.index_out_of_range import INDEX_OUT_OF_RANGE
from lightning_debugkit.labels.label_fixes import LabelUse, fix_for
from lightning_debugkit.labels.label_out_of_range import LABEL_OUT_OF_RANGE
from lightning_debugkit.nonfinite.codes import NONFINITE_INPUT
from lightning_debugkit.preflight.batches import Samples
from lightning_debugkit.preflight.expected import Aspect, Measure
from lightning_debugkit.preflight.loader import CheckedLoader
from lightning_debugkit.preflight.step_runner import StepRunner
from lightning_debugkit.probe.lineage import Carried
from lightning_debugkit.probe.observation import Bounds, Observation
from lightning_debugkit.run.steps import Step
from lightning_debugkit.trees import KeyPath, leaves, map_tensors


class LoopRunner(StepRunner):
    """Calls the model again where its inputs are fields of the batch, and holds labels and ids to their range."""

    def __init__(self, checked: CheckedLoader, path: KeyPath) -> None:
        super().__init__(checked, path)
        self._calls: list[KeptCall] = []
        self._size = 0
        """The model's calls in a real step, and the size of its batch."""
        self._takes_fields = False
        self._certain: dict[Measure, tuple[Carried, Bounds]] = {}
        """For the fields that reach a loss or a table as they are stored."""
        self._lines: dict[KeyPath, Location | None] = {}
        """The line of the loss for each field of labels."""
        self._nan_has_passed: set[KeyPath] = set()

    def learn_from_step(self, step: Step, observation: Observation, samples: Samples) -> None:
        self.uses.learn(observation, samples)
        for node, bounds in observation.uses:
            for carried in node.carried if bounds.integral and not (node.edited or bounds.per_batch) else ():
                if measure := self.uses.measure_of(carried):
                    self._certain[measure] = carried, bounds
        self._lines |= {field.path: field.location for field in step.label_fields}
        batch = self.checked.maker.collate(samples)
        self._nan_has_passed |= {path for path, tensor in leaves(batch) if not tensor.isfinite().all()}
        if len(samples) < self._size:
            return
        self._size = len(samples)
        self._calls = [call | {"fields": fields_of(call["inputs"], batch)} for call in step.arguments]
        self._takes_fields = not self.uses.prefix and {_takes_fields(call, batch) for call in self._calls} == {True}
        which = "a full batch like those of the steps"
        how = "the model's inputs are computed in the loop, so no sample was run through it"
        if self._takes_fields:
            which = "the largest batch"
            how = "only the model's call was run on odd samples"
        self.estimated_for = f"{which}, with a simple loss in place of the loop's own"
        self.limitation = f"{how}; class labels and ids that the loop leaves as they are were held to their range"

    def step_for(self, samples: Samples) -> Step:
        step = super().step_for(samples)
        step.arguments = tuple(self._call_for(call, step.batch, len(samples)) for call in self._calls)
        return step

    def fault_in(self, samples: Samples, kind: object = None) -> Finding | None:
        finding = super().fault_in(samples, kind) if self._takes_fields else None
        return finding or self._out_of_range(samples) or self._not_finite(samples)

    def _passes(self, samples: Samples) -> bool:
        return self.fault_in(samples) is None

    def _call_for(self, call: KeptCall, batch: object, size: int) -> KeptCall:
        """The same call for another batch. Inputs that the loop has computed only get its size, for the memory."""
        fields = dict(leaves(batch))
        paths = iter(call["fields"] if self._takes_fields else ())

        def exchanged(tensor: Tensor) -> Tensor:
            if (path := next(paths, None)) in fields and tensor.ndim:
                return fields[path].to(tensor.dtype)
            return tensor.detach()[torch.arange(size) % self._size] if tensor.shape[:1] == (self._size,) else tensor

        inputs = map_tensors(call["inputs"], exchanged)
        return call | {"inputs": inputs, "fields": call["fields"] if self._takes_fields else []}

    def _out_of_range(self, samples: Samples) -> Finding | None:
        for measure, value in self.uses.expected.oddities_of(self.checked.maker, samples):
            known = self.uses.expected.ranges.get(measure)
            if measure in self._certain and known and known.fixed:
                return self._misfit(measure, value, row=len(samples) - 1)
        return None

    def _misfit(self, measure: Measure, value: int, row: int) -> Finding:
        carried, bounds = self._certain[measure]
        size = int(bounds.high) + 1
        name = self.uses.name_of(measure)
        code = INDEX_OUT_OF_RANGE if bounds.head is None else LABEL_OUT_OF_RANGE
        what = f"a table with {size} rows" if bounds.head is None else f"a head with {size} outputs"
        valid = f"{bounds.low - carried.offset:.0f}..{bounds.high - carried.offset:.0f}"
        message = f"{name} holds {value}, which does not fit {what} (valid: {valid})"
        # If the first real step has failed, only its finding knows the line.
        earlier = [cause.finding for cause in self.checked.reporter.causes.values()]
        line = self._lines.get(carried.path) or next(
            (item.location for item in earlier if item.code == code.name), None
        )
        finding = code.finding(message, location=line, field=name, subject=name, rows=[row], values=[value])
        if self.label_counts and (counts := self.label_counts(carried, None)):
            reason, fix = fix_for(counts, LabelUse(size, ignored=bounds.ignored, shift=carried.offset))
            return replace(finding, fix=fix, notes=[reason])
        return finding

    def _not_finite(self, samples: Samples) -> Finding | None:
        for path, array in self.uses.expected.fields(self.checked.maker.collate(samples)):
            if path in self.uses.used - self._nan_has_passed and not np.isfinite(array).all():
                name = self.uses.name_of(Measure(Aspect.VALUES, path))
                note = "the loop uses this field, and the first steps had no such value; if it masks them, all is well"
                return NONFINITE_INPUT.finding(f"{name} holds NaN or Inf", severity="warning", field=name, notes=[note])
        return None


def _takes_fields(call: KeptCall, batch: object) -> bool:
    """Whether each tensor among the inputs is a field of the batch in its own shape, or a single number."""
    fields = dict(leaves(batch))
    inputs: list[Tensor] = []
    map_tensors(call["inputs"], inputs.append)
    pairs = zip(inputs, call["fields"], strict=True)
    return all(not tensor.ndim or (path is not None and fields[path].shape == tensor.shape) for tensor, path in pairs)
