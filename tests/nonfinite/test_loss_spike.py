"""Spikes of the loss, and the noise of healthy runs that is none."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lightning_debugkit import DebugKit, Report, watch
from tests.helpers import Model, alarms, assert_unchanged_by_kit, loader, only, same_state
from tests.nonfinite.cases import scaler
from tests.nonfinite.fix_rig import clouds, fit, stopped
from tests.processes import run_script


def table(*bad_rows, field=1, count=320):
    generator = torch.Generator().manual_seed(1)
    x = torch.randn(count, 8, generator=generator)
    fields = [x, x[:, :1] - x[:, 1:2] + 0.3 * torch.randn(count, 1, generator=generator)]
    fields[field][list(bad_rows), 0] = -9999
    return fields


def regression(factor=lambda step: 1, optimizer=lambda weights: torch.optim.Adam(weights, 0.03)):
    torch.manual_seed(0)

    def step(self, batch):
        return F.mse_loss(self.net(batch[0]), batch[1]) * factor(self.global_step)

    return Model(step, nn.Linear(8, 1), optimizer)


def spikes(report):
    return [finding for finding in report.findings if finding.code == "loss-spike"]


@pytest.mark.parametrize(("field", "options"), [(0, {"accumulate_grad_batches": 2}), (1, {"gradient_clip_val": 1.0})])
def test_the_sample_and_its_field_are_named_and_so_is_its_return(field, options):
    finding = only(fit(regression(), loader(*table(200, field=field)), max_epochs=2, **options), "loss-spike")
    assert (finding.severity, finding.samples, finding.batch_idx) == ("warning", [200], 25)
    assert f"batch[{field}] holds -9999" in finding.message
    assert "the same sample, 200, caused it again in epoch 1" in finding.notes
    assert len(finding.evidence["spike_steps"]) == 2


@pytest.mark.parametrize(("clip", "words"), [(1.0, "the loss has recovered"), (None, "the loss has not recovered")])
def test_whether_the_loss_has_recovered(clip, words):
    model = regression(optimizer=lambda weights: torch.optim.SGD(weights, 0.03))
    assert words in str(only(fit(model, loader(*table(200)), gradient_clip_val=clip), "loss-spike"))


def test_a_warning_changes_nothing_and_strict_stops_before_the_update():
    assert spikes(assert_unchanged_by_kit(lambda: (regression(), loader(*table(200))), max_epochs=1))
    assert stopped(model := regression(), loader(*table(200)), kit=DebugKit(strict=True)).samples == [200]
    fit(reference := regression(), loader(*table()), max_steps=25)
    assert same_state(model, reference)


def test_without_an_outlier_the_whole_batch_is_named():
    finding = only(fit(regression(lambda step: 1e4 if step == 25 else 1), loader(*table())), "loss-spike")
    assert (finding.step, finding.samples) == (25, list(range(200, 208)))


def test_a_gradient_norm_that_jumps_while_the_loss_does_not():
    class Steep(Model):
        def on_after_backward(self):
            self.net.weight.grad *= 1e4 if self.global_step == 25 else 1

    model = regression()
    finding = only(fit(Steep(model.step, model.net, model.make_optimizer), loader(*table())), "loss-spike")
    assert "the gradient norm jumped" in finding.message


@pytest.mark.parametrize("options", [lambda: {"gradient_clip_val": 1.0}, lambda: {"plugins": scaler(2.0**-4)}])
def test_skip_is_as_if_the_batch_had_not_been_there(options):
    x, y = table()
    kept = [row for row in range(320) if row // 8 != 25]
    fit(reference := regression(), loader(x[kept], y[kept]), max_epochs=2, **options())
    kit = DebugKit(learning={"on_spike": "skip"})
    report = fit(model := regression(), loader(*table(200)), kit=kit, max_epochs=2, **options())
    assert same_state(model, reference)
    assert only(report, "loss-spike").evidence["skipped_updates"] == 2


@pytest.mark.parametrize(
    "factor",
    [
        lambda step: 1000 if step % 16 == 0 else 1,
        lambda step: 1000 if step % 16 == 15 else 1,
        lambda step: 1000 if step >= 20 and step % 10 == 0 else 1,
        lambda step: 1000 if step >= 25 else 1,
    ],
)
def test_a_term_that_comes_every_nth_step_or_stays_is_no_spike(factor):
    assert spikes(fit(regression(factor), loader(*table(), shuffle=True))) == []


def plain_loop(term, steps):
    model = regression().net
    optimizer = torch.optim.Adam(model.parameters(), 0.03)
    with watch(model, optimizer) as kit:
        for step, (x, y) in enumerate(loader(*table(count=8 * steps))):
            optimizer.zero_grad()
            (F.mse_loss(model(x), y) + term(step)).backward()
            optimizer.step()
    return kit.report


@pytest.mark.parametrize("routine", [lambda step: 300 * (step % 16 == 15), lambda step: 300 * (step >= 20)])
def test_a_term_or_a_new_level_does_not_hide_a_spike_after_it(routine):
    report = plain_loop(lambda step: 1e7 if step == 70 else routine(step), 100)
    assert only(report, "loss-spike").evidence["spike_steps"] == [70]


@pytest.mark.parametrize(("batch", "count"), [(0, 0), (9, 1)])
def test_a_high_loss_that_fades_is_a_new_term_only_at_the_start_of_an_epoch(batch, count):
    def step(self, data):
        since = self.global_step - 2 * len(train) - batch
        return F.mse_loss(self.net(data[0]), data[1]) + (1e4 * 0.8**since if since >= 0 else 0)

    train = loader(*table(), shuffle=True)
    assert len(spikes(fit(Model(step, nn.Linear(8, 1)), train, max_epochs=4))) == count


def test_a_term_with_a_long_period_is_no_spike_when_it_comes_last():
    assert spikes(plain_loop(lambda step: 1000 * (step % 140 == 139), 430)) == []


def test_each_field_has_its_own_finding_and_its_recovery():
    x, y = table(160)
    x[200, 0] = -9999
    found = spikes(fit(regression(), loader(x, y), gradient_clip_val=1.0))
    assert sorted(finding.samples for finding in found) == [[160], [200]]
    assert all("the loss has recovered" in str(finding) for finding in found)


def test_a_jump_of_the_gradient_norm_is_looked_for_in_all_accumulated_batches():
    def step(self, batch):
        steep = self.net(batch[0]).sum()
        return F.mse_loss(self.net(batch[0].clamp(-1, 1)), batch[1]) + steep - steep.detach()

    x, y = table(200, field=0)
    y[208:216] += 1
    assert only(fit(Model(step, nn.Linear(8, 1)), loader(x, y), accumulate_grad_batches=4), "loss-spike").samples == [
        200
    ]


def test_a_rare_mistake_of_a_nearly_perfect_classifier_is_no_spike():
    x, y = clouds()
    labels = y.repeat(3)
    labels[700] += 1
    model = Model(optimizer=lambda weights: torch.optim.Adam(weights, 0.05))
    report = fit(model, loader(3 * x.repeat(3, 1), labels, batch_size=4))
    losses = {step: loss for step, loss, *_ in report.trend}
    assert losses[175] > 1000 * losses[174]
    assert spikes(report) == []


def test_a_warm_restart_is_no_spike():
    def optimizer(weights):
        adam = torch.optim.Adam(weights, 0.5)
        return [adam], [
            {"scheduler": torch.optim.lr_scheduler.CosineAnnealingWarmRestarts(adam, 50), "interval": "step"}
        ]

    assert spikes(fit(regression(optimizer=optimizer), loader(*table()), max_epochs=3)) == []


def test_it_is_listed_as_not_checked_without_the_check_for_nan():
    report = fit(regression(), loader(*table(200)), kit=DebugKit(nonfinite=False))
    assert "loss-spike" not in alarms(report)
    assert "spikes of the loss" in report.not_checked


TWO_RANKS = """
import torch
from lightning_debugkit import DebugKit
from tests.helpers import loader, trainer
from tests.nonfinite.test_loss_spike import regression, table

