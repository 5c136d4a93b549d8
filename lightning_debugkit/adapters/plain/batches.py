"""The passes over the DataLoaders of a plain loop, and the batches that they give."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch.utils.data import DataLoader, RandomSampler, SubsetRandomSampler, WeightedRandomSampler

from lightning_debugkit.run.steps import Step


@dataclass(eq=False)
class Pass:
    """What is known of one pass over a loader."""

    loader: DataLoader[Any]
    trains: bool
    """A guess at first. The steps correct it."""
    delivered: int = 0
    has_trained: bool = False
    is_zipped: bool = False
    """Whether each of its batches is followed by one of another loader, for the same step."""
    is_read_ahead: bool = False
    """Whether the user's code fetches a batch before it has stepped on the last."""
    is_open: bool = True
    """Whether the user still holds its iterator."""


NO_LOADER = Pass(None, trains=False, has_trained=True, is_open=False)  # type: ignore[arg-type]
"""The source of a step whose batch no followed loader has given."""


@dataclass(eq=False)
class Delivery:
    """One batch on its way to a step, and what has happened in that step so far."""

    step: Step
    host_batch: Any
    batch: Any
    """As the user's code gets it, which may be on the device."""
    source: Pass = NO_LOADER
    index: int = 0
    in_forward: bool = False
    """Whether its calls are being followed."""
    called: bool = False
    had_gradients: bool = False
    """Whether they were enabled in a call of a model."""
    awaits_backward: bool = False
    outlasts_pass: bool = False
    """Whether its loader has ended before its backward."""
    learned: bool = False
    """Whether it has had a backward or an update."""
    updated: bool = False
    output: object = None


class Batches:
    """What ``iter(loader)`` gives within ``watch``. ``fetch`` gets each batch from torch's iterator."""

    def __init__(self, inner: Iterator[Any], source: Pass, fetch: Callable[[Iterator[Any], Pass], Any]) -> None:
        self._inner = inner
        self.source = source
        self._fetch = fetch

    def __iter__(self) -> Batches:
        return self

    def __next__(self) -> Any:
        return self._fetch(self._inner, self.source)

    def __len__(self) -> int:
        return len(self._inner)  # type: ignore[arg-type]

    def __bool__(self) -> bool:
        return True

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_inner"), name)

    def __del__(self) -> None:
        self.source.is_open = False


def combined(deliveries: Sequence[Delivery]) -> Delivery:
    """The batches of several loaders as one, for a step that takes one of each."""
    first = deliveries[0]
    if len(deliveries) == 1:
        return first
    step = Step()
    for number, item in enumerate(deliveries):
        step.sources += [replace(part, path=(number, *part.path)) for part in item.step.sources]
    host_batches = [item.host_batch for item in deliveries]
    return Delivery(step, host_batches, [item.batch for item in deliveries], first.source, first.index)


def shuffles(loader: DataLoader[Any]) -> bool:
    sampler = getattr(loader.batch_sampler, "sampler", loader.sampler)
    is_random = isinstance(sampler, RandomSampler | SubsetRandomSampler | WeightedRandomSampler)
    return is_random or getattr(sampler, "shuffle", False) is True
