"""What a monitor may know of its run."""

from __future__ import annotations

import math
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from lightning_debugkit import machine
from lightning_debugkit.compat import is_sharded
from lightning_debugkit.config import KitConfig, ReplayConfig
from lightning_debugkit.run.abilities import Checkpoints, Logs
from lightning_debugkit.run.barrier import Barrier
from lightning_debugkit.run.device import DeviceHealth
from lightning_debugkit.run.loaders import Loaders
from lightning_debugkit.run.progress import Position, Progress
from lightning_debugkit.run.read_queue import ReadQueue
from lightning_debugkit.run.reporter import Reporter
from lightning_debugkit.run.steps import History, Step
from lightning_debugkit.trees import KeyPath

if TYPE_CHECKING:
    from lightning_debugkit.rerun.target import RerunTarget

T = TypeVar("T")


class Ranks(NamedTuple):
    """This process among those of its run."""

    rank: int = 0
    local_rank: int = 0
    world_size: int = 1
    on_node: int = 1


class Limits(NamedTuple):
    """How long training goes on. What has no limit is infinite."""

    epochs: float
    steps: float
    batches: float
    """In each epoch."""
    accumulation: int
    """The batches of one optimizer step."""
    whole_epochs: bool
    """Whether an epoch takes all of the loader's batches."""
    accumulation_varies: bool = False
    """Whether it differs from epoch to epoch, so that the number of optimizer steps is not known."""

    @property
    def shortened(self) -> bool:
        """Whether the run looks like a trial of a longer one: a single epoch, or epochs that a limit cuts short."""
        return self.epochs < 2 or not self.whole_epochs or self.steps < self.epochs * self.batches / self.accumulation


class Hooks(NamedTuple):
    """Which of the user's hooks can change a batch on its way into the step."""

    before_transfer: bool
    transfer: bool
    batch_start: bool


class Schedule(NamedTuple):
    """A learning-rate scheduler, and when the loop advances it."""

    scheduler: Any
    interval: str | None
    """``step`` or ``epoch``; ``None`` where the user's code advances it."""
    frequency: int


class Run(ABC):
    """One watched training or evaluation, as the monitors see it.

    An adapter must answer the three abstract members. The others have the answer of a loop that offers no more.
    """

    loaders: Loaders
    """The adapter sets it."""
    disposable = False
    """Whether the process is thrown away after this run, so that running a step again can harm nothing."""
    fitting = True
    """False for a call that only evaluates."""
    trial = False
    """Whether the run only tries the code out, as with ``fast_dev_run`` or ``overfit_batches``."""
    precision = "32-true"
    """As Lightning spells it."""
    strategy = ""
    """The name of the class that spreads the run over its ranks."""
    datamodule: object | None = None
    between_steps = False
    """Whether the user's code may be doing something else than training, so that a long pause is no hang."""

    def __init__(
        self, config: KitConfig, module: nn.Module, device: torch.device, ranks: Ranks, reporter: Reporter
    ) -> None:
        self.config = config
        self.module = module
        self.ranks = ranks
        self.reporter = reporter
        self.barrier: Barrier = reporter.barrier
        """For a part of a monitor that may fail without the rest, such as the explanation of a stop."""
        self.logs = Logs()
        self.checkpoints = Checkpoints()
        self.new_losses: deque[tuple[int, float | Tensor]] = deque(maxlen=1024)
        """Each training loss with its step's number, until the learning checks take it."""
        self.reads = ReadQueue()
        self.progress = Progress(Position(), None, time.monotonic())
        self.current_step: Step | None = None
        self.next_step: Step | None = None
        """That of a batch which has been fetched, and has not begun."""
        self.used_fields: set[KeyPath] = set()
        """The fields of a batch that a rule has held to bounds."""
        self.health = DeviceHealth()
        """The device's answer, once the run has failed."""
        self.sample_next = False
        """Set in a sampled step to have its stage's next one sampled. Each pass's first and every 128th always are."""
        self.host_memory = _host_memory(config) / ranks.on_node
        """The bytes that kept batches and weights may take."""
        self._shared: dict[type, Any] = {}
        self.set_device(device)

    def set_device(self, device: torch.device) -> None:
        """Called again by an adapter that learns the device only at the first step."""
        config = self.config
        self.device = device
        self.on_accelerator = device.type != "cpu"
        self.history = History(self.host_memory, on_accelerator=self.on_accelerator)
        skips = bool(config.nonfinite and config.nonfinite.action == "skip")
        self.guards_floats = skips or (self.on_accelerator and bool(config.nonfinite or config.replay))

    def shared(self, kind: type[T]) -> T:
        """The run's one object of this class, for state that several checks of a feature share."""
        if kind not in self._shared:
            self._shared[kind] = kind()
        return self._shared[kind]

    @abstractmethod
    def position(self) -> Position: ...

    @abstractmethod
    def limits(self) -> Limits: ...

    @property
    @abstractmethod
    def optimizers(self) -> Sequence[Optimizer]: ...

    # How the loop trains

    @property
    def automatic(self) -> bool:
        """Whether the loop, and not the user's code, calls backward and the optimizer."""
        return False

    @property
    def paused(self) -> bool:
        """Whether steps are running that are not this run's, such as the trials of a learning-rate search."""
        return False

    @property
    def validates_every(self) -> int:
        """The epochs from one validation to the next; 0 without validation."""
        return 1

    @property
    def sharded(self) -> bool:
        """Whether this rank holds only a part of the weights, or an engine such as DeepSpeed's manages them."""
        return any(map(is_sharded, self.module.parameters()))

    @property
    def scaler(self) -> GradScaler | None:
        """The GradScaler, if one is enabled."""
        return None

    def schedulers(self) -> list[Any]:
        """All learning-rate schedulers, those that watch a logged value included."""
        return []

    def schedules(self) -> list[Schedule]:
        """Those that go by steps or epochs."""
        return []

    # How batches reach the step

    def batches_of(self, loader: DataLoader[Any]) -> float:
        """The batches that a pass takes from a loader; infinite where that is not known."""
        return math.inf

    def hooks(self) -> Hooks:
        return Hooks(before_transfer=False, transfer=False, batch_start=False)

    def next_batch_index(self) -> int:
        """That of `next_step`."""
        return 0

    def after_this_batch(self, action: Callable[[], None]) -> Callable[[], None]:
        """Call ``action`` after the last hook of this training batch. The function that is returned cancels that."""
        action()
        return lambda: None

    # The user's other objects

    @property
    def callbacks(self) -> Sequence[object]:
        return ()

    def mixed_packages(self) -> tuple[str, list[str]]:
        """The Lightning package of the Trainer, and the classes of its parts that are from the other one."""
        return "", []

    # After a failure

    def rerun_target(self) -> RerunTarget | None:
        """The live module, for a rerun; ``None`` if the step cannot be called again."""
        return None

    def protect_error(self, *, device_lost: bool) -> None:  # noqa: B027
        """Keep the loop's clean-up from raising a second error over the first."""


def _host_memory(config: KitConfig) -> float:
    """The bytes for all ranks of this node."""
    megabytes = (config.replay or ReplayConfig()).max_host_memory_mb
    return machine.free_memory() / 10 if megabytes is None else megabytes * 2**20
