"""`watch` around the loops that people write by hand."""

import copy
import io
import itertools
import pickle
import weakref
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim.optimizer import _global_optimizer_pre_hooks
from torch.utils.data import DataLoader, TensorDataset

from lightning_debugkit import ConfigError, DebugKit, DebugKitError, watch
from tests.helpers import Model, alarms, finite, line_of, loader, same_state, trainer

SAMPLE = 45


def rows(count=64):
    x = torch.randn(count, 8)
    return x, x[:, :4].argmax(1)


def network():
    return nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(0.1), nn.Linear(16, 4))


def batches(*tensors, **options):
    return DataLoader(TensorDataset(*tensors), 8, **options)


def update(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def simple(model, optimizer, x, y):
    for _ in range(3):
        for inputs, labels in batches(x, y, shuffle=True):
            update(optimizer, F.cross_entropy(model(inputs), labels))


def accumulating(model, optimizer, x, y):
    for _ in range(3):
        for number, (inputs, labels) in enumerate(batches(x, y, shuffle=True)):
            (F.cross_entropy(model(inputs), labels) / 4).backward()
            if number % 4 == 3:
                optimizer.step()
                optimizer.zero_grad()


def with_a_scaler(model, optimizer, x, y):
    scaler = torch.amp.GradScaler("cpu")
    for _ in range(3):
        for inputs, labels in batches(x, y, shuffle=True):
            with torch.autocast("cpu", torch.float16):
                loss = F.cross_entropy(model(inputs), labels)
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()


def with_a_closure(model, optimizer, x, y):
    for inputs, labels in batches(x, y):

        def closure(inputs=inputs, labels=labels):
            optimizer.zero_grad()
            loss = F.cross_entropy(model(inputs), labels)
            loss.backward()
            return loss

        optimizer.step(closure)


def zipped(model, optimizer, x, y):
    for _ in range(2):
        for (inputs, labels), (other,) in zip(batches(x, y), batches(torch.randn(64, 8), shuffle=True), strict=True):
            update(optimizer, F.cross_entropy(model(inputs), labels) + 0.01 * model(other).square().mean())


def after_a_look_at_the_data(model, optimizer, x, y):
    train = batches(x, y, shuffle=True)
    next(iter(train))
    sum(inputs.sum() for inputs, _ in train)
    simple(model, optimizer, x, y)


def by_steps(model, optimizer, x, y):
    """It validates in mid-epoch, and turns gradients off only within those steps."""
    endless = itertools.chain.from_iterable(itertools.repeat(batches(x, y, shuffle=True)))
    validation = batches(*rows(16), shuffle=True)
    for number in range(20):
        inputs, labels = next(endless)
        update(optimizer, F.cross_entropy(model(inputs), labels))
        if number % 6 == 5:
            model.eval()
            for inputs, labels in validation:
                with torch.no_grad():
                    F.cross_entropy(model(inputs), labels)
            model.train()


def without_a_loader(model, optimizer, x, y):
    for start in list(range(0, 64, 8)) * 3:
        update(optimizer, F.cross_entropy(model(x[start : start + 8]), y[start : start + 8]))


def reading_ahead(model, optimizer, x, y):
    for (inputs, labels), _ in itertools.pairwise(batches(x, y)):
        update(optimizer, F.cross_entropy(model(inputs), labels))


def fetching_before_backward(model, optimizer, x, y):
    endless = itertools.chain.from_iterable(itertools.repeat(batches(x, y)))
    inputs, labels = next(endless)
    for _ in range(20):
        loss = F.cross_entropy(model(inputs), labels)
        inputs, labels = next(endless)
        update(optimizer, loss)


def leaving_batches_out(model, optimizer, x, y):
    for number, (inputs, labels) in enumerate(batches(x, y)):
        loss = F.cross_entropy(model(inputs), labels)
        if number % 4:
            update(optimizer, loss)


def summing_losses(model, optimizer, x, y):
    losses = []
    for inputs, labels in batches(x, y):
        losses.append(F.cross_entropy(model(inputs), labels))
        if len(losses) == 4:
            update(optimizer, sum(losses) / 4)
            losses.clear()


def scoring_each_batch(model, optimizer, x, y):
    for inputs, labels in batches(x, y):
        update(optimizer, F.cross_entropy(model.train()(inputs), labels))
        with torch.no_grad():
            model.eval()(inputs)


def through_forward(model, optimizer, x, y):
    simple(model.forward, optimizer, x, y)


def with_copies(model, optimizer, x, y):
    """A moving average, and a model that is saved whole."""
    average = copy.deepcopy(model).eval()
    for inputs, labels in batches(x, y):
        with torch.no_grad():
            target = average(inputs)
        output = model(inputs)
        update(optimizer, F.cross_entropy(output, labels) + 0.01 * F.mse_loss(output, target))
        torch.save(model, file := io.BytesIO())
        assert b"debugkit" not in file.getvalue()


def compiled(model, optimizer, x, y):
    torch.compiler.reset()
    simple(torch.compile(model, backend="eager", fullgraph=True), optimizer, x, y)


def compiled_step(model, optimizer, x, y):
    torch.compiler.reset()
    loss_of = torch.compile(lambda a, b: F.cross_entropy(model(a), b), backend="eager", fullgraph=True)
    step = torch.compile(lambda a, b: update(optimizer, loss_of(a, b)), backend="eager")
    for inputs, labels in batches(x, y):
        step(inputs, labels)


WITH_SAMPLES = [simple, accumulating, with_a_closure, zipped, after_a_look_at_the_data, by_steps, with_copies]
WITH_SAMPLES += [fetching_before_backward, leaving_batches_out, summing_losses, scoring_each_batch]
OTHERS = [without_a_loader, reading_ahead, through_forward, compiled, compiled_step]


def trained(loop, around):
    torch.manual_seed(0)
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.5)
    with around(model, optimizer) as kit:
        loop(model, optimizer, *rows())
    return model, torch.rand(1), kit


