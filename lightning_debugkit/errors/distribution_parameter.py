"""Parameters and values that ``torch.distributions`` refuses."""

from __future__ import annotations

import math
from dataclasses import replace

from torch.distributions import Distribution, constraints

from lightning_debugkit import compat, source
from lightning_debugkit.codes import Code
from lightning_debugkit.errors.evidence import finding_for
from lightning_debugkit.errors.line import Cause, FailingLine
from lightning_debugkit.findings import Finding
from lightning_debugkit.probe.lineage import Node
from lightning_debugkit.trees import is_a

DISTRIBUTION_PARAMETER = Code(
    "distribution-parameter",
    "error",
    detects="A parameter or a value that `torch.distributions` refuses: the number, its sample, and the operation that "
    "made it, such as an `exp` that underflowed. A NaN is traced to its origin instead.",
    matters="torch prints the whole tensor, and not which element is wrong or where it came from.",
    example="Normal(mean, self.scale_head(x))  # a linear layer gives negative scales",
    fix="make the argument with an operation whose results always fit, or correct it where it is made",
    searches=("to satisfy the constraint", "to be within the support"),
)

_CHECKS = (Distribution.__init__.__code__, Distribution._validate_sample.__code__)
_SCORES = "if these are a network's raw scores, pass them as logits= in place of probs"
_POSITIVE = "make it with F.softplus(...) + 1e-6, which is above 0; if data or a huge input makes it, correct that"
_NEEDS = {
    constraints.positive: ("above 0", _POSITIVE),
    constraints.nonnegative: ("0 or more", _POSITIVE),
    constraints.unit_interval: ("in 0..1", _SCORES),
    constraints.simplex: ("probabilities that sum to 1", f"{_SCORES}; leave one choice in each row unmasked"),
    constraints.positive_definite: ("positive definite", "pass scale_tril=, with softplus on its diagonal, instead"),
    constraints.boolean: ("0 or 1", "correct it; for soft targets, use F.binary_cross_entropy_with_logits"),
}
_OUTSIDE_SUPPORT = "correct this value; if such values are valid, use a distribution that has them in its support"


def explain(line: FailingLine) -> Finding | None:
    if not line.frames or line.frames[0].f_code not in _CHECKS or "valid" not in line.frames[0].f_locals:
        return None
    check = line.frames[0].f_locals
    constraint = check.get("constraint") or check["support"]
    while isinstance(constraint, constraints.independent):
        constraint = constraint.base_constraint
    tensor = check["value"]
    with compat.unobserved():
        bad = ~check["valid"]
        if bad.shape != tensor.shape[: bad.ndim]:  # the constraint's bounds have been broadcast
            return None
        value = float(tensor.detach()[bad][0].min())
    needs, fix = _NEEDS.get(constraint, (f"within {constraint}", DISTRIBUTION_PARAMETER.fix))
    if "param" not in check and constraint is not constraints.boolean:
        fix = _OUTSIDE_SUPPORT
    owners = map(source.owner_of, line.frames)  # a Beta is built on a Dirichlet
    kinds = dict.fromkeys(type(owner).__name__ for owner in owners if is_a(owner, Distribution))
    message = f"the {check.get('param', 'value')} of {' in '.join(kinds)} must be {needs}"
    if math.isnan(value):
        message += ", and holds NaN"
        fix = "find where the NaN comes from: check the inputs, and lower the learning rate if the loss was rising"
    elif bad.shape == tensor.shape:
        message += f", and has the value {value:.6g}"

    observation = line.trail and line.trail.observation
    origin = observation.lineage.node(tensor) if observation else Node()
    underflow = value == 0 and fix == _POSITIVE
    finding = finding_for(DISTRIBUTION_PARAMETER, line, Cause(fix, location=origin.location if underflow else None))
    finding.evidence["underflow"] = underflow
    rows = observation.rows(tensor, bad) if observation else None
    return replace(finding, message=message, module=origin.layer or finding.module, rows=rows)
