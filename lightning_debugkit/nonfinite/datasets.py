"""Loading the samples of a batch again, to find the line that makes their NaN or Inf."""

from __future__ import annotations

import re
import time
import warnings
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, IterableDataset

from lightning_debugkit.compat import with_function_modes
from lightning_debugkit.errors.trail import traced
from lightning_debugkit.findings import Finding
from lightning_debugkit.nonfinite.codes import with_notes
from lightning_debugkit.nonfinite.inputs import BadField
from lightning_debugkit.nonfinite.loading_lines import LineTracer
from lightning_debugkit.nonfinite.operations import NEGATIVE_DATA, ZERO_IN_DATA
from lightning_debugkit.nonfinite.origin import find_origin
from lightning_debugkit.probe.mode import probes_paused
from lightning_debugkit.probe.observation import Observation
from lightning_debugkit.rerun.stand_ins import GaveUp
from lightning_debugkit.rerun.time_limit import time_limit
from lightning_debugkit.rerun.tracer import Tracer
from lightning_debugkit.run import rng, samples
from lightning_debugkit.run.quoting import headline
from lightning_debugkit.run.steps import Step
from lightning_debugkit.trees import KeyPath, Tree, is_under

_TRIES = 50
_SECONDS = 3.0
_NUMPY_FIXES = {
    "in .*(divide|reciprocal)": "the divisor d is 0, such as a constant sample's std: divide by np.where(d == 0, 1, d)",
    "zero encountered in log": ZERO_IN_DATA.format("np"),
    "overflow": "the values are too large for their dtype: scale them down first, or use a wider dtype",
    "in (log|sqrt|power)": f"the argument is negative. If by rounding, use np.maximum(x, 1e-12); else {NEGATIVE_DATA}",
    "": "look at its operands for this sample, with np.seterr(all='raise') and dataset[index]",
}


def follow_into_dataset(finding: Finding, step: Step, timeout: float) -> Finding:
    """Add the origin to a finding of NaN or Inf in the batch. It runs the dataset's code, so the run must be ending."""
    field: BadField = finding.bad_field
    not_traced = "the sample was not traced by loading it again"
    for part, suspects in samples.keys_by_part(step, finding.rows):
        if is_under(field.path, part.path) and part.indices and part.loader is not None and _loads_by_key(part.loader):
            # The collate function may need the whole batch, and a random transform several tries.
            tries = [suspects or part.indices, *[part.indices] * _TRIES]
            break
    else:
        return with_notes(finding, f"{not_traced}: this loader does not expose which samples are in a batch")
    try:
        with (
            with_function_modes(),
            probes_paused(),
            rng.preserved(),
            warnings.catch_warnings(action="ignore"),
            torch.autocast("cpu", enabled=False),
            time_limit(timeout),
        ):
            return _search(finding, part.loader, field.path[len(part.path) :], tries)
    except (Exception, GaveUp) as error:
        return with_notes(finding, f"{not_traced}: that failed with {headline(error)}")


def _loads_by_key(loader: DataLoader[Any]) -> bool:
    return loader.batch_sampler is not None and not isinstance(loader.dataset, IterableDataset)


def _search(finding: Finding, loader: DataLoader[Any], path: KeyPath, tries: list[list[object]]) -> Finding:
    """Load each list of samples in turn, until the field at ``path`` is bad again."""
    until = time.monotonic() + _SECONDS
    for attempt, keys in enumerate(tries):
        lines = LineTracer()
        tracer = Tracer(Observation(nn.Module(), Step(), None), lambda _: None, recording=True)
        with tracer, np.errstate(divide="log", invalid="log", over="log", call=lines), traced(lines.trace):
            batch = samples.collate(loader, samples.load_all(loader.dataset, keys))
        if operand := tracer.operand(torch.as_tensor(dict(Tree(batch).of_type((Tensor, np.ndarray)))[path])):
            return _at_origin(finding, find_origin(tracer, operand), lines)
        if attempt and time.monotonic() > until:
            break
    fix = "look at what differs between two loads: random transforms, buffers that samples share, worker_init_fn"
    return replace(with_notes(finding, "the samples of this batch were finite when they were loaded again"), fix=fix)


def _at_origin(finding: Finding, in_torch: Finding | None, lines: LineTracer) -> Finding:
    location = lines.location
    how = "this is the first line of the loading code that has NaN or Inf"
    fix = _fix_for_stored(finding.bad_field)
    if in_torch and in_torch.op and in_torch.location:
        finding = with_notes(finding, *in_torch.notes)
        location = in_torch.location
        how = f"on this line of the loading code, {in_torch.message}"
        fix = in_torch.fix
    elif lines.numpy_error:
        how = f"on this line of the loading code, NumPy reports: {lines.numpy_error}"
        fix = next(advice for pattern, advice in _NUMPY_FIXES.items() if re.search(pattern, lines.numpy_error))
    if location is None:
        return replace(finding, fix=fix)
    if finding.location:
        finding = with_notes(finding, f"the step first uses it at {finding.location}")
    return replace(finding, message=f"{finding.message}; {how}", fix=fix, location=location)


def _fix_for_stored(field: BadField) -> str:
    if field.bad_samples == field.batch_size > 1:
        return (
            f"every sample is affected, so look at how {field.columns or 'this field'} is prepared. If it is "
            "standardised and constant, divide by np.where(std == 0, 1, std); if some values are missing, use "
            "np.nanmean and np.nanstd; if it is empty, remove it"
        )
    fix = f"correct what makes such values. If they are missing from the stored data, {field.fix_for_missing}"
    return fix if field.bad_samples > 1 else f"{fix}; or, if few samples have them, drop those"
