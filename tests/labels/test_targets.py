"""The faults whose fix is code to paste are in test_fixes.py."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.helpers import Model, alarms, data, failed, line_of, loader
from tests.labels.cases import CE, LOGITS, assert_stops, fit, model, stopped


def image(z):
    return z[:, :, None, None].expand(-1, -1, 5, 5)


def mask(y):
    return y[:, None, None].expand(-1, 5, 5)


ERRORS = {
    "mask": (
        "target-shape",
        "squeeze(1)",
        lambda z, y: CE(image(z), mask(y)[:, None]),
        lambda z, y: CE(image(z), mask(y)),
    ),
    "rgb": ("target-shape", "colour", lambda z, y: CE(image(z), mask(y)[..., None].expand(-1, -1, -1, 3)), None),
    "batch sizes": ("target-shape", "flatten", lambda z, y: CE(z.view(16, 2), y), None),
    "binary shape and dtype": (
        "target-shape",
        "prediction.squeeze(1) and target.float(), or target.unsqueeze(1).float()",
        lambda z, y: LOGITS(z[:, :1], y > 1),
        lambda z, y: LOGITS(z[:, :1].squeeze(1), (y > 1).float()),
    ),
    "int32 ids": ("target-dtype", "long()", lambda z, y: CE(z, y.int()), lambda z, y: CE(z, y.to(torch.uint8))),
    "boolean binary": ("target-dtype", "float()", lambda z, y: LOGITS(z[:, 0], y > 1), None),
}


@pytest.mark.parametrize("name", ERRORS)
def test_a_call_that_fails_is_explained(name):
    assert_stops(*ERRORS[name])


def test_both_shapes_are_given():
    message = stopped(model(lambda z, y: CE(z, y[:, None]))).message
    assert "(8, 1)" in message
    assert "(8, 4)" in message


def test_float64_data_into_a_float32_model():
    x, y = data()
    finding = stopped(Model(), loader(x.double(), y))
    assert (finding.code, finding.module) == ("target-dtype", "net.0")
    assert "float64" in finding.message
    assert alarms(fit(Model(), loader(x.double(), y), precision="64-true")) == []


def test_a_dtype_that_fails_only_in_backward_is_explained():
    finding = failed(RuntimeError, model(lambda z, y: F.huber_loss(z[:, 0], y.double())))
    assert (finding.code, "huber_loss" in line_of(finding)) == ("target-dtype", True)


def as_image(z):
    return z[:, :, None, None]


FIXES = {
    "uint8 mask": (lambda z, y: F.cross_entropy(as_image(z), y.byte().view(-1, 1, 1)), "target.long()"),
    "scaled mask with a channel": (lambda z, y: F.cross_entropy(z, y[:, None] / 255), "(target.squeeze(1) * 255)"),
    "several labels": (lambda z, y: F.cross_entropy(z, (y[:, None] >= torch.arange(4)).long()), "BCEWithLogits"),
    "too few class weights": (lambda z, y: F.cross_entropy(z, y, torch.ones(3)), "4 weights"),
    "float ids": (lambda z, y: F.binary_cross_entropy_with_logits(z, y.float()), "target.long()"),
}


@pytest.mark.parametrize("name", FIXES)
def test_the_fix_can_be_pasted(name):
    loss, fix = FIXES[name]
    assert fix in stopped(model(loss)).fix


def test_features_that_reach_an_embedding_are_not_to_be_cast():
    lookup = Model(lambda self, batch: self.net(batch[0]).mean(), nn.Embedding(4, 2))
    assert "nn.Linear" in stopped(lookup).fix
    assert stopped(lookup, loader(data()[1].float())).fix == "pass ids.long()"


@pytest.mark.parametrize(("dropped", "is_a_shift"), [(1, True), (2, False)])
def test_sequences_that_are_shifted_on_one_side_only(dropped, is_a_shift):
    def step(self, batch):
        return CE(self.net(batch[0]).flatten(0, 1), batch[0][:, dropped:].flatten())

    finding = stopped(Model(step, nn.Embedding(16, 16)), loader(torch.randint(16, (16, 6))))
    assert ("logits[:, :-1] against labels[:, 1:]" in finding.fix) is is_a_shift
