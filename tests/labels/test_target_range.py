import pytest
import torch
import torch.nn.functional as F

from tests.helpers import data, loader, only
from tests.labels.cases import BCE, CE, LOGITS, assert_stops, assert_suspect, assert_warns, fit, model

ERRORS = {
    "0/255": (
        "target-range",
        "255",
        lambda z, y: BCE(z[:, 0].sigmoid(), y % 2 * 255.0),
        lambda z, y: BCE(z[:, 0].sigmoid(), y / 3),
    ),
}


@pytest.mark.parametrize("name", ERRORS)
def test_a_call_that_fails_is_explained(name):
    assert_stops(*ERRORS[name])


WARNINGS = {
    "0/255 with logits": (
        "target-range",
        lambda z, y: LOGITS(z[:, 0], y % 2 * 255.0) * 1e-3,
        lambda z, y: LOGITS(z[:, 0], y % 2 * 255.0, reduction="none")[y % 2 == 0].mean(),
    ),
    "unreduced": (
        "target-range",
        lambda z, y: LOGITS(z[:, 0], y - 1.0, reduction="none").mean(),
        lambda z, y: LOGITS(z[:, 0], y - 1.0, weight=((y == 1) | (y == 2)).float()),
    ),
    "logits as soft targets": (
        "target-range",
        lambda z, y: CE(z, 2.0 * F.one_hot(y, 4) - 0.5),
        lambda z, y: CE(z, F.one_hot(y, 4) * 0.8 + 0.05),
    ),
}


@pytest.mark.parametrize("name", WARNINGS)
def test_a_silent_fault_warns_and_its_near_miss_does_not(name):
    assert_warns(*WARNINGS[name])


SUSPECTS = {
    "counts": ("target-range", lambda z, y: CE(z, 3.0 * F.one_hot(y, 4) + F.one_hot(y // 2, 4))),
    "actions times advantages": ("target-range", lambda z, y: CE(z, F.one_hot(y, 4) * (y[:, None] - 1.5))),
    "noisy labels of a GAN": ("target-range", lambda z, y: LOGITS(z[:, 0], torch.linspace(0.7, 1.2, 8))),
}


@pytest.mark.parametrize("name", SUSPECTS)
def test_what_correct_programs_also_do_is_a_note(name):
    assert_suspect(*SUSPECTS[name])


def test_a_bad_binary_target_late_in_the_epoch():
    x, y = data()
    targets = y / 3
    targets[50] = 2
    assert only(fit(model(lambda z, y: LOGITS(z[:, 0], y)), loader(x, targets)), "target-range").samples == [50]
