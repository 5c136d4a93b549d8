"""An exception in a step that no rule explains: its evidence, from reruns of the step or from the traceback alone."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from types import TracebackType

import torch
from torch import Tensor

from lightning_debugkit import source
from lightning_debugkit.codes import Code, all_codes
from lightning_debugkit.errors import backward, causes, dataset_bug, distribution_parameter, edits, hook_failed, syntax
from lightning_debugkit.errors.descriptions import describe
from lightning_debugkit.errors.evidence import finding_for, notes_for
from lightning_debugkit.errors.line import Cause, FailingLine
from lightning_debugkit.errors.reruns import Reruns
from lightning_debugkit.errors.values import members
from lightning_debugkit.findings import Finding
from lightning_debugkit.probe.lineage import Node
from lightning_debugkit.probe.observation import Observation
from lightning_debugkit.rerun.explanation import Explanation
from lightning_debugkit.rerun.rerun import Outcome
from lightning_debugkit.rerun.target import RerunTarget
from lightning_debugkit.run.events import Monitor
from lightning_debugkit.run.steps import Step
from lightning_debugkit.trees import is_a, map_tensors

STEP_FAILED = Code(
    "step-failed",
    "error",
    detects="An error in a step that no rule explains, with the values on its line, where they came from, and the "
    "fixes that made a rerun of the step work. One that adds nothing to the exception is only in the report.",
    matters="A traceback does not say which batch it was, or what the operands looked like.",
    example="nn.Linear(64, 10)(torch.randn(8, 32))",
    fix="change the values that the finding lists, or the line, so that they meet what the error asks for",
    searches=("mat1 and mat2 shapes cannot be multiplied", "an illegal memory access was encountered"),
)
_ABOUT_FORM = ("target-shape", "target-dtype")
"""A rule sees that two operands do not fit. Which of them is wrong shows only in where each came from."""


@dataclass(frozen=True)
class Setting:
    """What the explanation needs to know besides the step. A capsule keeps it, so that a replay says the same."""

    batch_size: int | None = None
    """That of the loader."""
    sample_line: str | None = None
    """Where the dataset returns a sample."""
    show_samples: bool = False
    try_fixes: bool = True

    @classmethod
    def of(cls, step: Step, *, show_samples: bool = False, try_fixes: bool = True) -> Setting:
        if len(step.sources) != 1 or (loader := step.sources[0].loader) is None:
            return cls(None, None, show_samples, try_fixes)
        method = dataset_bug.method_of(loader.dataset)
        returned = method and syntax.returned(method)
        sample_line = f"`return {returned}` at {returned.location}" if returned else None
        return cls(loader.batch_size, sample_line, show_samples, try_fixes)


class TracebackMonitor(Monitor):
    """Explains from its traceback an error that nothing else has explained. Until then it does nothing."""

    title = "other errors"
    section = "environment"
    order = 400

    def explain(self, error: Exception) -> Finding | None:
        line = hook_failed.line_of(self.run, error)
        if line is None or line.location is None:
            return None
        step = self.run.current_step or self.run.next_step
        in_hook = line.in_lightning and not (step and step.in_rerunnable_code)
        finding = _from_line(hook_failed.HOOK_FAILED if in_hook else STEP_FAILED, line)
        return None if finding.repeats_error else self.reporter.record(finding, self.run.current_step)


def from_traceback(error: BaseException, show_samples: bool = False) -> Finding:
    return _from_line(STEP_FAILED, FailingLine(error, show_samples))


def with_values(
    finding: Finding, error: Exception | None, target: RerunTarget | None, step: Step, show_samples: bool
) -> Finding:
    """A rule's finding with the values of its line: from a rerun of the target, or else from the error's traceback."""
    if finding.code not in _ABOUT_FORM:
        return finding
    line = FailingLine(error, show_samples) if error else None
    if target is not None and step.batch is not None:
        reruns = Reruns(replace(target, ignored=target.ignored.union(_ABOUT_FORM)), step, try_fixes=False)
        if reruns.error and source.user_line(source.frames_of(reruns.error)) == finding.location:
            line = FailingLine(reruns.error, show_samples, reruns.trail)
    if line is None or line.location != finding.location:  # as when only backward fails
        return finding
    notes = [note for note in notes_for(line) if note not in finding.notes]
    return replace(finding, notes=[*finding.notes, *notes])


def _from_line(code: Code, line: FailingLine) -> Finding:
    return _with_own_code(line) or finding_for(code, line, causes.find(line))


def _with_own_code(line: FailingLine) -> Finding | None:
    return distribution_parameter.explain(line) or backward.from_line(line)


def from_reruns(target: RerunTarget, step: Step, error: str, outcome: Outcome, setting: Setting) -> Explanation:
    """The cause of an error in a step. ``error`` is its type and first line, and ``outcome`` that of a first rerun."""
    finding = backward.from_rerun(target, step, error)
    if finding is None and outcome.finding:
        finding = with_values(outcome.finding, None, target, step, setting.show_samples)
    again = outcome.error
    if finding is None and again and outcome.probe and type(again).__name__ == error.partition(":")[0]:
        if "does not have a grad_fn" in error:
            finding = _constant_loss(outcome.probe.observation)
        finding = finding or _reproduced(target, step, again, setting)
    elif finding is None and outcome.clean and step.training and not target.left_out:
        finding = _rejected_result(target, step, error, setting)
    explanation = Explanation(finding, 0 if finding else None, error=again)
    if finding is None:
        explanation.hindered_by(outcome)
    return explanation


def _constant_loss(observation: Observation) -> Finding | None:
    origin = Node() if observation.loss is None else observation.lineage.node(observation.loss)
    if origin.learned or origin.location is None:
        return None
    return all_codes()["no-gradient"].finding(
        "the loss of this batch is not a tensor that the model has computed, so backward has nothing to do",
        "to skip a batch, leave out its backward (a step may return None), or under DDP use the model's "
        "output.sum() * 0. If the value comes from the model, keep it a tensor all the way",
        severity="error",
        location=origin.location,
    )


def _reproduced(target: RerunTarget, step: Step, error: Exception, setting: Setting) -> Finding:
    reruns = Reruns(target, step, try_fixes=setting.try_fixes)
    if reruns.error is None or type(reruns.error) is not type(error):
        return from_traceback(error, setting.show_samples)
    line = FailingLine(reruns.error, setting.show_samples, reruns.trail)
    return _with_own_code(line) or _with_batch(line, _cause(line, reruns, setting), step, setting)


def _cause(line: FailingLine, reruns: Reruns, setting: Setting) -> Cause | None:
    if cause := _without_loader(reruns, setting):
        return cause
    if cause := _last_batch(line, reruns, setting):
        return reruns.with_tried_fix(line, cause, edits.batch_for_size(line))
    cause = causes.find(line)
    if cause and "derivative for" in line.text:  # backward raises it, with no frame of the line to change
        return replace(cause, location=reruns.forward_line())
    if cause and cause.is_certain:
        return cause
    return reruns.with_tried_fix(line, cause, [cause.edit] if cause and cause.edit else edits.candidates(line))


def _with_batch(line: FailingLine, cause: Cause | None, step: Step, setting: Setting) -> Finding:
    """The finding, with notes on the whole batch."""
    finding = finding_for(STEP_FAILED, line, cause)
    size = line.batch_size
    if finding.repeats_error or step.batch is None:
        return finding
    note = f"batch: {describe(step.batch, line.privacy, brief=is_a(step.batch, Tensor))}"
    if size and setting.batch_size and size < setting.batch_size:
        note += f"; a last batch of {size} in place of {setting.batch_size}"
    if len(step.sources) > 1:
        note += f"; one batch from each of {len(step.sources)} loaders"
    if note not in finding.notes:
        finding.notes.append(note)
    if setting.sample_line:
        finding.notes.append(f"the samples are from {setting.sample_line}")
    return finding


def _without_loader(reruns: Reruns, setting: Setting) -> Cause | None:
    """A dataset in the place of its loader."""
    if setting.batch_size or any(part.indices for part in reruns.step.sources):
        return None
    if not reruns.runs_on(map_tensors(reruns.step.batch, lambda tensor: torch.stack([tensor, tensor]))):
        return None
    fix = "wrap the dataset in a loader: DataLoader(dataset, batch_size=32)"
    return Cause(fix, "the step gets single samples, and runs once they have a batch dimension")


def _last_batch(line: FailingLine, reruns: Reruns, setting: Setting) -> Cause | None:
    """An error that the same samples do not give once they are repeated to fill the batch."""
    step = reruns.step
    size = line.batch_size
    full = setting.batch_size
    if not (size and full and size < full):
        return None
    rows = torch.arange(full) % size
    if not reruns.runs_on(map_tensors(step.batch, lambda part: part[rows] if part.shape[:1] == (size,) else part)):
        return None
    fix = (
        f"take the batch size from the input, as x.size(0), where the code has a fixed {full}, and give any squeeze() "
        "its dimension; in training, drop_last=True leaves this batch out"
    )
    return Cause(fix, f"this is a last batch of {size}: the step runs when its samples are repeated to {full}")


def _rejected_result(target: RerunTarget, step: Step, error: str, setting: Setting) -> Finding | None:
    """The finding for what a training step returns, if the loop cannot take that."""
    reruns = Reruns(target, step, try_fixes=False)
    if reruns.error or reruns.trail.last_return is None:
        return None
    frame, value = reruns.trail.last_return
    at_return = TypeError().with_traceback(TracebackType(None, frame, frame.f_lasti, frame.f_lineno))
    line = FailingLine(at_return, setting.show_samples, reruns.trail)
    loss = members(value).get("loss") if is_a(value, Mapping) else value
    if is_a(loss, Tensor) and "scalar outputs" in error:
        fix = "reduce the loss to one number with .mean(), or build it with reduction='mean'"
    elif line.in_lightning and target.automatic and value is not None and not is_a(loss, Tensor):
        losses = [key for key, item in members(value).items() if is_a(item, Tensor) and item.numel() == 1]
        which = f"alone (it may be the member [{losses[0]!r}])" if losses else "as a tensor, without .item()"
        fix = f"return the loss {which}, or a dict that has it under the key 'loss'"
    else:
        return None
    finding = _with_batch(line, Cause(fix), step, setting)
    return replace(finding, message=f"{frame.f_code.co_name} returns {line.describe(value)}, and no single loss")
