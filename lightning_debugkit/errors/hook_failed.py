"""Errors that Lightning or an optimizer raises about a hook, where the hook's own line shows nothing."""

from __future__ import annotations

import inspect
import re
from collections.abc import Iterable

from torch import Tensor, nn

from lightning_debugkit import conventions, source
from lightning_debugkit.codes import Code
from lightning_debugkit.errors import syntax
from lightning_debugkit.errors.evidence import NOT_TRIED, finding_for
from lightning_debugkit.errors.line import Cause, FailingLine
from lightning_debugkit.errors.values import members
from lightning_debugkit.findings import Finding
from lightning_debugkit.run import exceptions
from lightning_debugkit.run.events import Monitor
from lightning_debugkit.run.run import Run
from lightning_debugkit.trees import attributes

HOOK_FAILED = Code(
    "hook-failed",
    "error",
    detects="An error outside the step, with the values on its line and where they came from. Also a hook with other "
    "arguments than Lightning passes, or one whose result Lightning rejects.",
    matters="The error names a symptom, often with none of your lines in its traceback.",
    example="def on_train_epoch_end(self, outputs): ...",
    fix="change the values that the finding lists, or the line, so that they meet what the error asks for",
    searches=("missing 1 required positional argument: 'outputs'", "optimizer got an empty parameter list"),
)

_WRONG_CALL = re.compile(r"(\S+)\(\) (missing \d+ required|takes .*positional|got an unexpected keyword)")
_OPTIMIZERS = (
    "return an optimizer; or two lists, [optimizer], [scheduler]; or {'optimizer': optimizer, 'lr_scheduler': "
    "scheduler}, with 'monitor': the logged key for ReduceLROnPlateau. Several optimizers need manual optimization"
)


class HookFailedMonitor(Monitor):
    """Explains these errors before a step is rerun for them. It does nothing until the run has failed."""

    title = "errors in hooks"
    section = "environment"
    order = 290

    def explain(self, error: Exception) -> Finding | None:
        run = self.run
        if (line := line_of(run, error)) is None:
            return None
        owners = [run.module, run.datamodule, *run.callbacks]
        finding = _other_arguments(line, owners) or _rejected_result(line, run.module)
        return self.reporter.record(finding, run.current_step) if finding else None


def line_of(run: Run, error: Exception) -> FailingLine | None:
    """The line that has raised, unless the error is that of a device or a loader, whose line says nothing."""
    from_device = run.health.error is not None or any(map(exceptions.may_be_late, exceptions.chain(error)))
    modules = (str(frame.f_globals.get("__name__")) for frame, _ in source.frames_of(error))
    from_loader = exceptions.is_about_workers(error) or any(
        name.startswith("torch.utils.data._utils") for name in modules
    )
    if from_device or from_loader or exceptions.is_out_of_memory(error):
        return None
    return FailingLine(error, run.config.show_samples)


def _other_arguments(line: FailingLine, owners: Iterable[object]) -> Finding | None:
    """An override that Lightning could not call, or whose arguments have pushed the closure out of its place."""
    called = _WRONG_CALL.match(line.text)
    by_framework = all(source.kind_of(frame) == source.FRAMEWORK for frame in line.frames[:1])
    if not (by_framework and (called or "closure hasn't been executed" in line.text)):
        return None
    name = called[1].rpartition(".")[2] if called else "optimizer_step"
    for owner in owners:
        versions = [vars(kind)[name] for kind in type(owner).__mro__ if inspect.isfunction(vars(kind).get(name))]
        if len(versions) < 2 or versions[-1].__module__.partition(".")[0] not in conventions.LIGHTNING_PACKAGES:
            continue
        own = inspect.unwrap(versions[0])
        taken = inspect.signature(own).parameters
        passed = inspect.signature(versions[-1]).parameters
        if own.__qualname__ == called[1] if called else len(taken) > len(passed):
            message = f"{name} takes ({', '.join(taken)}), which is not what Lightning passes to it"
            fix = _declaration(name, [str(item.replace(annotation=item.empty)) for item in passed.values()])
            return HOOK_FAILED.finding(message, fix + NOT_TRIED, location=syntax.start_of(own.__code__))
    return None


def _declaration(name: str, passed: list[str]) -> str:
    if name.endswith("_step") and "*args" in passed:
        more = "" if name == "training_step" else ", dataloader_idx=0"
        return f"declare it as `def {name}(self, batch, batch_idx{more})`, and take the batch apart inside"
    fix = f"declare it as `def {name}({', '.join(passed)})`"
    if name.endswith("_epoch_end"):
        fix += "; for the steps' outputs, append them to a list on self in the step, and clear it here"
    return fix


def _rejected_result(line: FailingLine, module: nn.Module) -> Finding | None:
    """What ``configure_optimizers`` or a loader's hook has returned, or what was logged, from Lightning's frames."""
    for frame in line.frames if line.location is None else ():
        variables = frame.f_locals
        if "optim_conf" in variables:
            hook = inspect.getattr_static(module, "configure_optimizers", None)
            value = variables["optim_conf"]
            fix = _OPTIMIZERS
        elif frame.f_code.co_name == "_check_dataloader_iterable":
            held = attributes(variables.get("source"))
            hook = inspect.getattr_static(held.get("instance"), str(held.get("name")), None)
            value = variables.get("dataloader")
            fix = "return a DataLoader, or a list of them"
        elif frame.f_code.co_name == "convert_tensors_to_scalars" and members(variables.get("data")):
            return _logged_several(line, variables.get("data"))
        elif "forked_name" in variables:  # on its way to the progress bar
            return _logged_several(line, {variables["forked_name"]: variables.get("value")})
        else:
            continue
        if inspect.isfunction(hook) and source.is_user_code(hook):
            cause = Cause(fix, f"{hook.__name__} returned {line.describe(value)}", syntax.end_of(hook.__code__))
            return finding_for(HOOK_FAILED, line, cause)
    return None


def _logged_several(line: FailingLine, logged: object) -> Finding | None:
    for key, value in members(logged).items():
        if isinstance(value, Tensor) and value.numel() != 1:
            message = f"the value that is logged as {key!r} is {line.describe(value)}, and no single number"
            fix = "log one number for each key: give a metric an average, or log each class under a key of its own"
            return HOOK_FAILED.finding(message, fix + NOT_TRIED)
    return None
