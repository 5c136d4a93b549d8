"""The mistakes that only hand-written loops allow, and the correct loops that look like them."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import lr_scheduler as schedulers

from lightning_debugkit import watch
from tests.helpers import alarms, line_of, only
from tests.learning.parts import CE, blobs, held_out, net, shuffled


class Script:
    """A correct loop, whose parts the cases replace."""

    def __init__(self, *middle):
        self.model = net(*middle or [nn.Dropout(0.1)])
        self.optimizer = torch.optim.Adam(self.model.parameters(), 0.01)
        self.loaders = shuffled(), held_out()

    def update(self, loss):
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()

    def before_epoch(self):
        self.model.train()

    def before_evaluation(self):
        self.model.eval()

    def predict(self, x):
        return self.model(x)

    def evaluate(self):
        self.before_evaluation()
        with torch.no_grad():
            for x, y in self.loaders[1]:
                CE(self.predict(x), y)

    def run(self, *watched):
        with watch(*watched or (self.model, self.optimizer), workers=False, environment=False) as kit:
            for _ in range(3):
                self.before_epoch()
                for x, y in self.loaders[0]:
                    self.update(CE(self.model(x), y))
                self.evaluate()
        return kit.report


class NoZeroGrad(Script):
    def update(self, loss):
        loss.backward()
        self.optimizer.step()  # culprit


class NoStep(Script):
    def update(self, loss):
        self.optimizer.zero_grad()
        loss.backward()  # culprit


class ZeroGradBeforeStep(Script):
    def update(self, loss):
        loss.backward()
        self.optimizer.zero_grad()  # culprit
        self.optimizer.step()


class LeftInEvalMode(Script):
    def before_epoch(self):
        pass

    def update(self, loss):
        self.optimizer.zero_grad()
        loss.backward()  # culprit
        self.optimizer.step()


class EvaluatedInTrainMode(Script):
    def before_evaluation(self):
        pass

    def predict(self, x):
        return self.model(x)  # culprit


class TermThroughItem(Script):
    def update(self, loss):
        super().update(loss + (1 - loss.square().item()))  # culprit


@pytest.mark.parametrize(
    ("kind", "norm", "code", "says"),
    [
        (NoZeroGrad, False, "stale-gradients", "zero_grad()"),
        (NoStep, False, "no-update", "step() was not called in 60 batches"),
        (ZeroGradBeforeStep, False, "no-update", "cleared between backward and step()"),
        (LeftInEvalMode, False, "wrong-mode", "again after any code that calls eval()"),
        (LeftInEvalMode, True, "wrong-mode", "BatchNorm"),
        (EvaluatedInTrainMode, False, "wrong-mode", "call model.eval()"),
        (EvaluatedInTrainMode, True, "wrong-mode", "BatchNorm"),
        (TermThroughItem, False, "no-gradient", ".item()"),
    ],
)
def test_a_mistake_is_named_with_its_line(kind, norm, code, says):
    report = kind(nn.BatchNorm1d(16) if norm else nn.Dropout(0.1)).run()
    assert alarms(report) == [code]
    assert says in str(only(report, code))
    assert line_of(only(report, code)).endswith("# culprit")


@pytest.mark.parametrize(("kind", "code"), [(NoZeroGrad, "stale-gradients"), (NoStep, "no-update")])
def test_the_optimizer_need_not_be_given(kind, code):
    script = kind()
    assert alarms(script.run(script.model)) == [code]


class Accumulation(Script):
    batches = 0

    def update(self, loss):
        loss.backward()
        self.batches += 1
        if self.batches % 5 == 0:
            self.optimizer.step()
            self.optimizer.zero_grad(set_to_none=False)


class SkippedSteps(Script):
    def __init__(self):
        super().__init__()
        self.scaler = torch.amp.GradScaler("cpu", init_scale=2.0**40)

    def update(self, loss):
        self.optimizer.zero_grad()
        self.scaler.scale(loss.half().float()).backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()


class DropoutTurnedOn(Script):
    def before_evaluation(self):
        self.model.eval()
        self.model[2].train()


class ManyDropoutPasses(EvaluatedInTrainMode):
    def predict(self, x):
        return torch.stack([self.model(x) for _ in range(5)]).mean(0)


class ManyDropoutEvaluations(EvaluatedInTrainMode):
    def evaluate(self):
        for _ in range(5):
            super().evaluate()


class NewStatisticsForAnAverage(Script):
    def __init__(self):
        super().__init__(nn.BatchNorm1d(16))

    def evaluate(self):
        torch.optim.swa_utils.update_bn(self.loaders[0], self.model)
        super().evaluate()


class FisherInformation(Script):
    def evaluate(self):
        self.model.eval()
        for x, y in self.loaders[0]:
            self.model.zero_grad()
            CE(self.model(x), y).backward()


class WarmUpThenCosine(Script):
    def __init__(self):
        super().__init__()
        parts = [schedulers.LinearLR(self.optimizer, 0.1, 1, 100), schedulers.CosineAnnealingLR(self.optimizer, 100)]
        self.scheduler = schedulers.SequentialLR(self.optimizer, parts, [100])

    def update(self, loss):
        super().update(loss)
        self.scheduler.step()


@pytest.mark.parametrize(
    "kind",
    [
        Script,
        Accumulation,
        SkippedSteps,
        DropoutTurnedOn,
        ManyDropoutPasses,
        ManyDropoutEvaluations,
        NewStatisticsForAnAverage,
        FisherInformation,
        WarmUpThenCosine,
    ],
)
def test_a_correct_loop_is_quiet(kind):
    assert alarms(kind().run()) == []


@pytest.mark.parametrize("kind", [LeftInEvalMode, EvaluatedInTrainMode])
def test_the_mode_of_a_model_without_dropout_or_statistics_does_not_matter(kind):
    assert kind(nn.LayerNorm(16)).run().findings == []


def test_a_compiled_model_that_is_trained_in_eval_mode():
    script = LeftInEvalMode()
    script.model = torch.compile(script.model.eval(), backend="eager")
    assert alarms(script.run()) == ["wrong-mode"]


@pytest.mark.parametrize("clears", [True, False])
def test_a_gan_with_two_optimizers(clears):
    generator = net(nn.BatchNorm1d(16), outputs=8)
    critic = net(nn.Dropout(), outputs=1)
    for_generator = torch.optim.Adam(generator.parameters())
    for_critic = torch.optim.Adam(critic.parameters())
    with watch([generator, critic], workers=False) as kit:
        for real, _ in shuffled(*blobs(1280)):
            fake = generator(torch.randn(32, 8))
            for_critic.zero_grad()
            (F.softplus(-critic(real)).mean() + F.softplus(critic(fake.detach())).mean()).backward()
            for_critic.step()
            if clears:
                for_generator.zero_grad()
            F.softplus(-critic(fake)).mean().backward()
            for_generator.step()
    assert alarms(kit.report) == ([] if clears else ["stale-gradients"])


@pytest.mark.parametrize(("by_epochs", "says"), [(True, "stepped once per epoch"), (False, "was not stepped")])
def test_a_schedule_is_held_against_the_run_that_happened(by_epochs, says):
    class Scheduled(Script):
        def before_evaluation(self):
            super().before_evaluation()
            if by_epochs:
                scheduler.step()

    script = Scheduled()
    scheduler = schedulers.OneCycleLR(script.optimizer, 0.1, total_steps=60)
    assert says in only(script.run(), "schedule-mismatch").message


@pytest.mark.parametrize(("clears_each_batch", "count"), [(False, 1), (False, 2), (True, 1)])
def test_updates_after_a_pass_belong_to_its_epoch(clears_each_batch, count):
    model, train = net(), shuffled(*blobs(256), batch_size=4)
    optimizers = [torch.optim.Adam(list(model.parameters())[first::count], 0.01) for first in range(count)]
    with watch(model, optimizers) as kit:
        for _ in range(5):
            model.zero_grad()
            for x, y in train:
                if clears_each_batch:
                    model.zero_grad()
                CE(model(x), y).backward()
            for optimizer in optimizers:
                optimizer.step()
    assert kit.report.ranks[0]["epoch"] == 4
    assert {"are cleared" in item.message for item in kit.report.findings} == ({True} if clears_each_batch else set())


@pytest.mark.parametrize("batches_for_each", [1, 64])
def test_new_optimizers_for_the_same_model_lose_no_gradient(batches_for_each):
    model, train = net(), shuffled(*blobs(64), batch_size=4)
    with watch(model) as kit:
        for number, (x, y) in enumerate(batch for _ in range(12) for batch in train):
            if number % batches_for_each == 0:
                optimizer = torch.optim.SGD(model.parameters(), 0.1)
            optimizer.zero_grad()
            CE(model(x), y).backward()
            optimizer.step()
    assert alarms(kit.report) == []


def test_one_backward_for_the_losses_of_a_whole_pass():
    model, train = net(), shuffled(*blobs(256), batch_size=4)
    with watch(model, optimizer := torch.optim.Adam(model.parameters(), 0.01)) as kit:
        for _ in range(3):
            loss = sum(CE(model(x), y) for x, y in train)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    assert alarms(kit.report) == []


def test_tasks_whose_losses_differ_in_size_have_not_diverged():
    model = net(outputs=2)
    x = torch.randn(2560, 8)
    with watch(model, optimizer := torch.optim.Adam(model.parameters(), 0.001)) as kit:
        for step, (inputs, y) in enumerate(shuffled(x, x[:, 0])):
            task = int(step % 5 >= 2)
            optimizer.zero_grad()
            F.mse_loss(model(inputs)[:, task], y * 1000**task).backward()
            optimizer.step()
    assert "divergence" not in alarms(kit.report)


def test_targets_with_a_long_tail_are_not_held_against_their_variance():
    model = net(outputs=1)
    x = torch.randn(3200, 8)
    train = shuffled(x, (0.5 * x[:, :1] + 2 * torch.randn(3200, 1)).exp())
    with watch(model, optimizer := torch.optim.Adam(model.parameters(), 0.003)) as kit:
        for inputs, y in (batch for _ in range(3) for batch in train):
            optimizer.zero_grad()
            F.mse_loss(model(inputs), y).backward()
            optimizer.step()
    assert "not-learning" not in alarms(kit.report)
