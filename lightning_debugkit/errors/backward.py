"""Errors of autograd: a tensor that was overwritten, and a graph that was already freed."""

from __future__ import annotations

import re
from dataclasses import replace

import torch

from lightning_debugkit import compat, source
from lightning_debugkit.codes import Code
from lightning_debugkit.errors import syntax
from lightning_debugkit.errors.autograd_log import AutogradLog, operations
from lightning_debugkit.errors.evidence import NOT_TRIED, finding_for
from lightning_debugkit.errors.line import Cause, FailingLine, Operand
from lightning_debugkit.findings import Finding, listed
from lightning_debugkit.probe.lineage import tensors_in
from lightning_debugkit.probe.observation import Observation
from lightning_debugkit.rerun.target import RerunTarget
from lightning_debugkit.run.graphs import GraphNode, nodes_behind
from lightning_debugkit.run.steps import Step
from lightning_debugkit.trees import attributes, path_name

INPLACE_MODIFICATION = Code(
    "inplace-modification",
    "error",
    detects="A tensor that backward needs and that was overwritten: the forward line, the layer with `inplace=True` "
    "or the optimizer step that overwrote it. Also an in-place edit that torch refuses.",
    matters="The error comes from backward, and even anomaly mode shows only the line that needed the tensor.",
    example="out = torch.relu(x); out += shortcut",
    fix="look between that operation and backward for +=, x[i] = ..., a method that ends in _, inplace=True or an "
    "optimizer's step; torch.autograd.set_detect_anomaly(True) shows the line that needs the tensor",
    searches=(
        "one of the variables needed for gradient computation has been modified by an inplace operation",
        "a leaf Variable that requires grad is being used in an in-place operation",
    ),
)
BACKWARD_TWICE = Code(
    "backward-twice",
    "error",
    detects="A backward over a graph that was already freed: the variable, attribute or batch field that carried the "
    "graph from one step into the next, or the two backward calls of one step that share it.",
    matters="torch suggests retain_graph=True, which mostly leads to an in-place error or to growing memory.",
    example="out, self.hidden = self.rnn(x, self.hidden)  # never detached",
    fix="detach the result that a later step or a second loss uses again, as a GAN's fake for the discriminator's "
    "loss, or compute it anew for each backward; torch.autograd.set_detect_anomaly(True) shows the line that made it",
    searches=("Trying to backward through the graph a second time",),
)

_OVERWRITTEN = "has been modified by an inplace operation"
_FREED = "backward through the graph a second time"
_REFUSED_EDIT = re.compile(r"leaf Variable that requires grad is being used in an in-place|being modified inplace")
_ROOTS = {torch.autograd.backward.__code__: "tensors", torch.autograd.grad.__code__: "outputs"}
_STALE_WEIGHTS = ", and the optimizer has since changed the weights in that graph"


def from_line(line: FailingLine) -> Finding | None:
    """What the traceback alone shows."""
    if _REFUSED_EDIT.search(line.text):
        fix = "edit a .clone() of the tensor; a parameter may be changed under `with torch.no_grad():`"
        return finding_for(INPLACE_MODIFICATION, line, Cause(fix))
    if _FREED not in line.text and _OVERWRITTEN not in line.text:
        return None
    code = BACKWARD_TWICE if _FREED in line.text else INPLACE_MODIFICATION
    if finding := _carried_by_loop(code, line):
        return finding
    fix = code.fix
    if re.search(r"output 0 of (AsStrided|T)(Backward0)?,", line.text):
        fix = f"if it is a layer's weight, compute this loss after any optimizer step that changes it; otherwise {fix}"
    return code.finding(line.privacy.headline().partition(". ")[0], fix + NOT_TRIED, location=line.location)


def _carried_by_loop(code: Code, line: FailingLine) -> Finding | None:
    """The variables that bring a graph from an earlier pass of the user's loop to this backward."""
    graph = operations(_failed_graph(line.error))
    for call in line.calls:
        variables = [Operand(call.code.part(name), call.values) for name in syntax.from_earlier_pass(call.code)]
        if carried := [item for item in variables if _feeds(item.value, graph)]:
            message = f"{listed(carried)} brings a graph into each pass of the loop from before that pass"
            fix = "compute it anew in each pass; or, if it is a state or a constant, .detach() it before this line"
            if code is BACKWARD_TWICE or "retain_graph" in str(call.code):
                return code.finding(message, fix + NOT_TRIED, location=carried[0].code.location)
    return None


def _feeds(value: object, graph: set[GraphNode]) -> bool:
    """Whether a value shares a part of a loss's graph, and is not made of that loss, as a running total is."""
    own = operations(set(nodes_behind(tensors_in(value))))
    return bool(own & graph) and not own > graph


