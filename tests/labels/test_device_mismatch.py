import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader
from torchmetrics.classification import MulticlassAccuracy

from tests.helpers import Model, alarms, loader, mlp
from tests.labels.cases import fit, stopped
from tests.labels.test_loops import trained, with_bad_label
from tests.replay.on_sim import NEEDS_SIM, in_own_process, sim


class Offset(nn.Module):
    """A plain module that adds ``term(self, x)`` to its input."""

    def __init__(self, term, **attributes):
        super().__init__()
        self.term = term
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, x):
        return x + self.term(self, x)


def under_a_trainer():
    def model_with(layer):
        return Model(net=nn.Sequential(layer, mlp()))

    for layer, fix in [
        (Offset(lambda self, x: self.shift, shift=torch.zeros(8)), "self.register_buffer('shift', "),
        (Offset(lambda self, x: 1 - self.table[:8], table=torch.ones(9)), "self.register_buffer('table', "),
        (Offset(lambda self, x: self.parts[0](x), parts=[nn.Linear(8, 8)]), "nn.ModuleList"),
        (Offset(lambda self, x: nn.Linear(8, 8)(x)), "in __init__"),
        (Offset(lambda self, x: torch.zeros(8)), "device=x.device"),
        (Offset(lambda self, x: torch.ones(8).log()), ".to(x.device)"),
    ]:
        finding = stopped(model_with(layer), **sim())
        assert (finding.code, fix in finding.fix) == ("device-mismatch", True)
    metrics = [MulticlassAccuracy(8)]
    scored = Offset(lambda self, x: metrics[0](x, x.argmax(1)))
    assert "move it with .to(device), or make it an attribute" in stopped(model_with(scored), **sim()).fix
    mended = Offset(lambda self, x: self.parts[0](x) + self.shift + torch.zeros(8, device=x.device))
    mended.parts = nn.ModuleList([nn.Linear(8, 8)])
    mended.register_buffer("shift", torch.zeros(8))
    assert alarms(fit(model_with(mended), **sim())) == []


def in_a_loop_that_moves_its_own_batches():
    device = sim()["strategy"].root_device

    class Moving(nn.Sequential):
        def forward(self, x):
            return super().forward(x.to(device))

    def on_device():
        return Moving(mlp()).to(device)

    x, y = with_bad_label()
    columns = DataLoader(list(zip(x, torch.stack([9 + y, y], 1), strict=True)), 8)
    finding = trained(columns, lambda z, y: F.cross_entropy(z, y.to(device)[:, 1]), net=on_device()).worst
    assert (finding.code, finding.samples, finding.source) == ("label-out-of-range", [200], "live")
    finding = trained(loader(), F.cross_entropy, net=on_device()).worst
    assert (finding.code, finding.message[:18]) == ("device-mismatch", "batch[1] is on cpu")
    assert "model.to(device)" in trained(loader(), F.cross_entropy, net=Moving(mlp())).worst.fix


@NEEDS_SIM
@in_own_process
def test_each_way_to_leave_a_tensor_behind_gets_its_fix():
    under_a_trainer()
    in_a_loop_that_moves_its_own_batches()
