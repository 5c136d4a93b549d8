"""The base of the learning checks, and what they ask of optimizers and batches."""

from __future__ import annotations

from collections.abc import Iterable

from torch import Tensor
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from lightning_debugkit import source
from lightning_debugkit.codes import all_codes
from lightning_debugkit.compat import is_plain
from lightning_debugkit.findings import Finding, Location
from lightning_debugkit.run.events import Monitor
from lightning_debugkit.run.run import Run
from lightning_debugkit.run.steps import Step, sample_count
from lightning_debugkit.trees import KeyPath

_MAX_FIELDS = 8


class LearningMonitor(Monitor):
    """A check of the ``learning`` section. It hears only of sampled steps, so that the others cost it nothing."""

    section = "learning"
    sampled_events = ("on_batch_start", "around_step", "after_step", "on_loss", "after_backward", "before_update")
    needs_real_fit = False
    """Whether it is off in a call that only evaluates, and under ``fast_dev_run`` or ``overfit_batches``."""

    @classmethod
    def is_on(cls, run: Run) -> bool:
        return super().is_on(run) and (not cls.needs_real_fit or (run.fitting and not run.trial))

    @property
    def explained(self) -> bool:
        """Whether a cause has been reported, of which unchanged weights or a flat loss would be the symptom."""
        alarms = self.reporter.collector.alarms()
        return any(code.stops_learning for name, code in all_codes().items() if name in alarms)

    @property
    def optimized(self) -> set[int]:
        """The ids of the optimizers' tensors."""
        return set(map(id, parameters_of(self.run.optimizers)))

    def emit_once(self, finding: Finding | None, step: Step | None = None) -> None:
        if finding is not None and not self.reporter.collector.has(finding):
            self.reporter.emit(finding, step)

    def checked(self, how: str) -> None:
        self.reporter.checked(f"learning ({self.title})", how)

    def users_line(self) -> Location | None:
        """During an event of backward or of an optimizer: the line that calls it, if the user has written one."""
        return None if self.run.automatic else source.users_call()


def parameters_of(optimizers: Iterable[Optimizer]) -> list[Tensor]:
    return [weight for optimizer in optimizers for group in optimizer.param_groups for weight in group["params"]]


def largest_setting(optimizers: Iterable[Optimizer], key: str = "lr") -> float:
    """The largest value of a setting in any parameter group; 0 if none has it."""
    return max((float(group.get(key) or 0) for item in optimizers for group in item.param_groups), default=0)


def loader_of(step: Step) -> DataLoader[object] | None:
    return step.sources[0].loader if len(step.sources) == 1 else None


def in_order(step: Step) -> bool | None:
    """Whether a batch's samples are in the order of their dataset; ``None`` where that is not known."""
    indices = step.sources[0].indices if len(step.sources) == 1 else None
    if not indices or len(indices) < 2 or not all(type(index) is int for index in indices):
        return None
    return indices == sorted(indices)


def sample_fields(step: Step) -> dict[KeyPath, Tensor]:
    """The first tensors of a batch that are on the host and hold one row for each sample."""
    fields = [(path, tensor.detach()) for path, tensor in step.leaves[: 8 * _MAX_FIELDS] if _has_rows(tensor)]
    if not fields:
        return {}
    count = sample_count(step.sources[0], step.leaves) if len(step.sources) == 1 else len(fields[0][1])
    return dict([(path, tensor) for path, tensor in fields if len(tensor) == count][:_MAX_FIELDS])


def _has_rows(tensor: Tensor) -> bool:
    readable = type(tensor) is Tensor and tensor.is_cpu and is_plain(tensor) and not tensor.is_complex()
    return readable and tensor.ndim > 0 and tensor.numel() > 0