def _failed_graph(error: BaseException | None) -> set[GraphNode]:
    """The graph of the backward that has raised."""
    for frame, _ in source.frames_of(error) if error else ():
        if frame.f_code in _ROOTS:
            return set(nodes_behind(tensors_in(frame.f_locals[_ROOTS[frame.f_code]])))
    return set()


def from_rerun(target: RerunTarget, step: Step, error: str) -> Finding | None:
    """The forward line behind one of these errors. ``error`` is its first line."""
    if _FREED not in error and _OVERWRITTEN not in error:
        return None
    log = AutogradLog(target, step)
    if log.observation is None:
        return None
    finding = _second_backward(log, target) if _FREED in error else _overwritten(log, log.observation, error)
    if finding is None and (finding := _old_graph(log, log.observation)) and _OVERWRITTEN in error:
        fix = f"{finding.fix}; retain_graph=True is then not needed"
        finding = replace(finding, code=INPLACE_MODIFICATION.name, message=finding.message + _STALE_WEIGHTS, fix=fix)
    return finding and replace(finding, fix=finding.fix + NOT_TRIED)


def _overwritten(log: AutogradLog, observation: Observation, error: str) -> Finding | None:
    needed = (item for item in log.overwritten if item.needed and f"{list(item.tensor.shape)}]" in error)
    if (saved := next(needed, None)) is None:
        return None
    layer = saved.written_in
    fix = (
        "make a new tensor: `x = x + y` for `x += y`, no method that ends in _, no inplace=True; or edit a .clone(). "
        "A parameter may be changed before the forward pass, or after backward"
    )
    if saved.by_optimizer:
        fix = "run the forward pass that uses it after this optimizer step, and compute the later loss from that"
    elif layer and attributes(observation.inventory.layers[layer]).get("inplace") is True:
        fix = f"build {layer} with inplace=False"
    message = f"this line overwrites a tensor of shape {tuple(saved.tensor.shape)}, which backward still needs"
    notes = [f"it was saved for backward at {saved.location}"]
    return INPLACE_MODIFICATION.finding(message, fix, location=saved.written_at, module=layer, notes=notes)


def _second_backward(log: AutogradLog, target: RerunTarget) -> Finding | None:
    """Two backward calls within the step that share a graph."""
    graph = _failed_graph(log.error)
    first = next((call for call in log.backwards if operations(call.nodes & graph)), None)
    if first is None or log.error is None:
        return None
    second = source.user_line(source.frames_of(log.error))
    own = first.nodes - graph
    joint = next((use for use in log.uses if use.operand in first.nodes & graph and use.result in own), None)
    location = first.location
    fix = "add the losses up for one backward; after an optimizer's step, run the forward pass again"
    if first.is_grad:
        fix = "pass create_graph=True; retain_graph=True is enough if its result is not part of a loss"
    elif target.automatic and second is None:
        fix = "remove this call, with any step() and zero_grad(): the loop calls backward on the returned loss"
    elif second == first.location:
        fix = "a state that goes from one pass of the loop to the next needs .detach(); compute all else in each pass"
    elif joint and joint.name:
        fix = (
            f"if this loss, as a discriminator's, is not to train what made `{joint.name}`, .detach() it here; or {fix}"
        )
        location = joint.location
    notes = [f"the backward calls are at {first.location} and {second}"] if second else []
    message = "two backward calls of the step share a graph, and the first frees it"
    return BACKWARD_TWICE.finding(message, fix, location=location, notes=notes)


def _old_graph(log: AutogradLog, observation: Observation) -> Finding | None:
    """A graph from before the step, which the module, a global or the batch has brought in."""
    reached = _failed_graph(log.error).union(nodes_behind(tensors_in(observation.loss)))
    reached.update(*(backward.nodes for backward in log.backwards))
    old = {node for node in operations(reached) if node in log.carried or compat.node_number(node) < log.first_number}
    if use := next((use for use in log.uses if use.operand in old), None):
        held = log.carried.get(use.operand, "").partition("[")[0]
        what = f"self.{held}" if held else use.name or "a tensor on this line"
        fix = "detach it after each backward, if it is a state or a constant; if it is trained, compute it in each step"
        message = f"{what} brings a graph into the step from before it"
        return BACKWARD_TWICE.finding(message, fix, location=use.location)
    for path, tensor in observation.leaves if observation.step.sources else ():
        if any(getattr(node, "variable", None) is tensor for node in reached):
            message = f"{path_name(path)} comes out of the dataset with a graph, which an earlier step has freed"
            fix = "call .detach() on the tensors before they go into the dataset, or make them under torch.no_grad()"
            return BACKWARD_TWICE.finding(message, fix, field=path_name(path))
    return None
