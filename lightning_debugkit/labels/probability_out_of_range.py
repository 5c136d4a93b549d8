"""Operations that assert on the range of a float operand."""

from __future__ import annotations

import math
import sys

from torch import Tensor

from lightning_debugkit.codes import Code
from lightning_debugkit.findings import Finding
from lightning_debugkit.probe.call import Call, NonFiniteOperand, lies_within
from lightning_debugkit.probe.observation import Bounds
from lightning_debugkit.probe.registry import rule

PROBABILITY_OUT_OF_RANGE = Code(
    "probability-out-of-range",
    "error",
    detects="An input of `binary_cross_entropy`, `bernoulli`, `multinomial` or `poisson` outside its range. If the "
    "value is NaN, its origin is reported instead.",
    matters="On a GPU the kernel asserts, and the GPU stays unusable.",
    example="F.binary_cross_entropy(logits, y)",
    fix="pass probabilities, or use the variant that takes logits",
    searches=(
        "device-side assert triggered",
        "all elements of input should be between 0 and 1",
        "Assertion `input_val >= zero && input_val <= one` failed",
        "probability tensor contains either `inf`, `nan` or element < 0",
        "invalid multinomial distribution",
    ),
)


@rule("binary_cross_entropy")
def binary_inputs_are_probabilities(call: Call) -> Finding | None:
    if call["target"].is_floating_point():
        _require_finite(call, call["target"])
    fix = "pass these values to binary_cross_entropy_with_logits (BCEWithLogitsLoss), or apply a sigmoid first"
    return _check(call, call["input"], 1, fix)


@rule("bernoulli")
def draws_have_probabilities(call: Call) -> Finding | None:
    chances = call.get("p", call["input"])
    return _check(call, chances, 1, "apply a sigmoid, or clamp the probabilities to 0..1")


@rule("poisson")
def rates_are_not_negative(call: Call) -> Finding | None:
    return _check(call, call["input"], math.inf, "apply softplus or exp to the rates")


@rule("multinomial")
def weights_can_be_drawn_from(call: Call) -> Finding | None:
    return _check(call, call["input"], math.inf, "apply a softmax to the logits before sampling")


def _require_finite(call: Call, values: Tensor) -> None:
    if not lies_within(values, -sys.float_info.max, sys.float_info.max):
        raise NonFiniteOperand(call.name, values)


def _check(call: Call, values: Tensor, high: float, fix: str) -> Finding | None:
    if not isinstance(values, Tensor) or not values.is_floating_point():
        return None
    _require_finite(call, values)
    call.context.expect(values, Bounds(0, high, integral=False))
    if lies_within(values, 0, high):
        return None
    bad = (values < 0) | (values > high)
    origin = call.origin(values)
    worst = values[bad][values[bad].abs().argmax()].item()
    return call.finding(
        PROBABILITY_OUT_OF_RANGE,
        f"{call.name} needs values in 0..{high}, but got {worst:.9g}",
        fix,
        at=(values, bad),
        module=origin.layer,
        notes=[f"they come from {origin.op} at {origin.location}" if origin.location else None],
        depends_on_weights=origin.learned,
    )
