"""A backward that gets only the last of several batches, and the correct loops that look like it."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F

from lightning_debugkit import watch
from tests.helpers import alarms, line_of, only, same_state
from tests.learning.parts import CE, held_out, net, shuffled

CODE = "last-batch-only"


def train(epoch, batch_size=32, epochs=4, kind=torch.optim.Adam):
    model = net()
    optimizer = kind(model.parameters(), 0.01)
    batches = shuffled(batch_size=batch_size)
    with watch(model, optimizer, workers=False, environment=False) as kit:
        for _ in range(epochs):
            epoch(model, optimizer, batches)
    assert not any(weight._backward_hooks for weight in model.parameters())
    return kit.report


def update(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()  # culprit
    optimizer.step()


def dedented(model, optimizer, batches):
    for x, y in batches:
        optimizer.zero_grad()
        loss = CE(model(x), y)
    loss.backward()  # culprit
    optimizer.step()


def dedented_with_validation(model, optimizer, batches):
    model.train()
    total = 0
    for x, y in batches:
        loss = CE(model(x), y)
        total += loss.item()
    update(optimizer, loss)
    model.eval()
    with torch.no_grad():
        for x, y in held_out():
            CE(model(x), y)


def dedented_with_scaler(model, optimizer, batches):
    scaler = torch.amp.GradScaler("cpu", init_scale=4.0)
    for x, y in batches:
        optimizer.zero_grad()
        with torch.autocast("cpu"):
            loss = CE(model(x), y)
    scaler.scale(loss / 2).backward()  # culprit
    scaler.step(optimizer)
    scaler.update()


def backward_under_the_condition_for_accumulating(model, optimizer, batches):
    for index, (x, y) in enumerate(batches, 1):
        loss = CE(model(x), y)
        if index % 4 == 0:
            update(optimizer, loss / 4)


def backward_from_the_first_batch_on(model, optimizer, batches):
    for index, (x, y) in enumerate(batches):
        loss = CE(model(x), y)
        if index % 4 == 0:
            update(optimizer, loss)


@pytest.mark.parametrize(
    ("epoch", "count"),
    [
        (dedented, 20),
        (dedented_with_validation, 20),
        (dedented_with_scaler, 20),
        (backward_under_the_condition_for_accumulating, 4),
        (backward_from_the_first_batch_on, 4),
    ],
)
def test_it_names_the_backward(epoch, count):
    report = train(epoch)
    assert alarms(report) == [CODE]
    finding = only(report, CODE)
    assert f"{count} batches, but backward() gets only the last one" in finding.message
    assert "inside the loop over the batches" in finding.fix
    assert line_of(finding).endswith("# culprit")


def test_two_long_epochs_are_enough():
    assert "40 batches" in only(train(dedented, batch_size=16, epochs=2), CODE).message


def test_the_model_is_trained_and_pickled_as_without_it():
    def epoch(model, optimizer, batches):
        dedented(model, optimizer, batches)
        pickle.dumps(model)
        models.append(model)

    models = []
    torch.manual_seed(0)
    train(epoch)
    torch.manual_seed(0)
    model = net()
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    batches = shuffled()
    for _ in range(4):
        dedented(model, optimizer, batches)
    assert same_state(model, models[0])


def ordinary(model, optimizer, batches):
    for x, y in batches:
        update(optimizer, CE(model(x), y))


def summed_losses(model, optimizer, batches):
    update(optimizer, sum(CE(model(x), y) for x, y in batches) / len(batches))


def accumulation(model, optimizer, batches):
    optimizer.zero_grad()
    for x, y in batches:
        CE(model(x), y).backward()
    optimizer.step()


def accumulation_with_the_last_backward_put_off(model, optimizer, batches):
    optimizer.zero_grad()
    for index, (x, y) in enumerate(batches, 1):
        loss = CE(model(x), y)
        if index < len(batches):
            torch.autograd.backward(loss)
    loss.backward()
    optimizer.step()


def each_backward_after_the_loop(model, optimizer, batches):
    optimizer.zero_grad()
    for loss in reversed([CE(model(x), y) for x, y in batches]):
        loss.backward()
    optimizer.step()


def pass_under_no_grad(model, optimizer, batches):
    for x, y in batches:
        with torch.no_grad():
            CE(model(x), y)
    update(optimizer, CE(model(x), y))


def evaluation_without_no_grad(model, optimizer, batches):
    for x, y in batches:
        CE(model(x), y).item()
    x, y = batches.dataset.tensors
    update(optimizer, CE(model(x), y))


def evaluation_before_training(model, optimizer, batches):
    for x, y in batches:
        CE(model(x), y).item()
    ordinary(model, optimizer, batches)


def skips_all_but_the_last(model, optimizer, batches):
    for index, (x, y) in enumerate(batches, 1):
        if index == len(batches):
            loss = CE(model(x), y)
    update(optimizer, loss)


def trains_on_hard_batches(model, optimizer, batches):
    losses = []
    for x, y in batches:
        loss = CE(model(x), y)
        if losses and loss > max(losses[-3:]):
            update(optimizer, loss)
        losses.append(loss.item())


def hardest_batch(model, optimizer, batches):
    update(optimizer, max(CE(model(x), y) for x, y in batches))


def warms_up_a_state(model, optimizer, batches):
    state = torch.zeros(())
    for index, (x, y) in enumerate(batches, 1):
        state = model(x) + 0.1 * state.detach()
        if index == len(batches):
            loss = F.mse_loss(state, F.one_hot(y, 4).float())
    update(optimizer, loss)


def replay_buffer(model, optimizer, batches):
    buffer = [(CE(model(x), y).item(), x, y) for x, y in batches]
    _, x, y = buffer[-1]
    update(optimizer, CE(model(x), y))


def gradient_cache(model, optimizer, batches):
    for x, y in batches:
        with torch.no_grad():
            scores = model(x)
        optimizer.zero_grad()
        CE(scores.requires_grad_(), y).backward()
        for part, gradient in zip(x.split(8), scores.grad.split(8), strict=True):
            (model(part) * gradient).sum().backward()
        optimizer.step()


def maml(model, optimizer, batches):
    fast = dict(model.named_parameters())
    for x, y in batches:
        loss = CE(torch.func.functional_call(model, fast, x), y)
        gradients = torch.autograd.grad(loss, list(fast.values()), create_graph=True)
        fast = {name: weight - 0.01 * item for (name, weight), item in zip(fast.items(), gradients, strict=True)}
    update(optimizer, loss)


def first_order_maml(model, optimizer, batches):
    head = model[-1].weight
    for index, (x, y) in enumerate(batches, 1):
        loss = CE(model(x), y)
        if index < len(batches):
            head.data -= 0.01 * torch.autograd.grad(loss, head)[0]
    update(optimizer, loss)


def first_order_maml_on_a_copy(model, optimizer, batches):
    learner = copy.deepcopy(model)
    head = learner[-1].weight
    for index, (x, y) in enumerate(batches, 1):
        loss = CE(learner(x), y)
        if index < len(batches):
            head.data -= 0.01 * torch.autograd.grad(loss, head)[0]
    learner.zero_grad()
    loss.backward()
    for weight, adapted in zip(model.parameters(), learner.parameters(), strict=True):
        weight.grad = adapted.grad
    optimizer.step()


@pytest.mark.parametrize(
    "epoch",
    [
        ordinary,
        summed_losses,
        accumulation,
        accumulation_with_the_last_backward_put_off,
        each_backward_after_the_loop,
        pass_under_no_grad,
        evaluation_without_no_grad,
        evaluation_before_training,
        skips_all_but_the_last,
        trains_on_hard_batches,
        hardest_batch,
        warms_up_a_state,
        replay_buffer,
        gradient_cache,
        maml,
        first_order_maml,
        first_order_maml_on_a_copy,
    ],
)
def test_a_correct_loop_is_quiet(epoch):
    torch.manual_seed(0)
    assert alarms(train(epoch)) == []


def test_an_ordinary_loop_gets_no_hook():
    def epoch(model, optimizer, batches):
        ordinary(model, optimizer, batches)
        assert all(weight._backward_hooks is None for weight in model.parameters())

    train(epoch)


def test_an_epoch_of_one_batch_is_quiet():
    assert alarms(train(dedented, batch_size=640, epochs=12)) == []


def test_an_lbfgs_closure_is_quiet():
    def epoch(model, optimizer, batches):
        def closure():
            optimizer.zero_grad()
            loss = sum(CE(model(x), y) for x, y in batches)
            loss.backward()
            return loss

        optimizer.step(closure)

    assert alarms(train(epoch, epochs=2, kind=torch.optim.LBFGS)) == []
