"""From positions in a batch to samples in a dataset, and the one way to load a sample again."""

from __future__ import annotations

import bisect
import copy
import numbers
import os
from collections.abc import Iterator, Sequence, Sized
from contextlib import suppress
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import ConcatDataset, DataLoader, IterableDataset, Subset

from lightning_debugkit import conventions
from lightning_debugkit.findings import Finding, Severity, listed
from lightning_debugkit.run import passive, rng, sample_files
from lightning_debugkit.run.steps import BatchPart, Step, row_count
from lightning_debugkit.trees import Leaves, attributes, leaves

_MAX_DETAILS = 8
_MAX_RELOADED = 256
_MAX_PARTS = 16
_GOLDEN_RATIO = 0.6180339887


def load_all(dataset: Any, keys: Sequence[Any]) -> Any:
    """The samples of a batch, loaded as a DataLoader would. The dataset's code runs, and may draw random numbers."""
    if getattr(dataset, "__getitems__", None):
        return dataset.__getitems__(list(keys))
    return [dataset[key] for key in keys]


def load(dataset: Any, key: Any) -> Any:
    """One sample. A list is the key of a dataset that makes its batches itself."""
    if isinstance(key, list):
        return dataset[key]
    loaded = load_all(dataset, [key])
    return loaded[0] if isinstance(loaded, list) else loaded


def collate(loader: DataLoader[Any], samples: Any) -> Any:
    """The batch of these samples. For a loader that makes no batches, they are a list of one."""
    return loader.collate_fn(samples if loader.batch_sampler is not None else samples[0])


def fails(dataset: object, key: object) -> bool:
    """Whether loading this sample raises."""
    try:
        with rng.preserved():
            load(dataset, key)
    except Exception:
        return True
    return False


def spread(size: int, count: int) -> list[int]:
    """At most ``count`` positions below ``size``, spread irregularly, so that no period in the data is missed."""
    return list(dict.fromkeys(int(size * (n * _GOLDEN_RATIO % 1)) for n in range(count if size else 0)))


def other_keys(dataset: object, key: object, count: int) -> list[int]:
    """Other samples that the same code loads; none where the keys are no indices."""
    if isinstance(dataset, IterableDataset) or not isinstance(key, numbers.Integral) or not isinstance(dataset, Sized):
        return []
    part = innermost(dataset, int(key))[0]
    others = (other for other in spread(len(dataset), 32 * count) if other != key)
    return list(islice((other for other in others if innermost(dataset, other)[0] is part), count))


def keys_by_part(step: Step, rows: Sequence[int] | None) -> Iterator[tuple[BatchPart, list[Any]]]:
    """Each loader's part of a batch with the keys of its samples in these rows, if it has one row for each sample."""
    for part, count, own in _rows_by_part(step, rows or ()):
        yield part, [part.indices[row] for row in own] if part.indices and len(part.indices) == count else []


def _rows_by_part(step: Step, rows: Sequence[int]) -> Iterator[tuple[BatchPart, int, list[int]]]:
    """Each part with its number of rows, and those of these that lie in it. A finding counts rows through all parts."""
    tensors = step.leaves or leaves(step.batch)
    first = 0
    for part in step.sources:
        count = row_count(part, tensors)
        yield part, count, [row - first for row in rows if first <= row < first + count]
        first += count


def attach_samples(finding: Finding, step: Step) -> None:
    """Turn a finding's ``rows`` into dataset indices, or list the whole batch."""
    alone = finding.severity is Severity.ERROR and [len(source.indices or ()) for source in step.sources] == [1]
    rows = finding.rows or ([0] if alone else [])
    found: list[tuple[BatchPart, Any]] = []
    for source, count, mine in _rows_by_part(step, rows):
        if source.indices is not None and mine:
            # A warning leaves the run going, and reading samples again could disturb it.
            if not source.stacked and finding.severity is Severity.ERROR:
                mine = _samples_in(mine, count, source, step)
            elif count != len(source.indices):
                mine = []
            found += [(source, source.indices[row]) for row in mine]
    batch = [key for source in step.sources for key in source.indices or ()]
    if found and all(isinstance(index, numbers.Integral) for _, index in found):
        samples = [(getattr(source.loader, "dataset", None), index) for source, index in found]
        name_samples(finding, samples, reload=True)
    elif batch and conventions.names_a_sample(batch):
        finding.evidence["batch_indices"] = batch
        if found:
            finding.notes.append(f"dataset keys: {listed(repr(index) for _, index in found)}")
    elif rows:
        finding.notes.append(f"row {listed(rows)} of the batch (this loader does not expose dataset indices)")


def name_samples(finding: Finding, samples: Sequence[tuple[Any, Any]], *, reload: bool = False) -> None:
    """Set a finding's samples from pairs of dataset and index, with what the dataset shows of each.

    With ``reload``, and for an error, each sample is loaded again to see which files it is read from.
    """
    indexed = [(int(index), dataset) for dataset, index in samples if isinstance(index, numbers.Integral)]
    indexed.sort(key=lambda pair: pair[0])
    finding.samples = list(dict.fromkeys(index for index, _ in indexed))
    stops = finding.severity is Severity.ERROR
    details = [_details(dataset, index, stops, reload and stops) for index, dataset in indexed[:_MAX_DETAILS]]
    if details := [item for item in details if len(item) > 1]:
        finding.evidence["sample_details"] = details
        shown = details[0]
        facts = [f"index {shown['base_index']} of the underlying dataset"] if "base_index" in shown else []
        if "path" in shown:
            facts.append(shown["path"])
        if "other_files" in shown:
            facts.append(f"with {listed(shown['other_files'], 3)}")
        finding.notes.append(f"sample {shown['index']} is {', '.join(facts)}")


