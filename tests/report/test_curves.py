"""The curves and layers that a report keeps."""

import pytest
import torch
from torch import nn

from lightning_debugkit import Finding, Report, Severity
from lightning_debugkit.report import plots
from tests.helpers import Model, cross_entropy_step, data, fit, loader, mlp


class Logging(Model):
    def training_step(self, batch, batch_idx):
        self.log("train_loss", loss := cross_entropy_step(self, batch), on_epoch=True)
        self.log("train/acc", float(self.current_epoch), on_step=False, on_epoch=True)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", cross_entropy_step(self, batch))
        self.log("val/acc", float(self.global_step))


def curve(report, name):
    (found,) = [item for item in report.curves if item["name"] == name]
    return dict(zip(found["steps"], found["values"], strict=True))


@pytest.mark.parametrize(
    ("options", "steps"),
    [({}, [8, 16, 24]), ({"val_check_interval": 0.5}, [4, 8, 12, 16, 20, 24]), ({"check_val_every_n_epoch": 2}, [16])],
)
def test_each_validation_stands_at_its_step(options, steps):
    report = Report.load(fit(Logging(), loader(), loader(), max_epochs=3, **options).directory)
    assert curve(report, "val/acc") == {step: step for step in steps}
    assert curve(report, "train/acc") == {8: 0, 16: 1, 24: 2}


def test_training_and_validation_share_a_chart():
    shown = plots.curves(fit(Logging(), loader(), loader(), max_epochs=2))
    assert {chart.title: [name for name, _ in chart.lines] for chart in shown[:3]} == {
        "Loss": ["loss of each step", "train_loss_epoch", "val_loss"],
        "acc": ["train/acc", "val/acc"],
        "Learning rate": ["learning rate"],
    }


def test_each_parameter_group_has_its_rate():
    def groups(weights):
        first, *rest = weights
        optimizer = torch.optim.SGD([{"params": [first], "lr": 0.01}, {"params": rest}], lr=0.1)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]

    report = fit(Model(optimizer=groups), max_epochs=3)
    assert curve(report, "SGD")[16] == 0.0025
    assert curve(report, "SGD, group 1")[16] == 0.025


@pytest.mark.parametrize("accumulation", [1, 4])
def test_a_layers_gradient_and_update_are_those_of_its_step(accumulation):
    class Measuring(Model):
        def on_before_optimizer_step(self, _):
            layer = self.net[3]
            norm = torch.cat([layer.weight.grad.flatten(), layer.bias.grad]).norm().item()
            expected[self.global_step] = norm, (0.05 * layer.weight.grad.norm() / layer.weight.norm()).item()

    expected, net = {}, mlp()
    net[0].requires_grad_(False)
    layers = fit(Measuring(net=net), loader(*data(2080)), accumulate_grad_batches=accumulation).layers
    assert layers["names"] == ["net.0", "net.3"]
    assert layers["steps"][-1] >= 256 // accumulation
    assert layers["gradients"][1] == pytest.approx([expected[step][0] for step in layers["steps"]], rel=1e-3)
    assert layers["updates"][1] == pytest.approx([expected[step][1] for step in layers["steps"]], rel=1e-3)
    assert set(layers["gradients"][0]) == {None}
    assert set(layers["updates"][0]) == {0}


def test_a_layer_that_no_optimizer_has_shows_no_update():
    model = Model(optimizer=lambda weights: torch.optim.SGD(list(weights)[2:], lr=0.1))
    untrained, trained = fit(model, max_epochs=3).to_html().split("<tr><td><code>net.")[1:]
    assert ("<span>0</span>" in untrained, "<span>0</span>" in trained.partition("</tr>")[0]) == (True, False)


def test_a_deep_model_gets_a_bounded_number_of_rows():
    names = fit(Model(net=nn.Sequential(*(nn.Linear(8, 8) for _ in range(100)))), max_steps=2).layers["names"]
    assert names[0] == "net.0 to net.2"
    assert names[-1] == "net.99"


@pytest.mark.parametrize(("last", "top"), [(1e30, 2000), (500, 500)])
def test_the_end_of_a_divergence_does_not_flatten_the_chart(last, top):
    y = plots.Axis([2.0] * 30 + [last], may_be_log=True)
    assert (y.logarithmic, y.high, y.is_cut, y(2.0), y(last)) == (True, top, top < last, 0, 100)


def test_each_spike_is_marked_and_the_page_rounds_its_numbers():
    evidence = {"spike_steps": [10, 60], "loss": 25123456.789, "usual": [0.1123456789]}
    spike = Finding(code="loss-spike", severity=Severity.WARNING, message="m", fix="f", step=10, evidence=evidence)
    page = Report(findings=[spike], trend=[[step, 1.0, None, None] for step in range(100)]).to_html()
    assert page.count('<line class="mark warning"') == 2
    assert "<code>25123457</code>" in page
    assert "<code>[0.1123]</code>" in page


def test_the_table_of_layers_shows_the_findings_that_name_them():
    page = fit(Model(optimizer=lambda weights: torch.optim.SGD(list(weights)[2:], 0.05)), max_epochs=2).to_html()
    rows = {row.partition("<")[0]: row for row in page.split("<tr><td><code>")}
    assert "not-optimized" in rows["net.0"].partition("</td>")[0]
    assert "not-optimized" not in rows["net.3"].partition("</td>")[0]
