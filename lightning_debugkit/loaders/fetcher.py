"""Fetching a batch as torch does, and sending along what only the fetching process knows."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from operator import attrgetter
from typing import Any

from torch.utils.data import IterableDataset, Subset

from lightning_debugkit.capture import source
from lightning_debugkit.capture.trees import Path
from lightning_debugkit.compat import dataloader as compat
from lightning_debugkit.findings import Finding
from lightning_debugkit.rules import samples as rules
from lightning_debugkit.system.machine import run_queue_seconds


@dataclass(slots=True, eq=False)
class Parcel:
    """A batch with its indices and its cost, or the reason why there is none."""

    indices: Any
    batch: Any = None
    seconds: float = 0.0
    """The time that loading took, less any wait for a core."""
    cpu_seconds: float = 0.0
    error: Any = None
    """The exception, or from a worker torch's wrapper around it."""
    finding: Finding | None = None
    blamed: Sequence[Any] = ()
    worker: int | None = None
    drew: bool = False
    """Whether loading it drew from a global random generator. Only workers added to a seeded run look."""
    scans: dict[Path, Any] | None = None
    habits: dict[str, Any] | None = None
    """What a worker's first batches show of sharding and of the dataset's own generators."""

    def __reduce__(self) -> tuple[Any, ...]:
        # By position: the default, by name, takes several times as long on both sides of a worker's queue.
        return Parcel, _FIELDS(self)

    def pin_memory(self) -> Parcel:
        self.batch = compat.pin(self.batch)
        return self


_FIELDS = attrgetter(*(field.name for field in fields(Parcel)))


class Fetcher:
    """Wraps torch's fetcher, and knows at any time which sample is being loaded."""

    def __init__(self, fetcher: Any) -> None:
        self.timed = False
        self.announce: Callable[[Any], None] | None = None
        """Told each index before its sample is loaded."""
        self.on_samples: Callable[[list[Any]], None] | None = None
        self._fetcher = fetcher
        self._dataset, self._collate, self._batched = fetcher.dataset, fetcher.collate_fn, fetcher.auto_collation
        self._streaming = isinstance(self._dataset, IterableDataset)
        self._wanted: list[Any] = []
        self._samples: Any = []
        self._collating = False
        if self._streaming:
            fetcher.collate_fn = self._collated

    @property
    def sample_in_hand(self) -> Any:
        wanted, done = self._wanted, len(self._samples)
        return wanted[done] if done < len(wanted) and not self._collating else None

    def fetch(self, indices: Any) -> Parcel:
        parcel = Parcel(None if self._streaming else indices)
        self._wanted, self._samples, self._collating = [], [], False
        if self.timed:
            parcel.cpu_seconds, parcel.seconds = -time.thread_time(), run_queue_seconds()
        started = time.perf_counter()
        try:
            parcel.batch = self._fetcher.fetch(indices) if self._streaming else self._collated(self._load(indices))
        except Exception as error:
            if self._streaming and isinstance(error, StopIteration):
                raise
            parcel.error = error
            self._blame(parcel, error)
        parcel.seconds += time.perf_counter() - started
        if self.timed:
            parcel.cpu_seconds += time.thread_time()
            parcel.seconds = max(parcel.cpu_seconds, parcel.seconds - run_queue_seconds())
        self._wanted, self._samples = [], []
        return parcel

    def _load(self, indices: Any) -> Any:
        dataset: Any = self._dataset
        inner = indices
        if not self._batched:
            self._wanted = [indices]
            if self.announce:
                self.announce(indices)
            return dataset[indices]
        # Subset has a __getitems__ that hides which sample fails, and that does no more than this.
        while dataset.__class__ is Subset:
            dataset, inner = dataset.dataset, [dataset.indices[index] for index in inner]
        if getattr(dataset, "__getitems__", None):
            if self.announce:
                self.announce(indices)
            return dataset.__getitems__(inner)
        self._wanted = wanted = indices if type(indices) is list else list(indices)
        samples, announce = self._samples, self.announce
        for index in wanted if inner is indices else inner:
            if announce:
                announce(wanted[len(samples)])
            samples.append(dataset[index])
        return samples

    def _collated(self, samples: Any) -> Any:
        self._collating = True
        listed = samples if self._batched else [samples]
        self._samples = listed if isinstance(listed, list) else []
        if self.announce:
            self.announce(None)
        if self.on_samples:
            self.on_samples(self._samples)
        return self._collate(samples)

    def _blame(self, parcel: Parcel, error: Exception) -> None:
        frames = list(source.frames_of(error))
        location = source.user_line(frames)
        if self._collating:
            known = not self._streaming and self._batched and len(parcel.indices) == len(self._samples)
            indices = list(parcel.indices) if known else [f"#{n} of the batch" for n in range(len(self._samples))]
            parcel.finding, parcel.blamed = rules.could_not_collate(self._samples, indices, error, location)
            return
        index = self.sample_in_hand
        if index is None and not self._streaming:
            index = next((index for index in parcel.indices if self._fails_alone(index)), None)
        parcel.finding = rules.could_not_load(index, error, location)
        parcel.blamed = [] if index is None else [index]

    def _fails_alone(self, index: Any) -> bool:
        try:
            self._load([index])
        except Exception:
            return True
        return False
