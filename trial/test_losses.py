"""Healthy steps of the kinds that people write by hand. None may raise an alarm or change a weight."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torchvision.ops import sigmoid_focal_loss

from tests.helpers import Model, alarms, assert_unchanged_by_kit, loader


def focal(z, y):
    plain = F.cross_entropy(z, y, reduction="none")
    return ((1 - (-plain).exp()) ** 2 * plain).mean()


def focal_by_nll(z, y):
    return F.nll_loss((1 - z.softmax(1)) ** 2 * z.log_softmax(1), y)


def dice(z, y):
    p, t = z.softmax(1), F.one_hot(y, 4)
    return 1 - (2 * (p * t).sum(0) / (p + t).sum(0)).mean()


def batch_hard_triplet(z, y):
    distance, same = torch.cdist(z, z), y[:, None] == y
    return F.relu((distance * same).amax(1) - (distance + 1e3 * same).amin(1) + 0.2).mean()


def distillation(z, y):
    teacher = z.detach().roll(1, 1)
    soft = F.kl_div((z / 2).log_softmax(1), (teacher / 2).softmax(1), reduction="batchmean")
    return soft + F.cross_entropy(z, teacher.softmax(1))


def simclr(z, y):
    unit = F.normalize(z)
    scores = (unit @ unit.T).masked_fill(torch.eye(len(z), dtype=torch.bool), -torch.inf)
    return F.cross_entropy(scores, torch.arange(len(z)).roll(len(z) // 2))


def routing(z, y):
    weights, experts = z.softmax(1).topk(2)
    mixed = torch.zeros_like(z)
    for expert in range(4):
        rows, slot = torch.where(experts == expert)
        mixed.index_add_(0, rows, z[rows] * weights.softmax(1)[rows, slot, None])
    return F.cross_entropy(mixed, y)


def quantiles(z, y):
    levels, error = torch.tensor([0.1, 0.4, 0.6, 0.9]), y[:, None] - z
    return torch.max(levels * error, (levels - 1) * error).mean()


def poly(z, y):
    return F.cross_entropy(z, y) + (1 - z.softmax(1).gather(1, y[:, None])).mean()


LOSSES = {
    **{loss.__name__: loss for loss in (focal, focal_by_nll, dice, batch_hard_triplet, distillation, simclr)},
    **{loss.__name__: loss for loss in (routing, quantiles, poly)},
    "torchvision focal": lambda z, y: sigmoid_focal_loss(z, F.one_hot(y, 4).float(), reduction="mean"),
    "triplet": lambda z, y: F.triplet_margin_loss(z, z.roll(4, 0), z.roll(1, 0)),
    "policy gradient": lambda z, y: -torch.distributions.Categorical(z.softmax(1)).log_prob(y).mean(),
    "bernoulli": lambda z, y: -torch.distributions.Bernoulli(z[:, 0].sigmoid()).log_prob((y > 1).float()).mean(),
    "gumbel": lambda z, y: F.nll_loss((F.gumbel_softmax(z) + 1e-6).log(), y),
    "ensemble": lambda z, y: F.nll_loss(torch.stack([z.log_softmax(1), (2 * z).log_softmax(1)]).logsumexp(0), y),
    "ranking": lambda z, y: F.softplus((z[:, :1] - z[:, 0]) * (y[:, None] - y).sign()).mean(),
    "cosine": lambda z, y: F.cosine_embedding_loss(z, z.roll(1, 0), (y > 1).long() * 2 - 1),
    "ordinal": lambda z, y: F.binary_cross_entropy_with_logits(z, (y[:, None] > torch.arange(4)).float()),
    "soft with a sum": lambda z, y: F.cross_entropy(z, F.one_hot(y, 4) * 0.9 + 0.025),
}


@pytest.mark.parametrize("name", LOSSES)
def test_loss(name):
    def build():
        return Model(lambda self, batch: LOSSES[name](self.net(batch[0]), batch[1])), loader(shuffle=True), loader()

    report = assert_unchanged_by_kit(build)
    assert alarms(report) == [], "\n".join(map(str, report.findings))


def tag(self, batch):
    words, tags, lengths = batch
    packed = nn.utils.rnn.pack_padded_sequence(self.net(words), lengths, batch_first=True, enforce_sorted=False)
    states, _ = nn.utils.rnn.pad_packed_sequence(self.lstm(packed)[0], batch_first=True, total_length=6)
    return F.cross_entropy(self.head(states).transpose(1, 2), tags)


def tagger():
    return Model(tag, nn.Embedding(20, 4), lstm=nn.LSTM(4, 4, bidirectional=True), head=nn.Linear(8, 3))


def sentences():
    lengths = torch.arange(64) % 6 + 1
    return (
        torch.randint(20, (64, 6)),
        torch.randint(3, (64, 6)).where(torch.arange(6) < lengths[:, None], -100),
        lengths,
    )


def test_packed_sequences():
    report = assert_unchanged_by_kit(lambda: (tagger(), loader(*sentences(), shuffle=True), loader(*sentences())))
    assert alarms(report) == []
