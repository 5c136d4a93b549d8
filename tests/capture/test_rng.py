import random

import numpy as np
import pytest
import torch

from lightning_debugkit.capture import rng


def draws():
    return random.random(), np.random.rand(), torch.rand(()).item()


@pytest.mark.parametrize("count", [0, 1, 311, 312, 700])
def test_the_kept_state_is_never_stale(count):
    rng.get_state()
    for _ in range(count):
        draws()
    state, expected = rng.get_state(), draws()
    rng.set_state(state)
    assert draws() == expected


@pytest.mark.parametrize("draw", [random.random, np.random.rand, lambda: torch.rand(())])
def test_the_fingerprint_shows_each_generator(draw):
    before = rng.fingerprint()
    with rng.preserved():
        draw()
        assert rng.fingerprint() != before
    assert rng.fingerprint() == before
