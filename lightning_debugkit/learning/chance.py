"""What a step's calls tell of its loss: whether it has to fall, what a constant guess would get, and dead layers."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor
from torch.nn.functional import cosine_similarity

from lightning_debugkit.findings import Location
from lightning_debugkit.learning.calls import BINARY_LOSSES, CLASS_LOSSES, LOSSES, is_target, operands
from lightning_debugkit.probe.call import Call

_COMPARISONS = ("sub", "gather", "getitem")
_RELUS = ("relu", "relu6")
_LAYERS = ("linear", "conv1d", "conv2d", "conv3d", "matmul", "add", "layer_norm", "gelu", "silu", "tanh", "sigmoid")
OPERATIONS = (*LOSSES, *_COMPARISONS, *_RELUS, *_LAYERS, "dropout")
_LONG_TAIL = 25
"""Targets have a long tail if one of them is 5 standard deviations from the mean."""


class Term(NamedTuple):
    """A loss that compares the model's output with a target from the batch."""

    name: str
    location: Location | None
    value: float
    chance: float | None = None
    """The loss of a constant guess: ln C, or an estimate from this batch's targets."""
    classes: int | None = None
    rows: int = 0
    """The targets behind an estimate."""
    farthest: float = 0
    """The largest squared distance of one of them from their mean."""
    correlation: float = 0
    """That of the outputs with those targets."""
    mean: Term | None = None
    """For a sum over the labels, the term that it is once the step has divided it by their number."""


@dataclass
class FollowedStep:
    """The loss of one training step, the terms in it, and on request what its layers put out."""

    shuffled: bool
    measures_layers: bool
    loss: float = math.nan
    constant_from: str | None = None
    """The first layer from which on all samples give the same output."""
    dead: tuple[float, str] | None = None
    """The largest share of dead units in a ReLU, and the layer before that."""
    ends_in_relu: str | None = None
    """The last layer, if its output goes through a ReLU into a loss."""
    drops_all: bool = False
    """Whether a dropout has a probability of 1."""
    _from_torch: list[Term] = field(default_factory=list)
    _by_hand: Term | None = None

    @property
    def terms(self) -> list[Term]:
        by_hand = self._by_hand
        if not self._from_torch and by_hand and math.isclose(abs(self.loss), by_hand.value, rel_tol=1e-3):
            return [by_hand]
        is_divided = self.loss < sum(term.value for term in self._from_torch) / 2
        return [term.mean if is_divided and term.mean else term for term in self._from_torch]

    @property
    def total(self) -> float:
        return sum(term.value for term in self.terms)

    @property
    def classifies(self) -> bool:
        return all(term.classes for term in self.terms)

    @property
    def is_supervised(self) -> bool:
        """Whether its terms make up the loss. In reinforcement learning one may dwarf the rest, and need not fall."""
        tolerance = 0.1 if self.shuffled or self.classifies else 1e-6
        return bool(self.terms) and math.isclose(self.loss, self.total, rel_tol=tolerance)

    @property
    def is_negated(self) -> bool:
        return len(self.terms) == 1 and math.isclose(self.loss, -self.total, rel_tol=0.02)

    def is_divided_by(self, batches: int) -> bool:
        return math.isclose(batches * self.loss, self.total, rel_tol=0.25)

    def record(self, call: Call) -> None:
        if not isinstance(call.result, Tensor) or not call.result.is_floating_point():
            return
        if call.name in LOSSES:
            if call.result.requires_grad and len(self._from_torch) < 8 and is_target(call, call[1]):
                self._from_torch.append(_torch_loss(call))
                if (origin := call.origin(call[0])).op in _RELUS:
                    self.ends_in_relu = origin.layer
        elif call.name == "dropout":
            self.drops_all |= call.get("p") == 1 and bool(call.get("training"))
        elif call.name in _COMPARISONS:
            self._by_hand = _loss_by_hand(call) or self._by_hand
        elif self.measures_layers:
            self._measure_layer(call)

    def _measure_layer(self, call: Call) -> None:
        output = call.result.detach()
        origins = sorted(map(call.origin, operands(call)), key=lambda origin: not origin.weights)
        layer = next((origin.layer for origin in origins if origin.layer), None)
        has_samples = output.ndim > 1 and 4 <= len(output) == call.context.batch_size
        if layer is None or not has_samples or not any(origin.fields for origin in origins):
            return
        corner = output[(slice(32), slice(1024), *[slice(8)] * (output.ndim - 2))].float()
        is_constant = corner.std(0).mean() <= 1e-4 * corner.abs().mean()
        self.constant_from = (self.constant_from or layer) if is_constant else None
        if call.name in _RELUS and (output.ndim == 2 or not output.any()):
            share = (corner.amax(0) <= 0).float().mean().item()
            if share >= 0.9 and (self.dead is None or share > self.dead[0]):
                self.dead = share, layer


