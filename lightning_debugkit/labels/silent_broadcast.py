"""Predictions and targets that broadcast against each other by accident."""

from __future__ import annotations

import torch
from torch import Tensor

from lightning_debugkit.codes import Code
from lightning_debugkit.findings import Finding
from lightning_debugkit.labels.targets import matching_call
from lightning_debugkit.probe.call import Call, shape
from lightning_debugkit.probe.registry import rule

SILENT_BROADCAST = Code(
    "silent-broadcast",
    "warning",
    detects="`(N, 1)` against `(N,)` becoming `(N, N)`, in a built-in loss or in a hand-written difference or "
    "product of prediction and target. A dimension added right there with `unsqueeze` or `None` counts as intended. "
    "Also a single output against a target with several columns.",
    matters="Every prediction is compared with every target, so the model learns the mean.",
    example="((net(x) - y) ** 2).mean()  # net(x) is (N, 1), y is (N,)",
    fix="give prediction and target the same shape",
    searches=("Using a target size that is different to the input size",),
    stops_learning=True,
)


@rule("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "poisson_nll_loss", "kl_div", "gaussian_nll_loss")
def loss_broadcasts(call: Call) -> Finding | None:
    scores = call["input"]
    target = call["target"]
    if call.get("reduction") == "none" and (call.origin(scores).unsqueezed or call.origin(target).unsqueezed):
        return None
    return _finding(call, call.name, scores, target) or _repeated_predictions(call, scores, target)


def _repeated_predictions(call: Call, scores: Tensor, target: Tensor) -> Finding | None:
    """A column of predictions against a wider target. A square one has usually been broadcast on an earlier line."""
    origin = call.origin(scores)
    if target.ndim != 2 or target.shape[1] == 1 or scores.shape not in ((len(target), 1), target.shape[:1]):
        return None
    is_square = len(target) == target.shape[1]
    if not origin.learned or origin.unsqueezed or not (is_square or call.context.is_data(target)):
        return None
    message = f"{call.name} broadcasts predictions of shape {shape(scores)} to targets of shape {shape(target)}"
    fix = "give the head one output for each column of the target, or select the column that is meant"
    if is_square:
        fix = f"if the target is computed from an (N, 1) and an (N,) tensor, give those one shape; otherwise {fix}"
    return call.finding(SILENT_BROADCAST, message, fix, head=origin.layer)


@rule("sub")
def difference_broadcasts(call: Call) -> Finding | None:
    return _arithmetic(call, "this difference")


@rule("mul", when="after", only_if=lambda call: _arithmetic(call, "") is not None)
def product_broadcasts(call: Call) -> Finding | None:
    """As in a hand-written cross entropy, or a loss that is weighted by sample."""
    return _arithmetic(call, "this product") if call.context.reaches_loss(call.result) else None


def _arithmetic(call: Call, what: str) -> Finding | None:
    first = call.get("input")
    second = call.get("other")
    if not (isinstance(first, Tensor) and isinstance(second, Tensor)) or first.ndim == second.ndim:
        return None
    scores, target = (first, second) if call.origin(first).learned else (second, first)
    predicted = call.origin(scores)
    given = call.origin(target)
    if not predicted.learned or predicted.weights or not call.context.is_data(target):
        return None
    if predicted.unsqueezed or given.unsqueezed:
        return None
    return _finding(call, what, scores, target)


def _finding(call: Call, what: str, scores: Tensor, target: Tensor) -> Finding | None:
    if scores.ndim == target.ndim:
        return None
    if [size for size in scores.shape if size != 1] != [size for size in target.shape if size != 1]:
        return None
    try:
        result = torch.broadcast_shapes(scores.shape, target.shape)
    except RuntimeError:
        return None
    if result.numel() == scores.numel():
        return None
    return call.finding(
        SILENT_BROADCAST,
        f"{what} broadcasts predictions of shape {shape(scores)} and targets of shape {shape(target)} "
        f"to {tuple(result)}",
        matching_call(scores, target),
        head=call.origin(scores).layer,
        notes=["each prediction is compared with every target in the batch"],
    )
