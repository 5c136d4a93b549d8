"""Losses that get the wrong kind of input."""

from __future__ import annotations

import math
from dataclasses import replace

import torch
from torch import Tensor

from lightning_debugkit import severity
from lightning_debugkit.codes import Code
from lightning_debugkit.findings import Finding
from lightning_debugkit.labels.regression_on_labels import REGRESSION_LOSSES
from lightning_debugkit.labels.swapped_arguments import swapped_arguments
from lightning_debugkit.probe.call import Call
from lightning_debugkit.probe.registry import rule
from lightning_debugkit.run.inventory import output_width
from lightning_debugkit.run.sketches import thinned

WRONG_ACTIVATION = Code(
    "wrong-activation",
    "warning",
    detects="Softmax or sigmoid into cross entropy or BCE-with-logits, and raw logits or probabilities into NLL or KL, "
    "in any stage. Also a log_softmax over another dimension than the classes, and a softmax or sigmoid applied twice "
    "on the way to the training loss, as with a Dice loss that applies its own. Probabilities into NLL are a note "
    "where that is one term among others, as in a symmetric cross entropy, until the loss fails to fall. So is a "
    "relu on the logits. Also a softmax, sigmoid, tanh or relu before a regression loss whose targets it cannot "
    "reach.",
    matters="Nothing fails. The gradients are squashed or unbounded, and the model trains badly.",
    example="F.cross_entropy(logits.softmax(1), y)",
    fix="give cross entropy and BCE-with-logits raw logits, and NLL log-probabilities",
    stops_learning=True,
)
ONE_CLASS_SOFTMAX = Code(
    "one-class-softmax",
    "warning",
    detects="Cross entropy over a single logit, when that is the whole loss. Also BCE on a softmax of one output.",
    matters="The softmax of one number is always 1, so the loss is constant and nothing is learned.",
    example="F.cross_entropy(nn.Linear(8, 1)(x), y.float()[:, None])",
    fix="use BCEWithLogitsLoss for one output, or give the head two",
    stops_learning=True,
)


_REACH = {"softmax": (0, 1), "sigmoid": (0, 1), "tanh": (-1, 1), "relu": (0, math.inf)}


@rule(*REGRESSION_LOSSES)
def output_can_reach_the_targets(call: Call) -> Finding | None:
    op = call.origin(call["input"]).op
    target = call["target"]
    if op not in _REACH or target.numel() < 8 or call.get("reduction") == "none" or not call.context.is_data(target):
        return None
    low, high = _REACH[op]
    values = thinned(target, 4096).float()
    margin = 0.4 * values.std().clamp(min=0.1)  # targets with added noise overshoot a little
    share = ((values < low - margin) | (values > high + margin)).float().mean().item()
    if share < 0.1:
        return None
    message = (
        f"{call.name} got the output of a {op}, which stays within {low}..{high}, but {share:.0%} of the targets are "
        f"well outside that: they span {values.min():.3g}..{values.max():.3g}"
    )
    finding = _finding(call, message, f"remove the {op} after the last layer, or scale the targets into its range")
    return finding if share >= 0.4 else severity.suspect(finding)


@rule("cross_entropy", "binary_cross_entropy_with_logits")
def loss_gets_logits(call: Call) -> Finding | None:
    op = call.origin(call["input"]).op
    if op in ("softmax", "sigmoid"):
        fix = f"remove the {op} and pass the raw logits: the loss makes probabilities of them itself"
        return _finding(call, f"{call.name} got probabilities from a {op}, but needs raw logits", fix)
    if op == "relu":
        message = f"{call.name} got logits from a relu: an output that is stuck at 0 gets no gradient"
        return severity.suspect(_finding(call, message, "remove the relu after the last layer"))
    return None


@rule("nll_loss", "kl_div")
def loss_gets_log_probabilities(call: Call) -> Finding | None:
    scores = call["input"]
    op = call.origin(scores).op
    # Without a reduction, nll_loss also serves to pick one column of anything.
    if op in ("log_softmax", "log") or (call.name == "nll_loss" and call.get("reduction") == "none"):
        return None
    if swapped_arguments(call):
        return None
    if op == "softmax":
        return _needs_logarithm(call) if call.name == "kl_div" else None
    is_raw = str(op).startswith(("linear", "conv"))
    if is_raw or (call.name == "nll_loss" and _cannot_be_log_probabilities(scores)):
        message = f"{call.name} needs log-probabilities, but got no logarithms (values up to {scores.max().item():.3g})"
        return _finding(call, message, "apply F.log_softmax to the logits, over the classes, or use cross_entropy")
    return None


def _gets_probabilities(call: Call) -> bool:
    return call.get("reduction") != "none" and call.origin(call["input"]).op == "softmax"


