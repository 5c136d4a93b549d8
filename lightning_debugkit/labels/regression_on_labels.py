"""Class labels as the target of a regression."""

from __future__ import annotations

from lightning_debugkit import severity
from lightning_debugkit.codes import Code
from lightning_debugkit.findings import Finding, listed
from lightning_debugkit.probe.call import Call, lies_within
from lightning_debugkit.probe.registry import rule
from lightning_debugkit.run.inventory import output_width

REGRESSION_ON_LABELS = Code(
    "regression-on-labels",
    "note",
    detects="A few small whole numbers, one for each sample, as the target of a regression loss. Ratings and counts "
    "look the same, so it is a note until the loss fails to fall.",
    matters="The classes are treated as amounts. Hugging Face models choose this loss when `num_labels` is 1.",
    example="F.mse_loss(net(x).squeeze(1), class_ids.float())",
    fix="if these are classes, give the head one output for each (num_labels), and use cross_entropy on int64 labels",
)

REGRESSION_LOSSES = ("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss")

_MOST_CLASSES = 20


def has_class_like_target(call: Call) -> bool:
    """Whether a loss's target has a small whole number for each sample, against a single output."""
    scores = call["input"]
    target = call["target"]
    if not call.origin(target).carried or not scores.numel() == target.numel() == call.context.batch_size:
        return False
    head = call.context.inventory.layers.get(call.origin(scores).layer or "")
    if head is not None and (output_width(head) or 1) > 1:  # one of several outputs was picked, as for a Q-value
        return False
    return lies_within(target, -1, _MOST_CLASSES) and bool((target == target.long()).all()) and len(target.unique()) > 1


@rule(*REGRESSION_LOSSES, when="after", only_if=has_class_like_target)
def regression_gets_amounts(call: Call) -> Finding | None:
    if not call.context.reaches_loss(call.result):
        return None
    values = listed(call["target"].long().unique().tolist())
    message = f"{call.name} is a regression loss, but this batch's targets are the whole numbers {values}"
    return severity.suspect(call.finding(REGRESSION_ON_LABELS, message, head=call.origin(call["input"]).layer))
