"""The codes that the checks for NaN and Inf share, and their findings that need no rerun."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from lightning_debugkit.codes import Code
from lightning_debugkit.findings import Finding, listed

NONFINITE_INPUT = Code(
    "nonfinite-input",
    "error",
    detects="A NaN or Inf that was already in the batch and reached the loss: its field, columns and samples, and "
    "the line of the dataset or transform that made or read it.",
    matters="One such value turns every weight to NaN in a single step.",
    example="x = (x - x.mean()) / x.std()  # in the dataset, for a constant sample",
    fix="correct the line that computes the value; fill in a missing input, and keep a missing target out of the loss",
    searches=("loss is nan",),
    stops_learning=True,
)
NONFINITE_FORWARD = Code(
    "nonfinite-forward",
    "error",
    detects="The operation that made the NaN or Inf which reached the loss, with its operands and the line that made "
    "them. Harmless `-inf` masks and masked NaN labels on the way are ignored.",
    matters="The loss shows that something went wrong, many operations after it did.",
    example="torch.log(probabilities)  # one of them is 0",
    fix="correct the operand where it is made, or use a form that cannot fail, such as log_softmax",
    searches=("loss is nan", "loss is inf"),
    stops_learning=True,
)
NONFINITE_GRADIENT = Code(
    "nonfinite-gradient",
    "error",
    detects="A finite loss with a NaN or Inf gradient, and the forward line whose backward first made it: `sqrt` at 0, "
    "the unused branch of `where`, masking after the arithmetic.",
    matters="The loss looks fine in the step that ruins the weights.",
    example="(a - b).pow(2).sum(1).sqrt()  # a equals b in one row",
    fix="clamp the operand to just inside the domain, and mask before the arithmetic",
    searches=("returned nan values in its 0th output",),
    stops_learning=True,
)
NONFINITE_STATE = Code(
    "nonfinite-state",
    "error",
    detects="Weights, BatchNorm statistics or optimizer state that went bad from finite gradients, came bad from a "
    "checkpoint, or were allocated with `torch.empty` and never initialised.",
    matters="No check of the loss or the gradients sees it coming.",
    example="torch.optim.Adam(net.half().parameters())  # eps=1e-8 is 0 in fp16",
    fix="go back to a checkpoint with finite values",
    stops_learning=True,
)
FP16_OVERFLOW = Code(
    "fp16-overflow",
    "error",
    detects="A value that is non-finite in fp16 and finite when the same batch is rerun in fp32, with the layer. "
    "Scaled gradients that overflow under a GradScaler are a note.",
    matters="fp16 ends at 65504, and rounds what is below 6e-8 to 0.",
    example='Trainer(precision="16-true")  # with activations above 65504',
    fix='use bfloat16 (precision="bf16-mixed", or autocast with torch.bfloat16), or run this part in fp32',
    stops_learning=True,
)

HOW_COMPUTED = (
    "check how it is computed; a division by zero is a common cause. If these are class weights, give an absent class "
    "the weight 0 before they are normalised: torch.where(counts > 0, weights, 0)"
)
MASK_FIRST = (
    "if a mask keeps the bad values from the loss, replace them before the arithmetic too, as with "
    "torch.where(keep, x, 1): 0 * NaN is NaN in backward"
)
_BAD_STATES = {
    "start": (
        "before the first step, or values above 1e9",
        "load a checkpoint with finite values, and initialise every parameter",
    ),
    "eps": (
        "after an update with finite gradients: the optimizer's eps is 0 in fp16",
        "pass eps=1e-4 to the optimizer, or keep the weights in fp32 or bfloat16",
    ),
    "statistics": ("although the gradients were finite", "normalise the inputs: their variance overflows"),
    "optimizer": ("so those weights no longer move", "clip the gradients: their squares overflow"),
    "constant": ("and it reached the loss", HOW_COMPUTED),
    "update": (
        "after an update",
        "check the learning rate, the optimizer's settings, and any code that writes to it",
    ),
}


def value_name(value: float) -> str:
    if value != value:
        return "NaN"
    return "-Inf" if value < 0 else "Inf"


def bad_state(names: Sequence[str], cause: str) -> Finding:
    """Weights, buffers or optimizer state that are not finite. ``cause`` is a key of `_BAD_STATES`."""
    reason, fix = _BAD_STATES[cause]
    verb = "holds" if len(names) == 1 else "hold"
    layer = None if " " in names[0] else names[0].rpartition(".")[0]
    message = f"{listed(names, 3)} {verb} NaN or Inf {reason}"
    return NONFINITE_STATE.finding(message, fix, module=layer or None, tensors=list(names)[:32])


def needs_fp32(origin: Finding) -> Finding:
    """The finding for a NaN or Inf whose batch is finite in fp32."""
    where = f" in {origin.module}" if origin.module else ""
    message = f"{origin.op}{where} leaves the range of fp16; the same batch is finite in fp32"
    notes = [origin.message, *origin.notes]
    return replace(origin, code=FP16_OVERFLOW.name, message=message, fix=FP16_OVERFLOW.fix, notes=notes, singular=False)


def untraced(loss: float | None, parameters: Sequence[str], why: str | None = None) -> Finding:
    """A non-finite loss, or else gradient, whose origin is not known. ``why`` is the reason for that."""
    fix = "look for a division by 0, a log of 0 or a mean over nothing; check the data, the rate and any gradient hook"
    if loss is not None:
        finding = NONFINITE_FORWARD.finding(f"the loss is {value_name(loss)}", fix)
    else:
        names = f" of {listed(parameters, 3)}" if parameters else ""
        finding = NONFINITE_GRADIENT.finding(f"the gradient{names} is NaN or Inf, and no such loss was seen", fix)
    return not_traced(finding, why) if why else finding


def not_traced(finding: Finding, why: str) -> Finding:
    return with_notes(finding, f"the origin was not traced: {why}")


def with_notes(finding: Finding, *notes: str) -> Finding:
    return replace(finding, notes=[*finding.notes, *notes])