@pytest.mark.parametrize("loop", [*WITH_SAMPLES, *OTHERS, with_a_scaler])
def test_a_healthy_loop_is_quiet_and_unchanged(loop):
    bare, drawn, _ = trained(loop, lambda *_: nullcontext())
    for around in (watch, lambda *_: watch()):
        model, also_drawn, kit = trained(loop, around)
        assert same_state(model, bare)
        assert drawn == also_drawn
        assert kit.report.status == "finished"
        assert alarms(kit.report) == []
        if around is watch or loop in WITH_SAMPLES:
            assert "optimizer steps" in str(kit.report.checked)


@pytest.mark.parametrize("loop", [*WITH_SAMPLES, *OTHERS])
def test_a_nan_is_stopped_before_the_update(loop):
    model, (x, y) = nn.Sequential(nn.Linear(8, 16), nn.Linear(16, 4)), rows()
    x[SAMPLE, 3] = torch.nan
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with pytest.raises(DebugKitError) as caught, watch(model, optimizer) as kit:
        loop(model, optimizer, x, y)
    finding = caught.value.finding
    assert finite(model)
    assert kit.report.status == "failed"
    assert finding.code.startswith("nonfinite")
    assert finding.samples in ([[SAMPLE]] if loop in WITH_SAMPLES else [[], [SAMPLE]])


def test_an_error_after_a_batch_that_was_left_out_is_not_laid_to_that_batch():
    model = network()
    with pytest.raises(KeyError), watch(model) as kit:
        for number, (inputs, _) in enumerate(batches(*rows())):
            model({0: inputs, 1: inputs}[number])
    assert kit.report.worst.batch_idx == 2


@pytest.mark.parametrize(("column", "value", "code"), [(0, torch.nan, "nonfinite-input"), (1, 9, "label-out-of-range")])
def test_a_pass_whose_losses_are_added_up_is_training(column, value, code):
    model, tensors = network(), rows()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    train = batches(*tensors)
    with pytest.raises(DebugKitError) as caught, watch(model, optimizer):
        for epoch in range(4):
            if epoch == 2:
                tensors[column][SAMPLE] = value
            update(optimizer, sum(F.cross_entropy(model(inputs), labels) for inputs, labels in train))
    finding = caught.value.finding
    assert (finding.code, finding.stage, finding.epoch, finding.samples) == (code, "train", 2, [SAMPLE])


def with_accuracy_on_the_training_set(model, optimizer, train):
    for inputs, labels in train:
        update(optimizer, F.cross_entropy(model(inputs), labels))
    model.eval()
    for inputs, _ in train:
        model(inputs)
    model.train()


def with_a_penalty_after_the_pass(model, optimizer, train):
    for inputs, labels in train:
        update(optimizer, F.cross_entropy(model(inputs), labels))
    update(optimizer, sum(weight.square().sum() for weight in model.parameters()))


def with_a_second_loader_within_the_step(model, optimizer, train):
    other = batches(*rows(16))
    for inputs, labels in train:
        loss = F.cross_entropy(model(inputs), labels)
        update(optimizer, loss + model(next(iter(other))[0]).square().mean())


def with_own_prefetching(model, optimizer, train):
    for (inputs, labels), _ in itertools.pairwise(itertools.chain(train, [None])):
        update(optimizer, F.cross_entropy(model(inputs), labels))