def path_of(dataset: object, index: object) -> str | None:
    """The file of a sample, where its dataset lists one for each. Of the user's code, only ``__len__`` runs."""
    if not isinstance(index, numbers.Integral):
        return None
    return _details(dataset, int(index), may_ask_length=True, reload=False).get("path")


def wrapped_datasets(dataset: object) -> Iterator[Any]:
    """A dataset and those behind it, through ``Subset`` and ``ConcatDataset``."""
    yield dataset
    if isinstance(dataset, Subset):
        yield from wrapped_datasets(dataset.dataset)
    elif isinstance(dataset, ConcatDataset):
        for part in dataset.datasets[:_MAX_PARTS]:
            yield from wrapped_datasets(part)


def innermost(dataset: Any, index: int) -> tuple[Any, int]:
    """The dataset that holds a sample, behind ``Subset`` and ``ConcatDataset``, and the sample's index there."""
    while isinstance(dataset, Subset | ConcatDataset):
        if isinstance(dataset, Subset):
            if not 0 <= index < len(dataset.indices) or not isinstance(_plain(dataset.indices[index]), int):
                break
            dataset, index = dataset.dataset, int(dataset.indices[index])
        elif (part := bisect.bisect_right(dataset.cumulative_sizes, index)) < len(dataset.datasets):
            dataset, index = dataset.datasets[part], index - [0, *dataset.cumulative_sizes][part]
        else:
            break
    return dataset, index


def _plain(number: object) -> Any:
    return number.tolist() if isinstance(number, Tensor | np.generic) else number


def _details(dataset: object, index: int, may_ask_length: bool, reload: bool) -> dict[str, Any]:
    details: dict[str, Any] = {"index": index}
    with suppress(IndexError, KeyError, TypeError, ValueError):
        inner, position = innermost(dataset, index)
        if (row := sample_files.table_row(inner, position)) != position or inner is not dataset:
            details["base_index"] = row
        files = _files_read(inner, position) if reload else []
        size = len(inner) if may_ask_length else passive.length(inner)
        if own := sample_files.listed(inner, position, size):  # it may be listed without its folder
            own = next((file for file in files if file.endswith(own)), own)
            files = [own, *(file for file in files if file != own)]
        if files:
            details["path"] = files[0]
        if files[1:]:
            details["other_files"] = files[1:_MAX_DETAILS]
    return details


def _files_read(dataset: object, key: object) -> list[str]:
    """Load a sample again, and return the files that this opens through Python, less any that all samples share."""
    held = [*attributes(dataset).values(), *vars(type(dataset)).values()]
    shared = {os.fspath(value) for value in held if isinstance(value, str | os.PathLike)}
    return [file for file in sample_files.opened_by(lambda: fails(dataset, key)) if file not in shared]


def _samples_in(rows: list[int], count: int, source: BatchPart, step: Step) -> list[int]:
    """The samples in some of a batch's ``count`` rows, which the user's own collation may have sorted or multiplied."""
    indices = source.indices or []
    size = len(indices)
    unconfirmed = rows if count == size else []
    if (loader := source.loader) is None or not 1 < size <= _MAX_RELOADED:
        return unconfirmed
    try:
        with rng.preserved():
            samples = load_all(loader.dataset, indices)
            alone = [dict(leaves(loader.collate_fn([copy.deepcopy(sample)]))) for sample in samples]
            # Crops may be random, so that only a new batch of these very samples shows their order.
            batch = leaves(loader.collate_fn(samples)) if count > size else _fields(source, step)
    except Exception:  # the collate function may need more than one sample
        return unconfirmed
    fields = [(path, tensor) for path, tensor in batch if tensor.is_cpu and tensor.shape[:1] == (count,)]

    def likeliest(row: int) -> list[int]:
        scores = [sum(_holds(own.get(path), field[row], count // size) for path, field in fields) for own in alone]
        return [position for position, score in enumerate(scores) if score == max(scores)]

    if count > size:
        orders = [row * size // count for row in range(count)], [row % size for row in range(count)]
        fitting = [order for order in orders if all(owner in likeliest(row) for row, owner in enumerate(order))]
        return [fitting[0][row] for row in rows] if len(fitting) == 1 else []
    owners = [[row] if row in (best := likeliest(row)) else best for row in rows]
    return [best[0] for best in owners if len(best) == 1]


def _fields(source: BatchPart, step: Step) -> Leaves:
    """The host batch's tensors, by their paths in this loader's part."""
    return [(path[len(source.path) :], tensor) for path, tensor in leaves(step.batch) or step.leaves]


def _holds(alone: Tensor | None, row: Tensor, crops: int) -> bool:
    """Whether a row, which may be padded, begins with one of the crops of a sample that was collated alone."""
    if alone is None or alone.ndim != row.ndim + 1 or len(alone) != crops:
        return False
    corner = row[tuple(map(slice, alone.shape[1:]))]
    fits = corner.shape == alone.shape[1:]
    return fits and any(torch.allclose(corner, crop, 0, 0, equal_nan=True) for crop in alone.to(corner))
