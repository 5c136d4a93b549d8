"""Every change that DebugKit makes to an object that is not its own, and why no public hook serves.

Each is undone when its time is over. A feature declares its own beside their use; docs/patches.md lists them all.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from lightning_debugkit.method_patch import MethodPatch
from lightning_debugkit.missing_names import MissingName

TABLE: list[Patch] = []


@dataclass(frozen=True)
class Patch:
    """One row of the table.

    Args:
        owner: What is patched, as the manual calls it.
        names: Its methods or attributes, with spaces between them.
        during: How long the patch lasts.
        reason: What it is for, and why no public hook serves.
    """

    owner: str
    names: str
    during: str
    reason: str

    def __post_init__(self) -> None:
        TABLE.append(self)

    def install(self, owner: object, handler: Callable[..., Any], name: str | None = None) -> MethodPatch:
        """Route calls of the method to ``handler(original, ...)``. ``name`` chooses among several.

        Raises:
            MissingName: If the owner has no such method.
        """
        return MethodPatch(owner, self.existing(owner, name), handler)

    def existing(self, owner: object, name: str | None = None) -> str:
        """One of the names, for a patch that sets a value and wraps no method."""
        name = name or self.names
        if name not in self.names.split():
            raise ValueError(f"{name} is not listed for {self.owner}")
        if not hasattr(owner, name):
            raise MissingName(f"{self.owner}.{name}")
        return name


_RUN = "a run"
_FAILURE = "the clean-up after a failure"

LOOPS = Patch(
    "Trainer",
    "_run_stage",
    _RUN,
    "Sees a failure first. `on_exception` comes after other callbacks' own, and never in a `ddp_spawn` child.",
)
FAILURE = Patch(
    "Strategy", "on_exception", _RUN, "Ends the run if it fails while Lightning's `Tuner` has the callbacks taken out."
)
LOADERS = Patch("Strategy", "process_dataloader", _RUN, "No hook is told of a loader before it is read.")
FETCH = Patch(
    "Precision", "convert_input", _RUN, "Matches a batch with its indices. Hooks see it only once it has been rebuilt."
)
TRANSFER = Patch("Strategy", "batch_to_device", _RUN, "Keeps the batch. Callbacks never see it on the host.")
STEP = Patch(
    "Strategy",
    "training_step validation_step test_step predict_step",
    _RUN,
    "Surrounds the step alone. The batch hooks also enclose backward and other callbacks.",
)
UPDATE = Patch(
    "Precision",
    "_after_closure",
    "training",
    "Sees the final gradients. `on_before_optimizer_step` comes before the module's own hook and before clipping.",
)
CALLBACK_LIST = Patch(
    "the Trainer's callback connector",
    "_reorder_callbacks",
    "one call, under `DEBUGKIT=1`",
    "Takes DebugKit out of your list again: Lightning appends the callbacks of an entry point to it.",
)
TEARDOWN = Patch(
    "Trainer",
    "_teardown",
    _FAILURE,
    "On an accelerator, or if a loader could not start, it would raise a second error over the first.",
)
CLEAN_UP_HOOKS = Patch(
    "callbacks, datamodule, strategy and loggers",
    "on_exception finalize",
    _FAILURE,
    "On a lost device, each that touches a tensor would raise a second error over the first.",
)
COMPILED_CODE = Patch(
    "torch._dynamo.eval_frame",
    "_maybe_set_eval_frame",
    "a probed step, or a patch of a torch function",
    "Steps aside in compiled code, so that nothing is recompiled. No hook tells when that code runs.",
)
SCRIPT_BUILTINS = Patch(
    "TorchScript", "_builtin_table", "a patch of a torch function", "Lets `torch.jit.script` compile a call of it."
)
STREAM_COLLATION = Patch(
    "torch's fetcher", "collate_fn", "a pass over an `IterableDataset`", "Sees the samples before they are collated."
)
NO_WORKER_INFO = Patch(
    "torch's worker module",
    "_worker_info",
    "the life of a worker of `check`",
    "A dataset sees the workers that its loader has.",
)
KEPT_TENSORS = Patch(
    "ctypes.pythonapi",
    "Py_IncRef",
    "the process, once its device is lost",
    "Called on the kept batches, so that they are never freed. Freeing a pinned tensor would abort the process.",
)