def with_a_state_from_batch_to_batch(model, optimizer, train):
    state = total = 0
    for number, (inputs, labels) in enumerate(train, 1):
        state = model(inputs + F.pad(state, (0, 4)) if number % 4 != 1 else inputs)
        total = total + F.cross_entropy(state, labels)
        if number % 4 == 0:
            update(optimizer, total)
            total = 0


@pytest.mark.parametrize(
    "one_epoch",
    [
        with_accuracy_on_the_training_set,
        with_a_penalty_after_the_pass,
        with_a_second_loader_within_the_step,
        with_own_prefetching,
        with_a_state_from_batch_to_batch,
    ],
)
def test_the_epoch_and_batch_of_a_finding(one_epoch):
    model, (x, y) = network(), rows()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    train = batches(x, y)
    with pytest.raises(DebugKitError) as caught, watch(model, optimizer):
        for epoch in range(4):
            if epoch == 2:
                x[SAMPLE] = torch.nan
            one_epoch(model, optimizer, train)
    finding = caught.value.finding
    assert (finding.stage, finding.epoch, finding.batch_idx) == ("train", 2, SAMPLE // 8)
    assert finding.samples in ([SAMPLE], [])


def test_a_scaler_that_skips_every_step_does_not_hide_the_nan():
    model, (x, y) = nn.Linear(8, 4), rows(256)
    x[:, 0] = torch.nan
    with pytest.raises(DebugKitError, match="nonfinite-input"), watch(model):
        with_a_scaler(model, torch.optim.SGD(model.parameters(), 0.1), x, y)


def test_two_models_with_an_optimizer_each():
    def train(around):
        torch.manual_seed(0)
        generator, critic = nn.Linear(4, 8), nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 1))
        optimizers = [torch.optim.Adam(model.parameters()) for model in (generator, critic)]
        with around([generator, critic], optimizers) as kit:
            for (real,) in batches(torch.randn(256, 8)):
                fake = generator(torch.randn(8, 4))
                update(optimizers[1], F.softplus(critic(fake.detach())).mean() + F.softplus(-critic(real)).mean())
                update(optimizers[0], F.softplus(-critic(fake)).mean())
        return generator, kit

    bare, _ = train(lambda *_: nullcontext())
    for around in (watch, lambda *_: watch()):
        generator, kit = train(around)
        assert same_state(generator, bare)
        assert alarms(kit.report) == []
        assert "64 optimizer steps" in str(kit.report.checked)


@pytest.mark.parametrize("marked", [True, False])
def test_a_nan_after_the_models_call(marked):
    model, (x, _) = nn.Linear(8, 4), rows()
    x[SAMPLE, 0] = -11
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def loss_of(inputs):
        return (model(inputs).square() + (inputs[:, :1] + 10).sqrt()).square().mean()  # the origin

    with pytest.raises(DebugKitError) as caught, watch(model, optimizer) as kit:
        compute = kit.step(loss_of) if marked else loss_of
        for (inputs,) in batches(x):
            update(optimizer, compute(inputs))
    finding = caught.value.finding
    assert finite(model)
    if marked:
        assert (finding.code, finding.samples) == ("nonfinite-forward", [SAMPLE])
        assert "# the origin" in line_of(finding)
    else:
        assert "kit.step" in str(finding)


def test_a_marked_function_runs_no_extra_time_in_a_run_that_goes_on():
    model, calls = network(), []
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    x, y = rows()
    y[8:16] = -100
    with watch(model, optimizer) as kit:

        @kit.step
        def loss_of(inputs, labels):
            calls.append(len(inputs))
            return F.cross_entropy(model(inputs), labels)

        for batch in batches(x, y):
            update(optimizer, loss_of(*batch))
    assert len(calls) == 8
    assert alarms(kit.report) == ["all-targets-ignored"]


def test_an_error_in_the_loop_is_the_same_object_with_its_values():
    model = network()
    with pytest.raises(RuntimeError) as caught, watch(model) as kit:
        for inputs, _ in batches(*rows()):
            weights = torch.ones(3)
            model(inputs) * weights  # the fault
    assert type(caught.value) is RuntimeError
    assert "# the fault" in line_of(kit.report.worst)
    assert "weights: float32 (3,)" in str(caught.value.__notes__)
    assert kit.report.worst.code == "step-failed"


@pytest.mark.parametrize("fails", [False, True])
def test_nothing_stays_patched(fails):
    def state():
        owners = [DataLoader, torch.Tensor, torch.amp.GradScaler, nn.Sequential, nn.Module]
        hooks = _global_optimizer_pre_hooks, nn.modules.module._global_forward_pre_hooks
        modes = torch.overrides._get_current_function_mode_stack()
        return [{key: id(value) for key, value in vars(owner).items()} for owner in owners], hooks, modes

    model = network()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    before = copy.deepcopy(state())
    with pytest.raises(KeyError) if fails else nullcontext(), watch():
        simple(model, optimizer, *rows())
        model(next(iter(batches(*rows())))[0])
        if fails:
            raise KeyError
    assert state() == before
    assert b"debugkit" not in pickle.dumps((model, optimizer))