if __name__ == "__main__":
    model = regression()
    model.on_train_end = lambda: torch.save(model.net.weight, f"weight-{model.global_rank}")
    kit = DebugKit(report_dir="out", learning={"on_spike": "skip"})
    trainer(kit, accelerator="cpu", devices=2, strategy="ddp_fork").fit(model, loader(*table(200), batch_size=4))
"""


def test_all_ranks_skip_the_spike_of_one():
    status, output = run_script(TWO_RANKS, MASTER_ADDR="127.0.0.1", GLOO_SOCKET_IFNAME="lo")
    assert status == 0, output
    assert torch.equal(torch.load("weight-0"), torch.load("weight-1"))
    finding = only(Report.load("out"), "loss-spike")
    assert (finding.samples, finding.evidence["skipped_updates"]) == ([200], 1)


@pytest.mark.parametrize(("spread", "share_of_zeros"), [(2, 0), (1.5, 0.9)])
def test_targets_with_a_long_tail_are_no_spike_but_a_code_among_them_is(spread, share_of_zeros):
    x = torch.randn(3200, 8)
    y = (0.5 * x[:, :1] + spread * torch.randn(3200, 1)).exp() * (torch.rand(3200, 1) >= share_of_zeros)
    assert alarms(fit(regression(), loader(x, y, batch_size=32))) == []
    y[2000] = -99999
    assert only(fit(regression(), loader(x, y, batch_size=32)), "loss-spike").samples == [2000]
