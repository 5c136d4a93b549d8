"""Every rule that stops a run is held against torch's own verdict, for each way of writing its call."""

import random
from contextlib import suppress

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lightning_debugkit import DebugKitError
from lightning_debugkit.probe.call import NonFiniteOperand
from lightning_debugkit.probe.mode import Probe
from lightning_debugkit.probe.observation import Observation
from lightning_debugkit.run.barrier import Barrier
from lightning_debugkit.run.steps import Step
from tests.labels.test_index_out_of_range import LOSSES, OPS

aten = torch.ops.aten


def chances(i):
    """Values in 0..1, and for an odd index also negative, large, infinite or NaN ones."""
    return torch.where(i == 255, torch.nan, torch.where(i == -100, torch.inf, i / 3))


# Each takes scores of shape (8, 4) and 8 indices.
OVERLOADS = {
    "bernoulli_ overwrites": lambda z, i: chances(i).bernoulli_(),
    "bernoulli_ with a number": lambda z, i: chances(i).bernoulli_(0.3),
    "bernoulli_ with a tensor": lambda z, i: z[:, 0].clone().bernoulli_(chances(i)),
    "bernoulli for a shape": lambda z, i: torch.bernoulli(chances(i), 0.3),
    "bernoulli by keyword": lambda z, i: torch.bernoulli(input=chances(i), p=0.3),
    "bernoulli into out": lambda z, i: torch.bernoulli(chances(i), out=torch.empty(8)),
    "bernoulli as a method": lambda z, i: chances(i).bernoulli(),
    "multinomial with replacement": lambda z, i: torch.multinomial(chances(i) + 1e-3, 2, replacement=True),
    "multinomial by keyword": lambda z, i: torch.multinomial(input=chances(i), num_samples=1),
    "poisson": lambda z, i: torch.poisson(chances(i).clamp(max=9)),
    "bce with NaN": lambda z, i: F.binary_cross_entropy(chances(i), z[:, 0].sigmoid()),
    "bce with a NaN target": lambda z, i: F.binary_cross_entropy(z[:, 0].sigmoid(), chances(i)),
    "bce of nothing": lambda z, i: F.binary_cross_entropy(chances(i)[:0], z[:0, 0]),
    "gather into out": lambda z, i: torch.gather(z, 1, i[:, None], out=torch.empty(8, 1)),
    "gather as aten": lambda z, i: aten.gather.default(z, 1, i[:, None]),
    "gather of a scalar": lambda z, i: z[0, 0].gather(0, i[0] // 4),
    "scatter_ with src": lambda z, i: z.clone().scatter_(dim=1, index=i[:, None], src=z),
    "scatter_reduce": lambda z, i: z.scatter_reduce(1, i[:, None], z, "amax"),
    "index_copy_": lambda z, i: z.clone().index_copy_(1, i[:1], z[:, :1]),
    "index_select from no rows": lambda z, i: z[:0].index_select(1, i),
    "index_add to no rows": lambda z, i: z[:0].index_add(1, i, z[:0, :1].expand(0, 8)),
    "index_fill of no rows": lambda z, i: z[:0].index_fill(1, i, 1.0),
    "index_put_ that accumulates": lambda z, i: z.T.clone().index_put_((i,), z[0, 0], accumulate=True),
    "put_": lambda z, i: z[0].clone().put_(i, z[:, 0]),
    "setitem": lambda z, i: z.T.clone().__setitem__(i, 0.0),
    "indexing no rows": lambda z, i: z[:0][:, i],
    "indexing by int32": lambda z, i: z[:, i.int()],
    "embedding as a function of torch": lambda z, i: torch.embedding(z.T, i),
    "embedding with padding": lambda z, i: F.embedding(i, z.T, padding_idx=-1),
    "embedding_bag with offsets": lambda z, i: F.embedding_bag(i, z.T.contiguous(), torch.tensor([0, 4])),
    "one_hot that counts": lambda z, i: F.one_hot(i),
    "cross_entropy of one sample": lambda z, i: F.cross_entropy(z[0], i[0]),
    "cross_entropy with weights": lambda z, i: F.cross_entropy(z, i, torch.ones(4), reduction="none"),
    "cross_entropy of bytes": lambda z, i: F.cross_entropy(z, i.byte(), ignore_index=255),
    "nll_loss of images": lambda z, i: F.nll_loss(z.log_softmax(1)[:, :, None, None], i[:, None, None]),
    "weighted l1_loss": lambda z, i: F.l1_loss(z[:, 0], z[:, 1], weight=i.abs() + 1.0),
    "weighted mse_loss": lambda z, i: F.mse_loss(z[:, 0], z[:, 1], weight=i.abs() + 1.0),
}
CALLS = OPS | LOSSES | OVERLOADS


def outcome(call, scores, index):
    torch.manual_seed(0)
    try:
        return call(scores, index), None
    except (IndexError, RuntimeError) as error:
        return None, error


@pytest.mark.parametrize("name", CALLS)
def test_a_call_does_what_it_does_without_the_probe_and_each_failure_is_explained(name):
    draws = random.Random(name)
    for value in (-100, -5, -4, -2, -1, 0, 3, 4, 5, 255):
        scores, index = torch.randn(8, 4), torch.randint(4, (8,))
        index[draws.choice([0, 0, 5])] = value
        expected, expected_error = outcome(CALLS[name], scores, index)
        probe = Probe(Observation(nn.Module(), Step(), (scores, index)), frozenset(), Barrier())
        with probe.watching():
            result, error = outcome(CALLS[name], scores, index)

        torch.testing.assert_close(result, expected, rtol=0, atol=0, equal_nan=True)
        assert repr(error) == repr(expected_error)
        if error is not None:
            with suppress(DebugKitError, NonFiniteOperand):
                probe.rules.raise_cause(error)
                pytest.fail(f"no rule explains {error!r} for {index}")
