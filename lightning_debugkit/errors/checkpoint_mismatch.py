"""Checkpoints that do not fit the model."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace
from itertools import product

from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_debugkit import source
from lightning_debugkit.codes import Code
from lightning_debugkit.findings import Finding, listed
from lightning_debugkit.run.events import Monitor
from lightning_debugkit.run.inventory import output_width

CHECKPOINT_MISMATCH = Code(
    "checkpoint-mismatch",
    "error",
    detects="A checkpoint that does not fit the model: only the head differs, the keys have another prefix "
    "(`module.`, `_orig_mod.`), the weights are under a key, layers are missing or of another size, or the optimizer "
    "has other parameters. Outside a watched run, `debugkit run` gives it.",
    matters="torch lists every key. The usual answer, strict=False, loads nothing if the prefix differs.",
    example='trainer.fit(Model(classes=2), ckpt_path="100-classes.ckpt")',
    fix="build the model with the code and the arguments that the checkpoint was trained with",
    searches=(
        "Error(s) in loading state_dict",
        "Missing key(s) in state_dict",
        "size mismatch for",
        "loaded state dict contains a parameter group that doesn't match the size of optimizer's group",
    ),
)

_WEIGHTS_KEYS = ("state_dict", "model_state_dict", "model", "model_state", "net", "weights")

Shapes = dict[str, tuple[int, ...]]


class CheckpointMismatchMonitor(Monitor):
    """Explains an error from loading weights. It does nothing until the run has failed."""

    title = "checkpoints"
    section = "environment"
    order = 60

    def explain(self, error: Exception) -> Finding | None:
        finding = refused_checkpoint(error)
        return self.reporter.record(finding) if finding else None


def refused_checkpoint(error: BaseException) -> Finding | None:
    """The finding for an error from loading a checkpoint."""
    frames = [frame for frame, _ in source.frames_of(error)]
    variables = frames[0].f_locals if frames and frames[0].f_code.co_name == "load_state_dict" else {}
    owner = variables.get("self")
    saved = variables.get("state_dict")
    load = "load the weights with model.load_state_dict"
    if any("checkpoint_connector" in frame.f_code.co_filename for frame in frames):
        load = f"leave out ckpt_path, and {load}"
    finding = None
    if isinstance(error, KeyError) and "pytorch-lightning_version" in error.args[:1]:
        message = "this file was not saved by a Lightning Trainer: it lacks the keys of its checkpoints"
        finding = CHECKPOINT_MISMATCH.finding(message, f"if it holds the model's state_dict, {load}")
    elif isinstance(owner, nn.Module) and isinstance(saved, Mapping) and isinstance(error, RuntimeError):
        finding = _other_weights(owner, saved, load)
    elif isinstance(owner, Optimizer) and isinstance(saved, Mapping) and isinstance(error, ValueError):
        message = "the saved optimizer has other groups of parameters than this one"
        fix = f"to resume, give the optimizer the same parameters as then; to start a new optimizer, {load}"
        finding = CHECKPOINT_MISMATCH.finding(message, fix)
    if finding is None:
        return None
    location = source.user_line(source.frames_of(error)) or source.users_call()
    return replace(finding, location=location, fix=f"{finding.fix} (not tried)")


def _shapes(weights: Mapping[str, object]) -> Shapes:
    """What is no tensor with a shape gets the empty one."""
    return {
        str(key): tuple(item.shape) if isinstance(item, Tensor) and not nn.parameter.is_lazy(item) else ()
        for key, item in weights.items()
    }


def _other_weights(module: nn.Module, given: Mapping[str, object], load: str) -> Finding | None:
    wanted = _shapes(module.state_dict())
    for key in _WEIGHTS_KEYS:
        if key not in wanted and isinstance(given.get(key), Mapping):
            message = f"this is a whole checkpoint, whose weights are under {key!r}"
            return CHECKPOINT_MISMATCH.finding(message, f"take the weights from checkpoint[{key!r}]")
    saved = _shapes(given)
    missing = [key for key in wanted if key not in saved]
    extra = [key for key in saved if key not in wanted]
    resized = [key for key, shape in wanted.items() if shape and saved.get(key) not in (None, (), shape)]
    fix = CHECKPOINT_MISMATCH.fix
    if renaming := _renaming(saved, wanted, product(extra[:4] + extra[-4:], missing[:4] + missing[-4:])):
        old, new = renaming
        message = f"the checkpoint's keys have {old!r} where the model's have {new!r}"
        fix = f"rename the keys before loading: `{{k.replace({old!r}, {new!r}, 1): v for k, v in weights.items()}}`"
    elif resized:
        key = resized[0]
        message = f"{key} is {saved[key]} in the checkpoint and {wanted[key]} in the model"
        # The outputs of any other layer are the inputs of the next.
        heads = {name for name, layer in module.named_modules() if output_width(layer)}
        if missing or extra or not all(_layer(key) in heads and saved[key][1:] == wanted[key][1:] for key in resized):
            return CHECKPOINT_MISMATCH.finding(f"the sizes differ in {_layers(resized)}: {message}")
        message = f"only the head differs: {message}"
        fix = (
            f"build the model with {saved[key][0]} outputs; or, to train a new head, {load}, without the keys of "
            f"{_layers(resized)} and with strict=False"
        )
    elif missing or extra:
        message = f"only the model has: {_layers(missing)}; only the checkpoint has: {_layers(extra)}"
        if saved and not (missing and extra):  # otherwise the layers may only have other names
            fix += f"; or, if those are not needed or will be trained from scratch, {load} and strict=False"
    else:
        return None
    return CHECKPOINT_MISMATCH.finding(message, fix)


def _renaming(saved: Shapes, wanted: Shapes, pairs: Iterable[tuple[str, str]]) -> tuple[str, str] | None:
    """The change of prefix, between one of these pairs of keys, after which most of the checkpoint fits."""

    def fitting(old: str, new: str) -> int:
        return sum(wanted.get(key.replace(old, new, 1)) == shape for key, shape in saved.items())

    prefixes = [("", ""), ("_orig_mod.", "")]
    for keys in pairs:
        first, second = (key.split(".") for key in keys)
        while first and second and first[-1] == second[-1]:
            del first[-1], second[-1]
        prefixes.append((".".join([*first, ""]), ".".join([*second, ""])))
    best = max(prefixes, key=lambda pair: fitting(*pair))
    gained = fitting(*best) - fitting("", "")
    return best if gained and (fitting(*best) == len(wanted) or 2 * gained >= len(saved)) else None


def _layer(key: str) -> str:
    return key.rpartition(".")[0] or key


def _layers(keys: Iterable[str]) -> str:
    return listed(dict.fromkeys(map(_layer, keys)), 3) or "nothing"
