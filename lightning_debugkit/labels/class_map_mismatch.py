"""Splits that number their classes differently."""

from __future__ import annotations

from collections.abc import Mapping

from lightning_debugkit.codes import Code
from lightning_debugkit.findings import Finding, listed
from lightning_debugkit.labels.declared import class_map
from lightning_debugkit.run.steps import Stage

CLASS_MAP_MISMATCH = Code(
    "class-map-mismatch",
    "warning",
    detects="A class that has one id in the training set's `class_to_idx` and another in an evaluation set's. "
    "It is a note where the two share under half of their classes.",
    matters="A missing class folder shifts every later id, so evaluation scores the wrong classes.",
    example='ImageFolder("val")  # val/ has no folder for one class',
    fix="give every split the training set's class_to_idx, and delete any folder that is no class",
)


class ClassMaps:
    """The ``class_to_idx`` of each split. Each is compared with that of training as soon as both are known."""

    def __init__(self) -> None:
        self._training: Mapping[str, int] | None = None
        self._waiting: dict[str, Mapping[str, int]] = {}

    def add_dataset(self, dataset: object, stage: Stage, index: int) -> list[Finding]:
        if stage is Stage.PREDICT or (mapping := class_map(dataset)) is None:
            return []
        if stage is Stage.TRAIN:
            self._training = self._training or mapping
        else:
            split = "test" if stage is Stage.TEST else "validation"
            self._waiting[f"{split} loader {index}" if index else split] = mapping
        if self._training is None:
            return []
        findings = [_mismatch(self._training, other, split) for split, other in self._waiting.items()]
        self._waiting.clear()
        return list(filter(None, findings))


def _mismatch(train: Mapping[str, int], other: Mapping[str, int], split: str) -> Finding | None:
    shared = [name for name in train if name in other]
    shifted = [name for name in shared if train[name] != other[name]]
    if not shifted:
        return None
    unshared = [name for name in (*train, *other) if name not in shared]
    # Features are often evaluated on another dataset, which may have a few class names in common.
    same_task = 2 * len(shared) >= max(len(train), len(other))
    return CLASS_MAP_MISMATCH.finding(
        f"class {shifted[0]!r} has id {train[shifted[0]]} in training and {other[shifted[0]]} in {split}",
        severity="warning" if same_task else "note",
        notes=[f"only one of the two has {listed(unshared)}"] if unshared else [],
        subject=split,
    )
