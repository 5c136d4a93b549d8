"""Validation samples that are in the training set."""

from __future__ import annotations

import math
from collections import Counter
from functools import partial

from torch import Tensor
from torch.utils import data

from lightning_debugkit import severity
from lightning_debugkit.codes import Code
from lightning_debugkit.findings import Finding
from lightning_debugkit.learning.base import LearningMonitor, loader_of, sample_fields
from lightning_debugkit.run import sketches
from lightning_debugkit.run.run import Run
from lightning_debugkit.run.samples import innermost
from lightning_debugkit.run.steps import Stage, Step

TRAIN_VAL_OVERLAP = Code(
    "train-val-overlap",
    detects="Validation samples that are in the training set, by shared indices of one dataset or by equal content. It "
    "is not a warning if the training set has fewer than 200 samples.",
    matters="The validation scores are too good, and hide overfitting.",
    example="train, _ = random_split(data, [0.8, 0.2]); _, val = random_split(data, [0.8, 0.2])",
    fix="split the data once, after removing duplicates and before any oversampling",
)

_MAX_SAMPLES = 8192
_MAX_BATCHES = 128
_NEARLY_ALL = 0.7
"""An estimated share above which a loader probably takes only training samples."""


def equal_samples(equal: int, total: int, compared: int, share: float | None = None) -> Finding:
    """``share`` is an estimate for the whole training set, if only ``compared`` of its samples were looked at."""
    whole = f", which suggests about {share:.0%} for the whole training set" if share else ""
    return TRAIN_VAL_OVERLAP.finding(
        f"{equal} of {total} validation samples ({equal / total:.0%}) are among the {compared} training samples "
        f"compared{whole}",
        share=share or equal / total,
    )


class _Split:
    """The first samples of one loader. Each has its place in the dataset behind any subsets, and a hash."""

    def __init__(self) -> None:
        self.loader: data.DataLoader[object] | None = None
        self.hashes: dict[object, int] = {}
        self.batches = 0
        self.continuous = False
        """Whether its values are so varied that two samples are not equal by chance."""

    def take(self, step: Step) -> None:
        tensors = list(sample_fields(step).values())
        rows = sketches.sample_hashes(tensors)
        indices = step.sources[0].indices if self.loader is not None else None
        places = [object() for _ in rows]
        if self.loader is not None and indices and len(indices) == len(rows) and type(indices[0]) is int:
            places = [(id(base), index) for base, index in map(partial(innermost, self.loader.dataset), indices)]
        self.hashes.update(zip(places, rows, strict=True))
        self.continuous = self.continuous or any(map(_is_continuous, tensors))
        self.batches += 1

    @property
    def is_subset(self) -> bool:
        loader = self.loader
        kinds = (data.Subset, data.SubsetRandomSampler)
        return loader is not None and (isinstance(loader.dataset, kinds) or isinstance(loader.sampler, kinds))


class TrainValOverlapMonitor(LearningMonitor):
    """Compares the first samples of each loader, by their place in a dataset that both share and by their values."""

    title = "validation samples in the training set"
    order = 230
    needs_real_fit = True

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._train = _Split()
        self._validation = _Split()
        self._done = False

    def on_batch_start(self, step: Step) -> None:
        if self._done or step.dataloader_idx or step.stage is Stage.SANITY_CHECK or not self.run.validates_every:
            return
        split = self._train if step.training else self._validation
        if not split.batches:
            split.loader = loader_of(step)
        has_room = len(split.hashes) < _MAX_SAMPLES and split.batches < _MAX_BATCHES
        if has_room and split.loader is loader_of(step) and step.batch_idx == split.batches:
            split.take(step)
            self.run.sample_next = True

    def on_evaluation_end(self) -> None:
        if self._done or not (self._train.hashes and self._validation.hashes):
            return
        if not self.run.disposable:
            counts = f"{len(self._validation.hashes)} against {len(self._train.hashes)}"
            self.checked(f"{counts}, as loaded; to find copies behind random augmentation, run `debugkit check`")
        finding = self._compare()
        if finding and finding.evidence["share"] > _NEARLY_ALL and not self.run.automatic:
            # A hand-written loop often evaluates on its training data too. Its next loader may be the validation's.
            self._validation = _Split()
            self.emit_once(severity.as_note(finding))
        else:
            self._done = True
            self.emit_once(finding)

    def _compare(self) -> Finding | None:
        train = self._train
        validation = self._validation.hashes
        equal = len(validation.keys() & train.hashes.keys()) if train.is_subset or self._validation.is_subset else 0
        if not self.run.disposable:  # `check` compares the values of all samples by itself
            counts = Counter(train.hashes.values())
            copies = [value for value in validation.values() if value in counts]
            # Samples with few possible values are equal by chance, about as often as two training samples are.
            by_chance = sum(count for count in counts.values() if count > 1) / counts.total() * len(validation)
            if len(set(copies)) >= 10 and (train.continuous or len(copies) >= 3 * by_chance):
                equal = max(equal, len(copies))
        if equal < 10:
            return None
        batches = self.run.limits().batches * self.run.ranks.world_size
        part = train.batches / batches if train.batches < batches < math.inf else 1
        share = min(1, equal / len(validation) / part)
        finding = equal_samples(equal, len(validation), len(train.hashes), share if part < 1 else None)
        # One of several validation loaders may be meant to measure the fit.
        several = sum(loader.stage is Stage.VALIDATE for loader in self.run.loaders.active) > 1
        certain = share >= 0.03 and len(train.hashes) / part >= 200 and not (several and share > _NEARLY_ALL)
        return finding if certain else severity.as_note(finding)


def _is_continuous(tensor: Tensor) -> bool:
    values = sketches.thinned(tensor).tolist()
    return tensor.is_floating_point() and len(values) >= 32 and len(set(values)) > 0.9 * len(values)
