import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.helpers import Model, alarms
from tests.labels.cases import assert_warns, fit

WARNINGS = {
    "built-in": (
        "silent-broadcast",
        lambda z, y: F.mse_loss(z[:, :1], y.float()),
        lambda z, y: F.mse_loss(z[:, 0], y.float()),
    ),
    "a target that was broadcast before": (
        "silent-broadcast",
        lambda z, y: F.smooth_l1_loss(z[:, :1], y[:, None] + z.detach().amax(1)),
        lambda z, y: F.smooth_l1_loss(z[:, :1], y[:, None] + z.detach().amax(1, keepdim=True)),
    ),
    "one output for several columns": (
        "silent-broadcast",
        lambda z, y: F.mse_loss(z[:, :1], F.one_hot(y, 4).float()),
        lambda z, y: F.mse_loss(z, y[:, None] / 3) + F.mse_loss(z.mean(1, keepdim=True), z),
    ),
    "hand-written": (
        "silent-broadcast",
        lambda z, y: ((z[:, :1] - y) ** 2).mean(),
        lambda z, y: ((z[:, 0, None] - y) ** 2).mean() + (z[:, :1] - z[:, 1]).abs().mean(),
    ),
    "hand-written product": (
        "silent-broadcast",
        lambda z, y: -(y * F.logsigmoid(z[:, :1])).mean(),
        lambda z, y: -(y * F.logsigmoid(z[:, 0])[:, None]).mean() + (z[:, :1] * y).detach().mean(),
    ),
}


@pytest.mark.parametrize("name", WARNINGS)
def test_a_silent_fault_warns_and_its_near_miss_does_not(name):
    assert_warns(*WARNINGS[name])


def test_learned_frequencies_may_be_as_many_as_the_samples():
    def step(self, batch):
        time = batch[0][:, :1]
        return self.net((time * self.scale.exp()).sin() + (time - self.scale.tanh())).mean()

    assert alarms(fit(Model(step, scale=nn.Parameter(torch.randn(8))))) == []
