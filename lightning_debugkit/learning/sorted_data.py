"""Training data that comes one class after another."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from lightning_debugkit.codes import Code
from lightning_debugkit.findings import Finding, listed
from lightning_debugkit.learning.base import LearningMonitor, in_order, sample_fields
from lightning_debugkit.learning.calls import BatchFields
from lightning_debugkit.run.run import Run
from lightning_debugkit.run.steps import Step
from lightning_debugkit.trees import KeyPath, path_name

SORTED_DATA = Code(
    "sorted-data",
    detects="Training batches that hold one class after another.",
    matters="The model forgets each class while it trains on the next.",
    example="DataLoader(ImageFolder(root), batch_size=32)  # no shuffle",
    fix="pass shuffle=True to the training DataLoader; shuffle an IterableDataset's files or rows yourself",
    stops_learning=True,
)


def sorted_by_class(name: str, lengths: Sequence[int]) -> Finding:
    return SORTED_DATA.finding(
        f"the training data is sorted by {name} and not shuffled: {len(lengths)} classes came one after another, in "
        f"blocks of {listed(lengths, 5)} samples"
    )


def are_long_blocks(lengths: Sequence[int], batch_size: int) -> bool:
    """Whether blocks of one class each are so long that most batches hold only one or two."""
    least = 2 * batch_size if len(lengths) < 5 else batch_size / 2
    return len(lengths) > 1 and sorted(lengths)[-2] >= least


class SortedDataMonitor(LearningMonitor):
    """Counts the first epoch's labels on the host, until a class comes back after another."""

    title = "sorted data"
    order = 222
    needs_real_fit = True

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._blocks: dict[KeyPath, Counter[float]] = {}
        """For each field in which no class has come back, the length of each class's block."""
        self._batch_size = 0

    def on_batch_start(self, step: Step) -> None:
        if not step.training or (step.number and not self._blocks) or self.run.disposable:
            return
        labels = {path: tensor for path, tensor in sample_fields(step).items() if tensor.numel() == len(tensor)}
        if not step.number and labels:
            self._blocks = {path: Counter() for path in labels}
            self._batch_size = min(map(len, labels.values()))
            self.checked("the labels, until they mixed")
        for path, blocks in list(self._blocks.items()):
            is_class = path in labels and (path in self.run.shared(BatchFields).classes or step.number < 2)
            if not is_class or in_order(step) is False or not _extend(blocks, labels[path].flatten().tolist()):
                del self._blocks[path]
        self.run.sample_next |= bool(self._blocks)

    def on_train_epoch_end(self) -> None:
        while self._blocks:
            path, blocks = self._blocks.popitem()
            lengths = list(blocks.values())
            if sum(lengths) >= max(100, 4 * self._batch_size) and are_long_blocks(lengths, self._batch_size):
                self.emit_once(sorted_by_class(path_name(path), lengths))


def _extend(blocks: Counter[float], labels: list[float]) -> bool:
    """Count more labels. Returns whether they still come in a few blocks."""
    for label in labels:
        if label in blocks and label != next(reversed(blocks)):
            return False
        blocks[label] += 1
    return len(blocks) <= min(4096, 2 + blocks.total() / 4)
