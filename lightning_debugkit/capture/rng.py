"""The state of the global random generators."""

from __future__ import annotations

import ctypes
import os
import random
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch

RngState = dict[str, Any]

_CPU = torch.device("cpu")
_TWISTER = ctypes.c_char * (625 * 4)


class _Twister:
    """The state of a Mersenne Twister, taken anew only when its memory has changed.

    Asking NumPy or ``random`` for it costs more than all else that is kept of a step, and most steps draw from neither.
    """

    def __init__(self, owner: Callable[[], Any], address: Callable[[Any], int | None], read: Callable[[], Any]) -> None:
        self._owner, self._address, self._read = owner, address, read
        self._generator: Any = None
        self._view: Any = None
        self._memory: bytes | None = None
        self._state: Any = None

    def memory(self) -> bytes | None:
        if (generator := self._owner()) is not self._generator:
            address = self._address(generator)
            self._generator, self._view = generator, address and _TWISTER.from_address(address)
        return self._view.raw if self._view else None

    def state(self) -> Any:
        if (memory := self.memory()) is None or memory != self._memory:
            self._memory, self._state = memory, self._read()
        return self._state


def _numpy_address(generator: Any) -> int | None:
    return generator.ctypes.state_address if isinstance(generator, np.random.MT19937) else None


def _python_address(generator: Any) -> int | None:
    """In CPython the position and the 624 words follow the object's header."""
    size = getattr(random.Random.__base__, "__basicsize__", 0) - object.__basicsize__
    known_layout = sys.implementation.name == "cpython" and 0 <= size - ctypes.sizeof(_TWISTER) < 8
    return id(generator) + object.__basicsize__ if known_layout else None


_NUMPY = _Twister(np.random.get_bit_generator, _numpy_address, partial(np.random.get_state, legacy=False))  # type: ignore[attr-defined]
_PYTHON = _Twister(partial(getattr, random.getstate, "__self__"), _python_address, random.getstate)


def is_seeded() -> bool:
    """Whether the user has asked for a run that can be repeated."""
    return (
        "PL_GLOBAL_SEED" in os.environ or torch.are_deterministic_algorithms_enabled() or torch.initial_seed() < 2**32
    )


def get_state(device: torch.device | None = None) -> RngState:
    """The state of torch, NumPy, ``random`` and, if one is given, an accelerator. It launches no kernel."""
    state = {"torch": torch.default_generator.get_state(), "numpy": _NUMPY.state(), "python": _PYTHON.state()}
    if device is not None and device != _CPU and hasattr(backend := _backend(device), "get_rng_state"):
        state["device"] = backend.get_rng_state(device)
    return state


def set_state(state: RngState, device: torch.device | None = None) -> None:
    torch.set_rng_state(state["torch"])
    np.random.set_state(state["numpy"])
    random.setstate(state["python"])
    if device is not None and "device" in state and hasattr(backend := _backend(device), "set_rng_state"):
        backend.set_rng_state(state["device"], device)


@contextmanager
def preserved(device: torch.device | None = None) -> Iterator[None]:
    """Undo whatever the block draws."""
    state = get_state(device) | {"numpy": np.random.get_state(legacy=False), "python": random.getstate()}
    try:
        yield
    finally:
        set_state(state, device)


def fingerprint() -> tuple[Any, ...]:
    """A value that changes whenever a number is drawn on the host."""
    return bytes(torch.get_rng_state().numpy()), _NUMPY.memory() or repr(_NUMPY.state()), random.getstate()


def _backend(device: torch.device) -> Any:
    return None if device.type == "cpu" else getattr(torch, device.type, None)
