"""A loss that does not fall, and the run's last line."""

import pytest
import torch
import torch.nn.functional as F

from lightning_debugkit import DebugKit, LearningCheck, Report
from tests.helpers import alarms, fit
from tests.learning.faults import gan
from tests.learning.parts import CE, Run, adam, blobs, model, shuffled


def unlearnable(count):
    return Run(model(optimizer=adam(1e-3)), shuffled(torch.randn(count, 8), torch.randint(4, (count,))))


def test_min_steps():
    assert alarms(unlearnable(2048).fit(LearningCheck())) == []
    report = unlearnable(2048).fit(LearningCheck(min_steps=60))
    assert alarms(report) == ["not-learning"]
    assert "more training may be the answer" in report.worst.message


def test_the_last_line_of_a_run_that_learns(log):
    loss = Report.load(Run(model()).fit(DebugKit()).directory).loss
    assert loss["start"] > 1 > 2 * loss["end"]
    assert "run finished, no problems found" in log[-1]
    assert f"training loss: {loss['start']:.3g} at the start, {loss['end']:.3g} at the end of 20 batches" in log[-1]
    assert "learning" in log[-1].partition("checked: ")[2]


@pytest.mark.parametrize(("count", "words"), [(128, "too short"), (960, "did not improve"), (2048, "than chance")])
def test_the_last_line_of_a_run_that_does_not(count, words, log):
    unlearnable(count).fit()
    assert words in log[-1].splitlines()[0]


def test_a_slowly_falling_loss_is_not_called_chance(log):
    run = Run(model(optimizer=adam(2e-4)), shuffled(*blobs(2048)))
    assert alarms(run.fit(LearningCheck(min_steps=60))) == []
    assert "chance" not in log[-1]


def contrastive(self, batch):
    one, other = (F.normalize(self.net(torch.randn_like(batch[0]) + 0 * batch[0])) for _ in range(2))
    return CE(one @ other.T, torch.arange(len(one)))


def policy_gradient(self, batch):
    return (self.net(batch[0]).log_softmax(1).amax(1) * torch.randn(len(batch[0]))).mean()


@pytest.mark.parametrize("build", [gan, lambda: model(contrastive), lambda: model(policy_gradient)])
def test_no_complaint_about_a_loss_that_need_not_fall(build, log):
    report = Run(build(), options={"max_epochs": 3}, learning={"min_steps": 50}).fit()
    assert report.loss["checked"] is False
    assert "no problems found" in log[-1]


@pytest.mark.parametrize("every", [20, 200])
def test_bad_samples_are_blamed_and_not_the_learning_rate(every):
    x = torch.randn(2048, 8)
    y = x[:, :1].clone()
    y[::every] = -999
    module = model(lambda self, batch: F.mse_loss(self.net(batch[0]), batch[1]), torch.nn.Linear(8, 1))
    assert alarms(fit(module, shuffled(x, y, batch_size=16), max_epochs=2)) == ["loss-spike"]


@pytest.mark.parametrize(("signal", "expected"), [(0.6, []), (0, ["not-learning"])])
def test_noisy_labels_allow_a_loss_only_a_little_below_chance(signal, expected):
    x = torch.randn(128 * 140, 8)
    y = (torch.rand(len(x), 1) < (signal * x[:, :1]).sigmoid()).float()
    module = model(lambda self, b: F.binary_cross_entropy_with_logits(self.net(b[0]), b[1]), torch.nn.Linear(8, 1))
    assert alarms(Run(module, shuffled(x, y, batch_size=128)).fit(LearningCheck(min_steps=128))) == expected
