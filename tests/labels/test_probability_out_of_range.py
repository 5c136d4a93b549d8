import pytest
import torch

from tests.labels.cases import BCE, CE, assert_stops

ERRORS = {
    "logits in BCE": ("probability-out-of-range", "with_logits", lambda z, y: BCE(z[:, 0] - 1, y / 3), None),
    "bernoulli": (
        "probability-out-of-range",
        "sigmoid",
        lambda z, y: CE(z * torch.bernoulli(z.detach() + 1), y),
        lambda z, y: CE(z * torch.bernoulli(z.detach().sigmoid()), y),
    ),
    "multinomial": (
        "probability-out-of-range",
        "softmax",
        lambda z, y: CE(z, z.multinomial(1)[:, 0]),
        lambda z, y: CE(z, z.exp().multinomial(1)[:, 0]),
    ),
}


@pytest.mark.parametrize("name", ERRORS)
def test_a_call_that_fails_is_explained(name):
    assert_stops(*ERRORS[name])
