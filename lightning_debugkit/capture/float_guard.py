"""Keeping NaN out of the few kernels that assert on floats.

Such a NaN depends on the weights, which are lost with the device, so no replay could find its origin. The guard
swaps it for a harmless value and leaves a mark that is read with the step's loss. It adds no read of its own, and
changes neither finite values nor their gradients.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from lightning_debugkit.capture.steps import Step
from lightning_debugkit.compat import torch as compat

GUARDED = ("binary_cross_entropy",)
"""The guarded operations that the probe sees before the guard does."""

_TARGETS = ((compat.functional_kernels, "binary_cross_entropy", 2), (torch, "multinomial", 1), (torch, "bernoulli", 1))


class FloatGuard:
    """Replaces those functions for the length of each step, outside compiled code."""

    def __init__(self) -> None:
        self._step: Step | None = None
        self._originals = [getattr(owner, name) for owner, name, _ in _TARGETS]
        self._guards = [
            self._guard(function, target[2]) for function, target in zip(self._originals, _TARGETS, strict=True)
        ]

    @contextmanager
    def guarding(self, step: Step) -> Iterator[None]:
        self._step = step
        self._install()
        try:
            with compat.around_compiled_code(self._remove, self._install):
                yield
        finally:
            self._remove()
            self._step = None

    @contextmanager
    def paused(self) -> Iterator[None]:
        step, self._step = self._step, None
        try:
            yield
        finally:
            self._step = step

    def _install(self) -> None:
        for (owner, name, _), function in zip(_TARGETS, self._guards, strict=True):
            setattr(owner, name, function)

    def _remove(self) -> None:
        for (owner, name, _), function in zip(_TARGETS, self._originals, strict=True):
            setattr(owner, name, function)

    def _guard(self, function: Callable[..., Tensor], operands: int) -> Callable[..., Tensor]:
        def guarded(*args: Any, **kwargs: Any) -> Tensor:
            return function(*map(self._finite, args[:operands]), *args[operands:], **kwargs)

        return guarded

    def _finite(self, operand: Any) -> Any:
        if self._step is None or not isinstance(operand, Tensor):
            return operand
        if not operand.is_floating_point() or not compat.is_plain(operand):
            return operand
        self._step.guarded.append(operand.detach().sum(dtype=torch.promote_types(operand.dtype, torch.float32)))
        return operand.nan_to_num(0.5, 0.5, 0.5)