def test_an_iterator_outlives_the_block():
    model, (x, y) = network(), rows()
    with watch(model):
        iterator = iter(batches(x, y, num_workers=1))
        model(next(iterator)[0])
    assert torch.equal(torch.cat([inputs for inputs, _ in iterator]), x[8:])


@pytest.mark.parametrize("own", [True, False])
def test_a_lightning_trainer_inside_is_watched_once(own, tmp_path):
    run = trainer(*[DebugKit()] * own, default_root_dir=tmp_path)
    before = list(run.callbacks)
    with watch() as kit:
        next(iter(loader()))
        run.fit(Model(), loader())
    assert kit.report.status == "finished"
    assert kit.report.calls == {"fit": 1}
    assert len(list(tmp_path.rglob("report.json"))) == 1
    assert run.callbacks == before


def test_a_block_without_a_step_says_so_and_fails_under_strict(log):
    with watch(network()):
        pass
    assert any("nothing was watched" in line for line in log)
    with pytest.raises(RuntimeError, match="nothing was watched"), watch(network(), strict=True):
        pass


def test_options_from_yaml(tmp_path):
    (tmp_path / "options.yaml").write_text("report_dir: here\nnonfinite:\n  action: skip\n")
    model, (x, y) = network(), rows()
    x[SAMPLE] = torch.nan
    with watch.from_yaml("options.yaml", model) as kit:
        simple(model, torch.optim.SGD(model.parameters(), 0.1), x, y)
    assert finite(model)
    assert kit.report.directory == tmp_path / "here"
    assert kit.report.worst.samples == [SAMPLE]


def test_wrong_use():
    with pytest.raises(TypeError, match=r"its model a torch Module.* got a DataLoader"):
        watch(loader())
    with pytest.raises(TypeError, match="got the class Linear"):
        watch(nn.Linear)
    with pytest.raises(TypeError, match="its optimizer"):
        watch(network(), network())
    with pytest.raises(ConfigError, match="did you mean 'strict'"):
        watch(stric=True)
    with pytest.raises(RuntimeError, match="inside a watch block already"), watch(), watch():
        pass


def test_each_fold_is_a_run_and_the_last_ones_model_is_freed(tmp_path):
    models, (x, y) = [], rows()
    with pytest.raises(DebugKitError) as caught, watch():
        for fold in range(3):
            model = network()
            models.append(weakref.ref(model))
            x[SAMPLE, 0] = torch.nan if fold == 2 else 0
            simple(model, torch.optim.SGD(model.parameters(), 0.1), x, y)
            assert [item() is not None for item in models] == [False] * fold + [True]
    assert caught.value.finding.samples == [SAMPLE]
    assert len(list(tmp_path.rglob("report.json"))) == 3


def test_a_teacher_that_was_trained_before_is_no_part_of_the_students_run():
    teacher, (x, y) = network(), rows(256)
    with watch() as kit:
        simple(teacher, earlier := torch.optim.SGD(teacher.parameters(), 0.1), x, y)
        teacher.eval()
        student = network()
        optimizer = torch.optim.SGD(student.parameters(), 0.1)
        for inputs, _ in batches(x, y):
            with torch.no_grad():
                target = teacher(inputs)
            update(optimizer, F.mse_loss(student(inputs), target))
    assert earlier.param_groups[0]["params"][0].grad is not None
    assert kit.report.findings == []


def test_a_loop_that_updates_by_hand_is_quiet_and_keeps_few_batches():
    model, inputs = nn.Linear(8, 4), []
    with watch(model) as kit:
        for x, y in batches(*rows(800)):
            inputs.append(weakref.ref(x))
            F.cross_entropy(model(x), y).backward()
            with torch.no_grad():
                for weight in model.parameters():
                    weight -= 0.1 * weight.grad
                    weight.grad = None
        assert sum(item() is not None for item in inputs) < 20
    assert alarms(kit.report) == []


def test_a_model_can_be_exported_inside_the_block():
    model, (x, y) = network(), rows()
    update(optimizer := torch.optim.SGD(model.parameters(), 0.1), F.cross_entropy(model(x), y))
    model.eval()
    graphs = []
    for around in (nullcontext, watch, lambda _: watch(None, optimizer)):
        with around(model):
            graphs.append([node.kind() for node in torch.jit.trace(model, x).graph.nodes()])
            assert torch.equal(torch.jit.script(model)(x), torch.fx.symbolic_trace(model)(x))
    assert graphs[0] == graphs[1] == graphs[2]
