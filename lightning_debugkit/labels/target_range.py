"""Binary and soft targets outside the range that their loss is for."""

from __future__ import annotations

import torch
from torch import Tensor

from lightning_debugkit import severity
from lightning_debugkit.codes import Code
from lightning_debugkit.findings import Finding
from lightning_debugkit.labels.label_fixes import LabelUse
from lightning_debugkit.labels.label_out_of_range import explain_labels
from lightning_debugkit.labels.swapped_arguments import swapped_arguments
from lightning_debugkit.probe.call import Call, lies_within
from lightning_debugkit.probe.observation import Bounds
from lightning_debugkit.probe.registry import rule

TARGET_RANGE = Code(
    "target-range",
    "warning",
    detects="Binary targets outside 0..1, such as 0/255 masks (an error where torch asserts), and logits as soft "
    "targets. Binary targets that overshoot a little and soft targets that do not sum to 1, such as counts, are a "
    "note until the loss fails to fall.",
    matters="With logits, torch accepts them: the loss goes negative and the model learns nonsense.",
    example="F.binary_cross_entropy_with_logits(logits, mask_of_0_and_255)",
    fix="scale the targets into 0..1",
    searches=(
        "all elements of target should be between 0 and 1",
        "Assertion `target_val >= zero && target_val <= one`",
    ),
    stops_learning=True,
)

_RESAMPLING_ERROR = 0.01
_LABEL_NOISE = 0.35
"""The labels of a GAN's discriminator are often drawn from a range such as 0.7..1.2."""
_BINARY = LabelUse(
    2,
    grow="give the head {} outputs, and use cross_entropy",
    ignore="mask out the elements equal to {0}, with reduction='none' or weight=(y != {0}).float()",
    dtype="float",
)


@rule("binary_cross_entropy")
def binary_targets_assert(call: Call) -> Finding | None:
    target = call["target"]
    if not _targets_stray(call, 0):
        return None
    return _binary_range(call, (target < 0) | (target > 1), "error")


def _targets_stray(call: Call, margin: float = _RESAMPLING_ERROR) -> bool:
    target = call["target"]
    if not target.is_floating_point() or target.shape != call["input"].shape:
        return False
    call.context.expect(target, Bounds(0, 1, integral=False))
    return not lies_within(target, -margin, 1 + margin) and not swapped_arguments(call)


@rule("binary_cross_entropy_with_logits", when="after", only_if=_targets_stray)
def binary_targets_mislead(call: Call) -> Finding | None:
    target = call["target"]
    consumers = call.origin(call.result).consumers
    # A loss for each element that is masked afterwards may well have void targets.
    if call.get("reduction") == "none" and not (consumers and consumers <= {"mean", "sum"}):
        return None
    bad = (target < -_RESAMPLING_ERROR) | (target > 1 + _RESAMPLING_ERROR)
    if (weight := call.get("weight")) is not None:
        bad &= weight != 0
    finding = _binary_range(call, bad, "warning")
    if finding and lies_within(target[bad], -_LABEL_NOISE, 1 + _LABEL_NOISE):
        return severity.suspect(finding)
    return finding


def _binary_range(call: Call, bad: Tensor, grade: str) -> Finding | None:
    if not bad.any():
        return None
    target = call["target"]
    low, high = (value.item() for value in target.nan_to_num().aminmax())
    notes: list[str] = []
    is_picture = (target.clamp(32, 223) == target).float().mean() > 0.5  # as for an autoencoder
    if target.frac().any() or (is_picture and 127 < high <= 255):
        fix = "divide the targets by 255" if low >= 0 and 127 < high <= 255 else TARGET_RANGE.fix
    else:
        notes, fix = explain_labels(call, target, target[bad].long().unique().tolist(), _BINARY)
    return call.finding(
        TARGET_RANGE,
        f"{call.name} needs targets in 0..1, but got {high if high > 1 else low:.9g} (they span {low:g}..{high:g})",
        fix,
        at=(target, bad),
        notes=notes,
        severity=grade,
    )


@rule("cross_entropy")
def soft_targets_are_distributions(call: Call) -> Finding | None:
    target = call["target"]
    if not target.is_floating_point() or target.shape != call["input"].shape or target.ndim < 2 or target.shape[1] < 2:
        return None
    sums = target.sum(1, keepdim=True, dtype=torch.float32)
    negative = target.amin(1, keepdim=True) < -_RESAMPLING_ERROR
    bad = negative | (((sums - 1).abs() > 0.02) & (sums != 0))  # a row of zeros is the usual way to ignore a sample
    if not bad.any() or swapped_arguments(call):
        return None
    finding = call.finding(
        TARGET_RANGE,
        f"soft targets are not a distribution: a row sums to {sums[bad][0].item():.4g}, "
        f"and the smallest value is {target.min().item():.4g}",
        "normalise each row to sum to 1 (softmax for a teacher's logits); for multi-label targets, use "
        "BCEWithLogitsLoss",
        at=(target, bad),
    )
    # Counts weight the classes of a row, and so does a one-hot action times its advantage. Logits have mixed signs.
    has_mixed_signs = bool((negative & (target.amax(1, keepdim=True) > 0)).any())
    return finding if has_mixed_signs else severity.suspect(finding)
