import pytest
import torch
import torch.nn.functional as F

from tests.helpers import Model, alarms, line_of, loader, mlp, only
from tests.labels.cases import BCE, CE, LOGITS, assert_suspect, assert_warns, fit, model, worst

WARNINGS = {
    "log_softmax over the batch": (
        "wrong-activation",
        lambda z, y: F.nll_loss(z.log_softmax(0), y),
        lambda z, y: F.nll_loss((z @ z.T).log_softmax(0), y) + F.nll_loss(z.log_softmax(1)[:, :2], y % 2),
    ),
    "softmax": ("wrong-activation", lambda z, y: CE(z.softmax(1), y), lambda z, y: CE(z.log_softmax(1), y)),
    "sigmoid": (
        "wrong-activation",
        lambda z, y: LOGITS(z.sigmoid()[:, 0], y / 3),
        lambda z, y: LOGITS(z[:, 0], y / 3) + 0 * z.sigmoid().sum(),
    ),
    "sigmoid into cross entropy": (
        "wrong-activation",
        lambda z, y: CE(z.sigmoid(), y),
        lambda z, y: CE(z * z.sigmoid(), y),
    ),
    "logits in NLL": (
        "wrong-activation",
        lambda z, y: F.nll_loss(z, y),
        lambda z, y: F.nll_loss((z.softmax(1) + 1e-8).log(), y),
    ),
    "probabilities in NLL": (
        "wrong-activation",
        lambda z, y: F.nll_loss(z.softmax(1), y),
        lambda z, y: F.nll_loss((1 - z.softmax(1)) ** 2 * z.log_softmax(1), y),
    ),
    "targets that a sigmoid cannot reach": (
        "wrong-activation",
        lambda z, y: F.mse_loss(z[:, 0].sigmoid(), y + 1.5),
        lambda z, y: F.mse_loss(z[:, 0].sigmoid(), y / 2.8 - 0.05),
    ),
    "negative targets after a relu": (
        "wrong-activation",
        lambda z, y: F.l1_loss(z[:, 0].relu(), y - 2.5),
        lambda z, y: F.l1_loss(z[:, 0].relu(), y + 0.5) + F.mse_loss(z.tanh(), 9 * z.detach()),
    ),
    "one class": (
        "one-class-softmax",
        lambda z, y: CE(z[:, :1], (y > 1).float()[:, None]),
        lambda z, y: CE(z[:, :1], y * 0) + CE(z, y),
    ),
}


@pytest.mark.parametrize("name", WARNINGS)
def test_a_silent_fault_warns_and_its_near_miss_does_not(name):
    assert_warns(*WARNINGS[name])


SUSPECTS = {
    "relu on the logits": ("wrong-activation", lambda z, y: CE(z.relu(), y)),
    "symmetric cross entropy": ("wrong-activation", lambda z, y: 0.1 * CE(z, y) + 4 * F.nll_loss(z.softmax(1), y)),
    "mean absolute error": ("wrong-activation", lambda z, y: 1 + F.nll_loss(z.softmax(1), y)),
}


@pytest.mark.parametrize("name", SUSPECTS)
def test_what_correct_programs_also_do_is_a_note(name):
    assert_suspect(*SUSPECTS[name])


def test_softmax_on_the_validation_path_only():
    def step(self, batch):
        logits = self.net(batch[0])
        return CE(logits if self.training else logits.softmax(1), batch[1])

    report = fit(Model(step), loader(), loader(), num_sanity_val_steps=0)
    assert only(report, "wrong-activation").stage == "validate"


@pytest.mark.parametrize(("outputs", "expected"), [(1, ["one-class-softmax"]), (2, [])])
def test_a_softmax_over_one_output_before_bce(outputs, expected):
    def step(self, batch):
        return BCE(self.net(batch[0]).softmax(1)[:, 0], (batch[1] > 1).float())

    assert alarms(fit(Model(step, mlp(outputs)))) == expected


@pytest.mark.parametrize(
    "twice", [lambda z: z.softmax(1).log_softmax(1).exp(), lambda z: F.logsigmoid(z.sigmoid()).exp()]
)
def test_an_activation_applied_again_inside_the_loss(twice):
    report = fit(model(lambda z, y: 1 - (twice(z) * F.one_hot(y, 4)).mean()))
    assert only(report, "wrong-activation").module == "net.3"


HEALTHY = {
    "twice for a metric": lambda z, y: F.cross_entropy(z, y) + z.sigmoid().sigmoid().mean().detach(),
    "over another dimension": lambda z, y: z.softmax(1).softmax(0)[0].sum(),
    "over chosen experts": lambda z, y: z.softmax(1)[:, :2].softmax(1)[:, 0].mean(),
    "an ensemble": lambda z, y: F.nll_loss(torch.logaddexp(z.log_softmax(1), (9 * z).log_softmax(1)), y),
}


@pytest.mark.parametrize("name", HEALTHY)
def test_activations_that_only_look_wrong(name):
    assert alarms(fit(model(HEALTHY[name]))) == []


def test_an_activation_over_the_wrong_axis_is_the_line_at_fault():
    def step(self, batch):
        scores = self.net(batch[0]).log_softmax(0)
        return F.nll_loss(scores, batch[1])

    assert line_of(worst(Model(step))) == "scores = self.net(batch[0]).log_softmax(0)"
