import pytest

from tests.errors.scripts import Script

BLOCK = """
class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.head, self.drop = nn.Linear(8, 16), nn.Linear(16, 4), nn.Dropout(0.1, inplace=True)

    def forward(self, x):
        out = self.first(x).tanh()
        {line}
        return self.head(out)

model = Model(net=Block())
"""


def block(line):
    return Script(BLOCK.format(line=line))


@pytest.mark.parametrize(
    "line",
    [
        "out += x.repeat(1, 2)",
        "out[:, :8] = out[:, :8] * out[:, 8:]",
        "self.head.weight.clamp_(-0.5, 0.5)",
    ],
)
def test_an_overwrite(line):
    script = block(line)
    assert ".clone()" in script.fails("inplace-modification", RuntimeError).fix
    assert script.line == line


def test_a_harmless_edit_before_the_harmful_one_is_not_blamed():
    script = block("out = out * 2\n        out += 1\n        out = out.sigmoid()\n        out -= 0.5")
    script.fails("inplace-modification")
    assert script.line == "out -= 0.5"


def test_a_layer_that_works_in_place():
    script = block("out = self.drop(out)")
    assert script.fails("inplace-modification").fix.startswith("build net.drop with inplace=False")
    script.replace("inplace=True", "inplace=False").assert_learns()


RECURRENT = """
class Recurrent(Model):
    def training_step(self, batch, batch_idx):
        out, self.state = self.rnn(batch[0][None], self.state)
        self.last_loss = F.cross_entropy(self.net(out[0] + batch[0]), batch[1])
        return self.last_loss

{more}
model = Recurrent(rnn=nn.{kind}(8, 8), state=None)
"""
RETAINING = "    def backward(self, loss):\n        loss.backward(retain_graph=True)"


@pytest.mark.parametrize(
    ("kind", "more", "code"),
    [("LSTM", "", "backward-twice"), ("GRU", RETAINING, "inplace-modification")],
)
def test_a_state_that_carries_its_graph(kind, more, code):
    script = Script(RECURRENT.format(kind=kind, more=more))
    assert script.fails(code, RuntimeError).message.startswith("self.state brings a graph")
    assert script.line.startswith("out, self.state =")


STEP = """
def step(self, batch):
    x, y = batch
    {step}
    return loss

model = Model(step)
{setup}
"""
LOSS = "loss = F.cross_entropy(self.net(x), y)"


def stepping(step=LOSS, setup=""):
    return Script(STEP.format(step=step, setup=setup))


def test_a_running_mean_that_is_edited_in_place():
    step = "self.mean += 0.1 * (self.net(x).mean(0) - self.mean); loss = F.cross_entropy(self.net(x) - self.mean, y)"
    finding = stepping(step, "model.mean = torch.zeros(4)").fails("backward-twice")
    assert finding.message.startswith("self.mean brings a graph")


def test_a_tensor_that_was_computed_once():
    step, setup = "loss = F.cross_entropy(self.net(x * self.scale), y)", "model.scale = nn.Linear(1, 8).bias.exp()"
    script = stepping(step, setup)
    assert script.fails("backward-twice").message.startswith("self.scale brings a graph")
    assert script.line == step


def test_features_that_keep_their_graph():
    setup = "train = DataLoader(TensorDataset((X * nn.Parameter(torch.ones(8))), Y), 8)"
    script = stepping(setup=setup)
    assert script.fails("backward-twice").message.startswith("batch[0] comes out of the dataset with a graph")
    script.replace("ones(8)))", "ones(8))).detach()").assert_learns()


def test_a_global_that_keeps_its_graph():
    script = stepping("x = x * SCALE\n    " + LOSS, "SCALE = nn.Linear(1, 8).bias.exp()")
    script.fails("backward-twice")
    assert script.line == "x = x * SCALE"


def test_a_backward_beside_lightnings():
    script = stepping(f"{LOSS}\n    loss.backward()")
    assert script.fails("backward-twice").fix.startswith("remove this call")
    assert script.line == "loss.backward()"


def test_a_gradient_penalty_without_its_graph():
    step = f"x.requires_grad_(); {LOSS}\n    slope = torch.autograd.grad(loss, x%s)[0]\n    loss = loss + slope.norm()"
    script = stepping(step % "")
    assert script.fails("backward-twice").fix.startswith("pass create_graph=True")
    assert script.line.startswith("slope =")


MANUAL = """
class Pair(Model):
    def training_step(self, batch, batch_idx):
        (own, other), (x, y) = self.optimizers(), batch
        made = self.net(x)
        {first}
        other.zero_grad()
        self.manual_backward(critic_loss)
        other.step()
        {second}
        own.zero_grad()
        self.manual_backward(loss)
        own.step()

    def configure_optimizers(self):
        return [torch.optim.SGD(part.parameters(), 0.2) for part in (self.net, self.critic)]

model = Pair(critic=nn.Linear(4, 4), automatic_optimization=False)
"""
CRITIC, OWN = "critic_loss = F.cross_entropy(self.critic(%s), y)", "loss = F.cross_entropy(self.critic(made), y)"


def pair(first, second):
    return Script(MANUAL.format(first=first, second=second))


def test_a_generators_output_that_is_not_detached():
    script = pair(CRITIC % "made", OWN)
    assert "`made`, .detach() it here" in script.fails("backward-twice").fix
    assert script.line == CRITIC % "made"


def test_one_score_for_both_losses_is_not_to_be_detached():
    finding = pair("critic_loss = F.cross_entropy(self.critic(made), y)", "loss = -critic_loss").fails("backward-twice")
    assert "run the forward pass again" in finding.fix
    assert "detach" not in finding.fix


def test_an_optimizer_step_between_forward_and_backward():
    script = pair(f"{CRITIC % 'made.detach()'}\n        {OWN}", "pass")
    assert "after this optimizer step" in script.fails("inplace-modification").fix
    assert script.line == "other.step()"


CHUNKS = """
class Chunks(Model):
    def training_step(self, batch, batch_idx):
        state, optimizer = None, self.optimizers()
        for x, y in zip(batch[0].chunk(2), batch[1].chunk(2)):
            out, state = self.rnn(x, state)
            optimizer.zero_grad()
            self.manual_backward(F.cross_entropy(self.net(out + x), y))
            optimizer.step()

model = Chunks(rnn=nn.LSTM(8, 8), automatic_optimization=False)
"""


def test_a_state_that_goes_from_chunk_to_chunk():
    script = Script(CHUNKS)
    assert "to the next needs .detach()" in script.fails("backward-twice").fix


@pytest.mark.parametrize("line", ["out = out // 0.1", "out = out + out.unique().mean()"])
def test_an_operation_without_a_derivative_gets_its_forward_line(line):
    script = block(f"{line}\n        out = out.float()")
    assert "an operation that has a gradient" in script.fails("step-failed", RuntimeError).fix
    assert script.line == line


def test_an_operation_without_a_derivative_that_backward_does_not_reach_is_not_blamed():
    script = block("out = out // 0.1\n        unused = out.unique()")
    script.fails("step-failed", RuntimeError)
    assert script.line == "out = out // 0.1"
