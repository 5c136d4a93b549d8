"""A loss, or a term of it, that is cut from the autograd graph."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from statistics import correlation

from torch import Tensor
from torch.optim import Optimizer

from lightning_debugkit import severity
from lightning_debugkit.codes import Code
from lightning_debugkit.findings import Finding, Location, text_of
from lightning_debugkit.learning.base import parameters_of
from lightning_debugkit.learning.calls import CallMonitor
from lightning_debugkit.learning.graph_cuts import COMPARISONS, Cut, GraphCuts, Term, decisive
from lightning_debugkit.probe.call import Call
from lightning_debugkit.probe.mode import Probe
from lightning_debugkit.run.graphs import reaches_parameter
from lightning_debugkit.run.run import Run
from lightning_debugkit.run.steps import Step
from lightning_debugkit.severity import Effect

NO_GRADIENT = Code(
    "no-gradient",
    detects="A loss, or a term added to it, that was computed from the model and then cut from the graph by argmax, a "
    "comparison, .item(), NumPy, no_grad or torch.tensor(...). It names the line that cut it. It is an error when "
    "backward fails because of it, or because all layers are frozen. "
    "It is a note if a term of the loss is cut by .detach() or .data, until the run turns out not to learn.",
    matters="The term changes the logged loss, but does not train the model.",
    example="loss = cross_entropy + (logits.argmax(1) != y).float().mean()",
    fix="compute it from the logits or their softmax or sigmoid, and keep hard predictions for metrics",
    searches=("element 0 of tensors does not require grad and does not have a grad_fn",),
    stops_learning=True,
)

_KEEP_TENSOR = "keep the value a tensor, and compute the term with torch operations"
_SPELLINGS_AND_FIXES = {
    "no_grad": ("torch.no_grad()", "compute it outside torch.no_grad() and inference mode"),
    "detach": (".detach()", "remove the .detach(), and use torch operations from there on"),
    "data": (".data", "remove the .data"),
    "item": (".item()", _KEEP_TENSOR),
    "float": ("float()", _KEEP_TENSOR),
    "tolist": (".tolist()", _KEEP_TENSOR),
    "numpy": (".numpy()", _KEEP_TENSOR),
    "array": (".numpy()", _KEEP_TENSOR),
    "tensor": ("torch.tensor(...)", "use the tensor as it is; join several with torch.stack"),
    "grad": ("torch.autograd.grad", "pass create_graph=True to torch.autograd.grad"),
} | {op: (f"a comparison ({op})", NO_GRADIENT.fix) for op in COMPARISONS}
_MOST_STEPS = 6


def _detached(cut: Cut, term: Term | None = None) -> Finding:
    spelling, fix = _SPELLINGS_AND_FIXES.get(cut.op, (cut.op, NO_GRADIENT.fix))
    return NO_GRADIENT.finding(
        f"{'a term of the loss' if term else 'the loss'} gives the model no gradient: {spelling} detached it",
        fix,
        location=cut.location,
        notes=[f"the term is added at {term.added_at}"] if term and term.added_at not in (None, cut.location) else [],
        op=cut.op,
    )


class NoGradientMonitor(CallMonitor):
    """Follows the first steps' tensors into the loss. A plain number that is added to it takes a few steps more."""

    title = "the loss's graph"
    order = 162

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._cuts: GraphCuts | None = None
        self._numbers: dict[tuple[Location | None, int], list[Term]] = defaultdict(list)
        self._terms: list[Term] = []
        self._detached_losses = 0
        self._loss_cut: Cut | None = None
        """Why this step's loss reaches no weight. A later backward may pass its gradient on, as GradCache does."""
        self._fatal_cut: Cut | None = None

    def begin(self, step: Step, probe: Probe) -> None:
        self._cuts = GraphCuts(self.optimized)
        probe.observation.weak_tables.append(self._cuts.flows)

    def inspect(self, call: Call) -> None:
        if self._cuts is not None and call.owner is None:
            self._cuts.record(call)
            if call.name == "backward" and isinstance(call.args[0], Tensor):  # it may have a GradScaler's scale
                self._terms += self._cuts.lost_terms(call.args[0])

    def on_loss(self, step: Step, loss: Tensor) -> None:
        if self._loss_cut is not None and reaches_parameter(loss):
            self._loss_cut = None
        if self._cuts is None:
            return
        if not loss.requires_grad:  # backward is about to fail, unless this is a copy without the GradScaler's scale
            self._fatal_cut = self._cuts.cause(loss)
        elif self._cuts.is_live(loss) or reaches_parameter(loss):
            self._terms += self._cuts.lost_terms(loss)
        elif (cut := self._cuts.cause(loss)) and loss.any():
            self._loss_cut = cut

    def after_backward(self, step: Step) -> None:
        if self._probe is None:  # a further loss of this step is computed unseen
            self._cuts = None

    def before_update(self, step: Step, optimizer: Optimizer) -> None:
        self._report_detached_loss(step)

    def on_batch_end(self, step: Step) -> None:
        self._report_detached_loss(step)
        terms = self._terms
        self._terms = []
        self._cuts = self._fatal_cut = None
        # A stop-gradient says in so many words that it wants no gradient, as in a straight-through estimator.
        is_meant = any(map(_is_stop_gradient, terms))
        numbers_on_line: Counter[Location | None] = Counter()
        for term in terms:
            cut: Cut | None = decisive(term.cuts)
            if term.number is not None:
                numbers_on_line[term.added_at] += 1
                history = self._numbers[term.added_at, numbers_on_line[term.added_at]]
                history.append(term)
                cut = _read_behind(history)
            if cut is not None:
                finding = _detached(cut, term)
                self.emit_once(severity.suspect(finding) if is_meant else finding, step)
            elif self.followed[step.stage] < _MOST_STEPS:
                self.follow_next_step()

    def explain(self, error: Exception) -> Finding | None:
        if "does not require grad and does not have a grad_fn" not in text_of(error):
            return None
        weights = list(self.run.module.parameters())
        if weights and not any(weight.requires_grad for weight in weights + parameters_of(self.run.optimizers)):
            finding = NO_GRADIENT.finding(
                f"the loss has no gradient: all {len(weights)} parameters have requires_grad=False",
                "call requires_grad_(True) on the layers to train, such as the head",
            )
        elif self._fatal_cut is not None:
            finding = _detached(self._fatal_cut)
        else:
            return None
        return self.reporter.record(finding, self.run.current_step, Effect.FATAL)

    def _report_detached_loss(self, step: Step) -> None:
        if (cut := self._loss_cut) is None:
            return
        self._loss_cut = None
        self._detached_losses += 1
        if self._detached_losses > 1:  # once, it may be a way to skip a batch
            self.emit_once(_detached(cut), step)
        else:
            self.follow_next_step()


def _is_stop_gradient(term: Term) -> bool:
    """A single number that was computed under ``no_grad`` is rather a loss that was meant to train."""
    return any(cut.op in ("detach", "data") or (cut.op == "no_grad" and not term.scalar) for cut in term.cuts)


def _read_behind(history: list[Term]) -> Cut | None:
    """The read from the model that a number was computed from, given the same term in several steps."""
    numbers = [term.number or 0 for term in history]
    if math.isclose(min(numbers), max(numbers), rel_tol=1e-5):
        return None
    last = history[-1]
    for read in reversed(last.cuts):
        values = [cut.value for term in history for cut in term.cuts if cut.location == read.location and cut.value]
        if len(values) == len(numbers) and len(set(values)) > 2 and abs(correlation(values, numbers)) > 1 - 1e-9:
            return read
    return next((read for read in reversed(last.cuts) if read.value is None or read.location == last.added_at), None)
