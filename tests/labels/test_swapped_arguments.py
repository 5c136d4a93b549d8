import pytest
import torch.nn.functional as F

from tests.labels.cases import CE, LOGITS, assert_stops, assert_suspect, assert_warns, model, stopped

ERRORS = {
    "labels first": ("swapped-arguments", "swap", lambda z, y: CE(y, z), lambda z, y: CE(z, y)),
    "labels first in NLL": ("swapped-arguments", "swap", lambda z, y: F.nll_loss(y, z.log_softmax(1)), None),
    "integer binary labels first": ("swapped-arguments", ".float()", lambda z, y: LOGITS(y % 2, z[:, 0]), None),
}


@pytest.mark.parametrize("name", ERRORS)
def test_a_call_that_fails_is_explained(name):
    assert_stops(*ERRORS[name])


WARNINGS = {
    "one-hot labels first": (
        "swapped-arguments",
        lambda z, y: CE(F.one_hot(y, 4).float(), z),
        lambda z, y: CE(z, y) + CE(F.one_hot(y, 4).float().clamp(min=1e-4).log(), z.softmax(1)),
    ),
    "binary labels first": (
        "swapped-arguments",
        lambda z, y: LOGITS((y > 1).float(), z[:, 0]),
        lambda z, y: LOGITS(z[:, 0], z[:, 1].sigmoid()),
    ),
}


@pytest.mark.parametrize("name", WARNINGS)
def test_a_silent_fault_warns_and_its_near_miss_does_not(name):
    assert_warns(*WARNINGS[name])


SUSPECTS = {
    "reverse cross entropy": ("swapped-arguments", lambda z, y: CE(z, y) + CE(F.one_hot(y, 4).float(), z.softmax(1))),
}


@pytest.mark.parametrize("name", SUSPECTS)
def test_what_correct_programs_also_do_is_a_note(name):
    assert_suspect(*SUSPECTS[name])


def test_swapped_arguments_that_torch_refuses_are_printed_once(log):
    stopped(model(ERRORS["labels first"][2]))
    assert sum("got the labels as its first" in line for line in log) == 1
