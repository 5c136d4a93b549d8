"""A run that blows up, and the fix that its finding prints."""

import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.optim import lr_scheduler

from lightning_debugkit import DebugKit, DebugKitError
from tests.helpers import Model, alarms, mlp, trainer
from tests.nonfinite.cases import poisoned, reconstruction, root, with_switch
from tests.nonfinite.fix_rig import accuracy, batches, clouds, fit, run, stopped, worst_finding


def regression(self, batch):
    return F.mse_loss(self.net(batch[0]), torch.eye(4)[batch[1]])


def with_rate(lr):
    torch.manual_seed(0)
    return Model(regression, optimizer=lambda weights: torch.optim.SGD(weights, lr=lr))


def rises_late(lr=0.1):
    """The rate becomes a hundred times as high after the third epoch."""

    def optimizer(weights):
        sgd = torch.optim.SGD(weights, lr=lr)
        return [sgd], [lr_scheduler.LambdaLR(sgd, lambda epoch: 100 if epoch >= 3 else 1)]

    torch.manual_seed(0)
    return Model(regression, optimizer=optimizer)


def diverge(model, **options):
    with pytest.raises(DebugKitError) as caught:
        saver = ModelCheckpoint("kept", **options)
        trainer(DebugKit(), saver, max_epochs=9, enable_checkpointing=True).fit(model, batches())
    assert caught.value.finding.code == "divergence"
    return caught.value.finding


def test_a_checkpoint_from_after_the_loss_took_off_is_not_offered():
    finding = diverge(rises_late(), every_n_train_steps=1)
    assert "Start again, or from a checkpoint of before that step" in str(finding)
    assert "at learning rate 10:" in finding.message
    assert "the learning rate has risen from 0.1 to 10" in finding.notes
    assert not list(Path().rglob("last-good.ckpt"))


def test_the_weights_from_before_the_loss_took_off_are_offered():
    finding = diverge(rises_late(), save_top_k=-1, every_n_train_steps=2)
    (code,) = re.findall(r"call (.+), and fit without ckpt_path", str(finding))
    run(code, model=(model := rises_late(0.01)))
    assert accuracy(model) > 0.9


@pytest.mark.parametrize("lr", [1, 300])
def test_the_rate_that_is_suggested_learns(lr):
    (lower,) = re.findall(r"try (\S+) or less", worst_finding(with_rate(lr), max_epochs=9).fix)
    assert alarms(fit(model := with_rate(float(lower)), batches(), max_epochs=8)) == []
    assert accuracy(model) > 0.9


def test_inputs_that_are_not_normalised_come_first():
    x, y = clouds()
    x = 500 + 200 * x
    finding = worst_finding(with_rate(0.1), batches(x, y))
    assert finding.fix.startswith("standardise batch[0]")
    assert "(x - mean) / std" in finding.fix
    fit(model := with_rate(0.1), batches(x := (x - x.mean(0)) / x.std(0), y), max_epochs=8)
    assert accuracy(model, x, y) > 0.9


def test_inputs_that_the_step_scales_are_not_blamed():
    x, y = clouds()
    model = with_rate(10)
    model.step = lambda self, batch: regression(self, (batch[0] / 200, batch[1]))
    assert worst_finding(model, batches(200 * x, y)).fix.startswith("lower the learning rate")


def test_the_rate_for_an_exponential_loss_still_learns():
    def build(lr):
        model = with_rate(lr)
        model.step = lambda self, batch: (2 * F.cross_entropy(self.net(batch[0]), batch[1])).exp()
        return model

    (lower,) = re.findall(r"try (\S+) or less", worst_finding(build(0.5)).fix)
    fit(model := build(float(lower)), batches(), max_epochs=16)
    assert accuracy(model) > 0.8


def test_a_flipped_sign_is_not_blamed_on_the_rate():
    model = with_rate(0.1)
    model.step = lambda self, batch: -regression(self, batch)
    finding = worst_finding(model, max_epochs=20)
    assert finding.fix.startswith("check the sign")


def test_one_extreme_value_is_not_blamed_on_the_rate():
    x, y = clouds()
    x[200, 2] = -1e8
    assert "first mend what the loss-spike warning names" in worst_finding(with_rate(0.1), batches(x, y)).fix


def test_one_outlier_is_no_divergence():
    model = Model(lambda self, batch: F.mse_loss(self.net(batch[0]), batch[0]), mlp(8))
    finding = stopped(model, poisoned(value=1e30))
    assert finding.code == "nonfinite-forward"


def test_a_singular_operation_after_a_jump_or_after_healthy_growth_is_no_divergence():
    def jump(self, batch):
        return root(self, batch) * (1e5 if self.global_step == 4 else 1)

    def large_targets(self, batch):
        outputs = self.net(batch[0])
        return (outputs - 1e4).pow(2).mean() + (outputs * batch[2]).abs().sqrt().mean()

    assert stopped(Model(jump, optimizer=torch.optim.Adam), with_switch()).code == "nonfinite-gradient"
    assert stopped(Model(large_targets, nn.Linear(8, 1)), with_switch()).code == "nonfinite-gradient"


def test_divergence_names_the_highest_learning_rate():
    def optimizer(weights):
        first, *others = weights
        return torch.optim.SGD([{"params": [first], "lr": 1e-3}, {"params": others, "lr": 30}])

    assert "learning rate 30" in stopped(Model(reconstruction, mlp(8), optimizer), max_epochs=20).message


@pytest.mark.parametrize("lr", [3, 100])
def test_divergence_within_the_short_range_of_fp16(lr):
    model = Model(reconstruction, mlp(8), lambda weights: torch.optim.SGD(weights, lr=lr))
    assert stopped(model, precision="16-true", max_epochs=20).code == "divergence"