def _torch_loss(call: Call) -> Term:
    scores = call[0]
    target = call[1].detach()
    term = Term(call.name, call.location(), call.result.detach().float().mean().item())
    weighted = call.get("weight") is not None or call.get("pos_weight") is not None
    is_sum = call.get("reduction") == "sum"
    if call.name in CLASS_LOSSES and scores.ndim > 1 and not (weighted and (is_sum or target.is_floating_point())):
        classes = scores.shape[1]
        mean = term._replace(chance=math.log(classes), classes=classes)
        if not is_sum:
            return mean
        # Hugging Face's language models add the tokens' losses up, and then divide.
        labels = scores.numel() // classes - int((target == call["ignore_index"]).sum())
        return term._replace(mean=mean._replace(value=term.value / max(1, labels)))
    if weighted or is_sum or not target.ndim:
        return term
    if call.name in BINARY_LOSSES and 0.1 < (share := target.float().mean().item()) < 0.9:
        entropy = -share * math.log(share) - (1 - share) * math.log(1 - share)
        return _with_estimate(term, scores, target)._replace(chance=entropy, farthest=0, rows=len(target))
    if call.name == "mse_loss" and scores.shape == target.shape:
        return _with_estimate(term, scores, target)
    return term


def _loss_by_hand(call: Call) -> Term | None:
    """The mean squared error or the cross entropy that this comparison with the batch would make."""
    tensors = operands(call)
    if len(tensors) < 2 or not call.result.requires_grad or not call.result.ndim:
        return None
    first = tensors[0]
    target = tensors[-1] if first.requires_grad else first
    result = call.result.detach().float()
    if not is_target(call, target):
        return None
    if call.name == "sub" and first.shape == tensors[-1].shape:
        term = Term("mse_loss", call.location(), result.square().mean().item())
        return _with_estimate(term, first if first.requires_grad else tensors[-1], target)
    if call.name != "sub" and call.origin(first).op == "log_softmax":
        classes = first.shape[-1]
        return Term("cross_entropy", call.location(), -result.mean().item(), math.log(classes), classes)
    return None


def _with_estimate(term: Term, output: Tensor, target: Tensor) -> Term:
    """The term with the variance of this batch's targets as the loss of a constant guess."""
    if len(target) < 4:
        return term
    outputs, targets = (item.detach().float().reshape(len(item), -1) for item in (output, target))
    outputs = outputs - outputs.mean(0)
    targets = targets - targets.mean(0)
    return term._replace(
        chance=targets.var(0).mean().item(),
        rows=len(targets),
        farthest=targets.square().mean(1).max().item(),
        correlation=cosine_similarity(outputs.flatten(), targets.flatten(), dim=0).item(),
    )


class Chance(NamedTuple):
    """The loss of a constant guess."""

    value: float
    text: str
    exact: bool
    """Otherwise it is estimated from the targets of the followed steps."""
    share: float = 0
    """For an estimate from enough shuffled targets, the loss on those same targets as a share of it."""
    is_beaten: bool = False
    """Whether that loss is lower, and the outputs follow the targets beyond doubt. Noisy data allows little more."""


def chance_of(steps: list[FollowedStep]) -> Chance | None:
    known = [step for step in steps if step.is_supervised and all(term.chance for term in step.terms)]
    if not known or 2 * len(known) < len(steps):
        return None
    terms = [term for step in known for term in step.terms]
    value = sum(term.chance or 0 for term in terms) / len(known)
    if all(step.classifies for step in known):
        logarithms = " + ".join(f"ln {term.classes}" for term in known[0].terms)
        return Chance(value, f"{logarithms} = {value:.3g}", exact=True)
    what = "the targets' variance" if terms[0].name == "mse_loss" else "the labels' entropy"
    chance = Chance(value, f"{what} is about {value:.2g}", exact=False)
    if sum(term.rows for term in terms) < 64 or not all(step.shuffled for step in known):
        return chance
    if any(term.farthest > _LONG_TAIL * value for term in terms):  # then a few samples decide the loss
        return chance
    share = sum(step.total for step in known) / len(known) / value
    standard_errors = sum(term.correlation * math.sqrt(term.rows) for term in terms) / math.sqrt(len(terms))
    return chance._replace(share=share, is_beaten=share < 1 and standard_errors > 2.5)
