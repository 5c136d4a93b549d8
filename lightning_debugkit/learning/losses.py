"""The history of the training loss, in bounded memory."""

from __future__ import annotations

import math
from collections import deque
from itertools import pairwise
from statistics import fmean, median

from torch import Tensor

from lightning_debugkit.compat import is_plain
from lightning_debugkit.run import reductions

_MAX_POINTS = 1024
_FIRST = 8
_RECENT = 32
_SHORT_RUN = 20


class LossHistory:
    """The first losses, and the means of equally long stretches of all.

    Attributes:
        unread: Losses that wait for `read`, so that an accelerator need not be asked in each step.
        first: The first few losses.
        factor: What each loss is multiplied by, to undo the loop's division by the batches of one update.
    """

    def __init__(self) -> None:
        self.unread: list[float | Tensor] = []
        self.first: list[float] = []
        self._recent: deque[float] = deque(maxlen=_RECENT)
        self.latest: float | Tensor = math.nan
        self.last_batch = -1
        self.several_in_a_batch = False
        self.count = 0
        self.factor = 1
        self.peak = -math.inf
        self._points: list[float] = []
        self._stretch: list[float] = []
        self._stretch_length = 1

    def take(self, new: deque[tuple[int, float | Tensor]]) -> None:
        """Move the first loss of each batch out of the run's queue."""
        while new:
            batch, loss = new.popleft()
            if batch == self.last_batch:
                self.several_in_a_batch = True
            elif isinstance(loss, float) or (isinstance(loss, Tensor) and is_plain(loss)):
                self.last_batch = batch
                self.latest = loss.reshape(()) if isinstance(loss, Tensor) else loss
                self.unread.append(self.latest)

    def read(self) -> None:
        from_device = iter(reductions.read([loss for loss in self.unread if isinstance(loss, Tensor)]))
        values = [next(from_device) if isinstance(loss, Tensor) else loss for loss in self.unread]
        self.unread = []
        for value in (self.factor * value for value in values if math.isfinite(value)):
            self.count += 1
            self.peak = max(self.peak, value)
            if len(self.first) < _FIRST:
                self.first.append(value)
            self._recent.append(value / self.factor)
            self._stretch.append(value)
            if len(self._stretch) == self._stretch_length:
                self._points.append(sum(self._stretch) / self._stretch_length)
                self._stretch = []
            if len(self._points) == _MAX_POINTS:
                self._points = [sum(self._points[start : start + 2]) / 2 for start in range(0, _MAX_POINTS, 2)]
                self._stretch_length *= 2

    def multiply(self, factor: int) -> None:
        """Set `factor`, also for the losses so far."""
        self.factor = factor
        self.peak *= factor
        for values in (self.first, self._points, self._stretch):
            values[:] = [factor * value for value in values]

    @property
    def start(self) -> float:
        return fmean(self.first[: max(1, self.count // 10)])

    @property
    def end(self) -> float:
        """The mean of the last tenth."""
        return fmean(self._points[-max(1, len(self._points) // 10) :])

    @property
    def late_median(self) -> float:
        return median(self._points[-max(1, len(self._points) // 4) :])

    @property
    def recent_low(self) -> float:
        """The level that nine in ten recent losses stay above."""
        return self.factor * sorted(self._recent)[len(self._recent) // 10]

    def quarters(self) -> list[float]:
        size = len(self._points) // 4
        return [fmean(self._points[-size * part :][:size]) for part in (4, 3, 2, 1)]

    def noise(self) -> float:
        """The standard error of the difference between two quarters."""
        size = len(self._points) // 4
        return 1.25 * fmean(abs(after - before) for before, after in pairwise(self._points[size:])) / math.sqrt(size)

    def improved(self) -> bool | None:
        """Whether the loss has fallen by more than its noise; ``None`` where the run is too short to tell."""
        if self.count < _FIRST:
            return None
        first, _, _, last = self.quarters()
        steadily = first - last > max(2.5 * self.noise(), 0.02 * abs(first))
        at_once = self.start - self.end > max(8 * self.noise(), 0.2 * abs(self.start))
        if (steadily or at_once) and self.end < self.start:
            return True
        return False if self.count >= _SHORT_RUN else None

    def is_falling(self, by: float) -> bool:
        """Whether the last quarter lies below one of the two before it, by more than the noise and this share."""
        _, second, third, last = self.quarters()
        least = by * abs(last)
        return second - last > max(3 * self.noise(), least) or third - last > max(2.5 * self.noise(), least)

    def is_rising(self) -> bool:
        margin = 2 * self.noise()
        return self.end > 1.5 * self.start and all(b - a > margin for a, b in pairwise(self.quarters()))
