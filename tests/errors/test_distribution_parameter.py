import pytest

from tests.errors.scripts import Script

LIKELIHOOD = """
from torch.distributions import *

def step(self, batch):
    (x, y), out = batch, self.net(batch[0])
    {made}
    return -{line}.mean()

model = Model(step, optimizer=lambda weights: torch.optim.Adam(weights, 0.02))
{setup}
"""


def likelihood(line, made="pass", setup=""):
    return Script(LIKELIHOOD.format(line=line, made=made, setup=setup))


@pytest.mark.parametrize(
    ("line", "argument", "fix"),
    [
        ("Normal(out[:, 0], out[:, 1]).log_prob(y)", "scale of Normal", "softplus"),
        ("Categorical(out).log_prob(y)", "probs of Categorical", "logits="),
        ("Bernoulli(probs=out[:, 0]).log_prob(y % 2.0)", "probs of Bernoulli", "logits="),
        ("Beta(1 + out[:, 0].abs(), out[:, 1]).log_prob((y + 1) / 5)", "of Dirichlet in Beta", "softplus"),
    ],
)
def test_a_raw_output_as_a_parameter(line, argument, fix):
    script = likelihood(line)
    finding = script.fails("distribution-parameter", ValueError)
    assert argument in finding.message
    assert fix in finding.fix
    assert line in script.line
    assert finding.module == "net.3"
    assert finding.samples


NORMAL = "Normal(out[:, 0], scale).log_prob(y)"


def test_an_exp_that_underflows_for_one_outlier():
    script = likelihood(NORMAL, "scale = torch.exp(out[:, 1] - x[:, 0].abs() / 10)", "X[41, 0] = 9999")
    finding = script.fails("distribution-parameter", ValueError)
    assert script.line.startswith("scale = torch.exp(")
    assert finding.samples == [41]
    assert finding.message.endswith("has the value 0")
    assert "a huge input" in finding.fix


def test_a_value_outside_the_support():
    finding = likelihood("Poisson(out[:, 0].exp()).log_prob(y)", setup="Y[50] = -1").fails("distribution-parameter")
    assert finding.samples == [50]
    assert "  from batch[1]" in finding.notes


def test_a_nan_is_traced_instead():
    likelihood(NORMAL, "scale = out[:, 1].sqrt()").fails("nonfinite-forward")


def test_an_underflow_after_divergence_is_not_to_be_clamped():
    made = "scale = (-out.square().mean(1) / 1e9).exp()"
    setup = "model.make_optimizer = lambda weights: torch.optim.SGD(weights, 4)"
    script = likelihood("(Normal(0, scale).mean - (out - 1).square().sum(1) / 8)", made, setup)
    assert script.fails("distribution-parameter", ValueError).fix.startswith("lower the learning rate")