@rule("nll_loss", when="after", only_if=_gets_probabilities)
def nll_gets_no_probabilities(call: Call) -> Finding | None:
    """The label's probability is a term of some robust losses. Alone, it is a mistake."""
    finding = _needs_logarithm(call)
    loss = call.context.loss
    is_whole_loss = loss is not None and torch.allclose(loss.float(), call.result.float(), rtol=0.01)
    return finding if is_whole_loss else severity.suspect(finding)


def _needs_logarithm(call: Call) -> Finding:
    message = f"{call.name} got probabilities from a softmax, but needs log-probabilities"
    return _finding(call, message, "use log_softmax in place of softmax")


@rule("nll_loss")
def classes_are_normalised(call: Call) -> Finding | None:
    scores = call["input"]
    target = call["target"]
    origin = call.origin(scores)
    if origin.op not in ("log_softmax", "log") or not call.context.is_data(target) or call.get("reduction") == "none":
        return None
    # A contrastive loss normalises a square matrix over its rows as well as over its columns.
    if scores.ndim < 2 or scores.shape[1] < 2 or scores.shape == scores.shape[:1] * 2:
        return None
    if (_corner(scores).logsumexp(1).abs() < 0.02).all():
        return None
    dims = [dim for dim, size in enumerate(scores.shape) if size > 1]
    normalised = [dim for dim in dims if (scores.float().logsumexp(dim).abs() < 0.02).all()]
    if not normalised:
        return None
    message = f"nll_loss got a log_softmax over dimension {normalised[0]}, but the classes are in dimension 1"
    finding = _finding(call, message, "apply log_softmax over the classes: dim=1")
    return replace(finding, location=origin.location) if origin.op == "log_softmax" else finding


def _is_applied_again(call: Call) -> bool:
    scores = call.get("input")
    first = call.name.removeprefix("log_")
    if scores is None or not scores.requires_grad or call.origin(scores).op != first:
        return False
    # A softmax over another dimension, or over a selection as in expert routing, is a step of its own.
    dim = call.get("dim", call.get("other"))
    return first == "sigmoid" or (isinstance(dim, int) and bool(((scores.float().sum(dim) - 1).abs() < 1e-2).all()))


@rule("softmax", "log_softmax", "sigmoid", "log_sigmoid", when="after", only_if=_is_applied_again)
def activation_is_applied_once(call: Call) -> Finding | None:
    if not call.context.reaches_loss(call.result):  # metrics apply one in passing, and discard it
        return None
    first = call.name.removeprefix("log_")
    message = f"{call.name} got probabilities from an earlier {first}, but needs raw logits"
    return _finding(call, message, f"remove the earlier {first}, or tell the loss that it gets probabilities")


def _corner(scores: Tensor) -> Tensor:
    """The classes of a few samples and places: enough to judge by, without a copy of all."""
    return scores[tuple(slice(None if dim == min(1, scores.ndim - 1) else 16) for dim in range(scores.ndim))].float()


def _cannot_be_log_probabilities(scores: Tensor) -> bool:
    if not scores.is_floating_point() or not scores.numel() or not scores.max() > 0.01:
        return False
    # Log-probabilities plus a constant, as from logsumexp over an ensemble, have the same gradients.
    totals = _corner(scores).logsumexp(min(1, scores.ndim - 1))
    return totals.numel() < 2 or bool(totals.max() - totals.min() > 1e-3)


def _finding(call: Call, message: str, fix: str) -> Finding:
    origin = call.origin(call["input"])
    applied = origin.op in _REACH and origin.location
    return call.finding(
        WRONG_ACTIVATION,
        message,
        fix,
        head=origin.layer,
        notes=[f"the {origin.op} is at {origin.location}" if applied else None],
    )


@rule("binary_cross_entropy")
def softmax_before_bce_has_a_choice(call: Call) -> Finding | None:
    scores = call["input"]
    origin = call.origin(scores)
    if origin.op != "softmax" or not origin.layer or scores.numel() < 2 or not bool((scores == 1).all()):
        return None
    if output_width(call.context.inventory.layers[origin.layer]) != 1:
        return None
    return call.finding(
        ONE_CLASS_SOFTMAX,
        "a softmax over 1 output is always 1, so nothing is learned",
        "use sigmoid in place of the softmax",
        location=origin.location,
        head=origin.layer,
    )


@rule("cross_entropy", "nll_loss", when="after", only_if=lambda call: call["input"].shape[1:2] == (1,))
def softmax_has_a_choice(call: Call) -> Finding | None:
    logits = call["input"]
    loss = call.context.loss
    # A contrastive loss has one logit when its batch has one sample.
    if logits.numel() < 2 or call.error is not None:
        return None
    if bool(call.result.ne(0).any()) or (loss is not None and bool(loss != 0)):
        return None
    message = f"{call.name} over 1 logit is always 0, so nothing is learned"
    return call.finding(ONE_CLASS_SOFTMAX, message, head=call.origin(logits).layer)
