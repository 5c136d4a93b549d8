"""Datasets and loaders that give no batch, and what is at the paths that they were given."""

from __future__ import annotations

from collections.abc import Sized
from dataclasses import replace
from itertools import islice, takewhile
from pathlib import Path
from typing import Any

from torch.utils.data import RandomSampler, Subset

from lightning_debugkit import conventions, source
from lightning_debugkit.codes import Code
from lightning_debugkit.findings import Finding, listed
from lightning_debugkit.loaders.events import LoaderMonitor
from lightning_debugkit.loaders.tracked import LoaderPass, TrackedLoader
from lightning_debugkit.run import passive
from lightning_debugkit.run.run import Run
from lightning_debugkit.run.samples import wrapped_datasets
from lightning_debugkit.run.steps import Stage
from lightning_debugkit.severity import Effect
from lightning_debugkit.trees import attributes, is_a

EMPTY_DATASET = Code(
    "empty-dataset",
    "error",
    detects="A dataset with no sample, or with fewer than one batch under `drop_last`: its class, and what is at the "
    "paths that it was given. It is a warning where the run would go on without that loader.",
    matters="The error only mentions a sampler. Without shuffling, training or validation is skipped.",
    example='sorted(Path("data").glob("*.png"))  # the images are in data/train',
    fix="check the path, pattern or filter behind the list that __len__ counts, also for subfolders and upper case",
    searches=("num_samples should be a positive integer value, but got num_samples=0",),
    stops_learning=True,
)

_MOST_PATHS = 4
_MOST_ENTRIES = 1000


class EmptyDatasetMonitor(LoaderMonitor):
    """Names an empty dataset, from the lengths that the loop has asked for anyway, or from a pass with no batch."""

    title = "empty datasets"
    order = 20

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._said: set[TrackedLoader] = set()

    def on_loader(self, loader: TrackedLoader) -> None:  # type: ignore[override]
        if not loader.streaming and passive.length(loader.loader.dataset) == 0:
            self._report(loader)

    def on_pass_end(self, current: LoaderPass) -> None:
        loader = current.loader
        # A stream may have been used up before a resume, or have no validation data on purpose.
        may_be_empty = loader.streaming and (loader.stage is not Stage.TRAIN or self.run.position().step)
        if not loader.delivered and not loader.last_error and not may_be_empty:
            self._report(loader)

    def on_train_start(self) -> None:
        for loader in self.loaders.active:
            if loader.batches == 0:
                self._report(loader)

    on_train_epoch_end = on_fit_end = on_train_start

    def explain(self, error: Exception) -> Finding | None:
        finding = refused_dataset(error)
        return finding and self.reporter.record(finding)

    def _report(self, loader: TrackedLoader) -> None:
        if loader in self._said:
            return
        self._said.add(loader)
        ranks = self.run.ranks.world_size
        dataset = loader.loader.dataset
        size = len(dataset) if isinstance(dataset, Sized) else None
        batch_size = loader.loader.batch_size if loader.loader.drop_last else None
        name = loader.name.replace("validate", "validation")
        if size and batch_size and size < batch_size * ranks:
            finding = EMPTY_DATASET.finding(
                f"the {name} loader gives no batch: {type(dataset).__name__} has {size} samples, and drop_last=True "
                f"needs {batch_size * ranks} for one step",
                f"set drop_last=False, or a batch_size of at most {max(1, size // ranks)}",
            )
        elif size == 0 or (size is None and not batch_size and ranks == 1):
            finding = _empty(dataset, _members(self.run.datamodule) | _members(self.run.module))
            finding.message += f", so the {name} loader gives no batch"
        else:  # a sampler may give this rank nothing on purpose
            return
        self.reporter.emit(replace(finding, stage=loader.stage.value, subject=name), effect=Effect.SURVIVED)


def refused_dataset(error: BaseException) -> Finding | None:
    """The finding for the error with which a shuffling DataLoader refuses an empty dataset."""
    frames = list(source.frames_of(error))
    if not isinstance(error, ValueError) or not frames or frames[0][0].f_code is not RandomSampler.__init__.__code__:
        return None
    if len(dataset := frames[0][0].f_locals["data_source"]):
        return None
    caller = next((frame for frame, _ in frames if source.kind_of(frame) != source.FRAMEWORK), None)
    nearby = _members(source.owner_of(caller)) | dict(caller.f_locals) if caller else {}
    return replace(_empty(dataset, nearby), location=source.user_line(frames))


def _empty(dataset: object, nearby: dict[str, Any]) -> Finding:
    """``nearby`` holds the variables of the code that has made the dataset."""
    inner = list(wrapped_datasets(dataset))[-1]
    name = type(inner).__name__
    if is_a(dataset, Subset) and (size := len(inner)):
        fix = "give this split at least one sample: a small share is rounded down to 0"
        return EMPTY_DATASET.finding(f"the Subset has none of the {size} samples of {name}", fix)
    paths = _paths(_members(inner)) or _paths(nearby)
    return EMPTY_DATASET.finding(f"{name} has no samples", notes=[f"{path} {_contents(path)}" for path in paths])


def _members(owner: object) -> dict[str, Any]:
    """The attributes of an object and of its class, and its hyperparameters."""
    own = attributes(owner)
    return {**vars(type(owner)), **own, **(own["_hparams"] if is_a(own.get("_hparams"), dict) else {})}


def _paths(members: dict[str, Any]) -> list[Path]:
    """The first paths among these values. For a pattern, its folder."""
    paths = []
    for name, value in members.items():
        named = type(value) is str and value and "://" not in value and conventions.holds_data_path(name)
        if (named or is_a(value, Path)) and not name.startswith("__") and not conventions.holds_outputs(name):
            paths.append(Path(*takewhile(lambda part: "*" not in part, Path(value).parts)))
    return list(dict.fromkeys(paths))[:_MOST_PATHS]


def _contents(path: Path) -> str:
    try:
        # A file's name may be private, and its suffix is what a pattern has to match.
        kinds = {
            f"{item.name}/" if item.is_dir() else f"*{item.suffix}" for item in islice(path.iterdir(), _MOST_ENTRIES)
        }
    except FileNotFoundError:
        return "does not exist" if path.is_absolute() else f"does not exist in the working directory, {Path.cwd()}"
    except NotADirectoryError:
        return "is a file"
    except OSError as error:
        return f"cannot be listed: {error.strerror}"
    return f"holds {listed(sorted(kinds), 5)}" if kinds else "is empty"
