"""A loss that gets the labels in place of the predictions."""

from __future__ import annotations

from lightning_debugkit import severity
from lightning_debugkit.codes import Code
from lightning_debugkit.findings import Finding
from lightning_debugkit.probe.call import Call, is_integral
from lightning_debugkit.probe.registry import rule

SWAPPED_ARGUMENTS = Code(
    "swapped-arguments",
    "warning",
    detects="Cross entropy, NLL or BCE that gets the labels as its first argument and the model's output as its "
    "second, which is the order of Keras and scikit-learn. It is an error where torch refuses the call.",
    matters="With float labels torch accepts it, and the model is trained on another loss.",
    example="F.binary_cross_entropy_with_logits(y, logits)",
    fix="swap the two arguments: torch's losses take the prediction first and the target second",
    stops_learning=True,
)

_LOSSES = ("cross_entropy", "nll_loss", "binary_cross_entropy", "binary_cross_entropy_with_logits")


@rule(*_LOSSES)
def accepted_but_swapped(call: Call) -> Finding | None:
    """A call that torch refuses is explained when it has failed."""
    accepted = call["input"].is_floating_point() and call["input"].shape == call["target"].shape
    finding = swapped_arguments(call) if accepted and call.name != "nll_loss" else None
    # The reverse term of a symmetric cross entropy takes the model's probabilities as its target.
    if finding and call.name == "cross_entropy" and call.origin(call["target"]).op == "softmax":
        return severity.suspect(finding)
    return finding


def swapped_arguments(call: Call) -> Finding | None:
    """The other rules of these losses ask this first, since what they would say is only a symptom."""
    first = call["input"]
    second = call["target"]
    if call.name not in _LOSSES or not second.is_floating_point():
        return None
    output = call.origin(second)
    if not call.context.is_data(first) or first.requires_grad or not output.learned or not first.numel():
        return None
    # A reverse cross entropy has the same order on purpose, with the logarithm of the labels.
    if not is_integral(first) and not bool(((first == 0) | (first == 1)).all()):
        return None
    message = f"{call.name} got the labels as its first argument, and the model's output as its second"
    needs_floats = not first.is_floating_point() and (call.name.startswith("binary") or first.shape == second.shape)
    fix = SWAPPED_ARGUMENTS.fix
    if needs_floats:
        fix += ", here with .float() on the labels"
    return call.finding(SWAPPED_ARGUMENTS, message, fix, module=output.layer)
