"""Runs with one silent mistake each. With ``fixed``, each has the fix that its finding gives."""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from torch import nn
from torch.optim import SGD, Adam
from torch.optim import lr_scheduler as schedulers
from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset, random_split
from torchmetrics.classification import MulticlassAccuracy, MulticlassPrecision

from tests.helpers import loader
from tests.learning.parts import (
    CE,
    Decoder,
    Run,
    adam,
    blobs,
    classify,
    counting,
    held_out,
    manual,
    model,
    net,
    next_token_accuracy,
    padded,
    scheduled,
    shuffled,
    token_loss,
)


class Fault(NamedTuple):
    build: object
    code: str
    says: str
    line: str | None
    harm: float | None
    """By how much the fix raises the run's score, at least."""


FAULTS = {}
LONG = 16 * 140
"""The samples of a run that gets past the first look at its loss, after 128 batches."""


def fault(code, says, line=None, harm=None):
    def register(build):
        FAULTS[build.__name__] = Fault(build, code, says, line, harm)
        return build

    return register


def epochs(count, **options):
    return {"max_epochs": count, **options}


class Stack(nn.Module):
    def __init__(self, container):
        super().__init__()
        self.first, self.hidden = nn.Linear(8, 8), container([nn.Linear(8, 2), nn.Linear(2, 4)])

    def forward(self, x):
        return self.hidden[1](self.hidden[0](self.first(x)).tanh())


@fault("not-optimized", "an nn.ModuleList or nn.ModuleDict", harm=0.1)
def layers_in_a_list(fixed):
    return Run(model(network=Stack(nn.ModuleList if fixed else list), optimizer=adam(0.03)), options=epochs(3))


@fault("not-optimized", "does not include a plain tensor")
def weight_that_is_a_plain_tensor(fixed):
    weight = torch.randn(8, 8) / 8
    weight = nn.Parameter(weight) if fixed else weight.requires_grad_()
    return Run(model(lambda self, batch: CE(self.net(batch[0] @ self.weight), batch[1]), weight=weight))


@fault("not-optimized", "built on other or older layers", harm=0.4)
def optimizer_of_another_model(fixed):
    return Run(model(optimizer=lambda weights: Adam(weights if fixed else net().parameters(), 0.01)))


@fault("not-optimized", "net.2.weight, net.2.bias get gradients")
def head_replaced_afterwards(fixed):
    def replace_head(self):
        self.net[2] = nn.Linear(16, 4)

    return Run(model(hooks={"configure_model" if fixed else "on_train_start": replace_head}))


@fault("not-optimized", "build the optimizer on the model's parameters()")
def new_layers_left_out_of_the_optimizer(fixed):
    return Run(model(optimizer=lambda weights: Adam(list(weights)[0 if fixed else 2 :])))


@fault("not-optimized", "add_param_group")
def unfrozen_without_the_optimizer(fixed):
    def unfreeze(self):
        if self.current_epoch == 1:
            self.net[0].requires_grad_(True)
            if fixed:
                self.trainer.optimizers[0].add_param_group({"params": self.net[0].parameters()})

    module = model(optimizer=lambda w: Adam(p for p in w if p.requires_grad), hooks={"on_train_epoch_start": unfreeze})
    module.net[0].requires_grad_(False)
    return Run(module, options=epochs(2))


@fault("not-optimized", "created again in every step", harm=0.4)
def layer_made_in_the_step(fixed):
    def step(self, batch):
        return CE((self.net[1] if fixed else nn.Linear(16, 4))(self.net[0](batch[0])), batch[1])

    return Run(model(step, nn.Sequential(net(outputs=16), nn.Linear(16, 4))))


@fault("no-update", "returned no loss", harm=0.4)
def loss_not_returned(fixed):
    return Run(model(lambda self, batch: [None, classify(self, batch)][fixed]))


def in_order(*actions):
    def step(self, batch):
        for action in actions:
            self.manual_backward(classify(self, batch)) if action == "backward" else getattr(
                self.optimizers(), action
            )()

    return step


@fault("no-update", "step() was not called", harm=0.4)
def never_stepped(fixed):
    return Run(manual(in_order("zero_grad", "backward", *["step"] * fixed)))


@fault("no-update", "cleared between backward and step()", harm=0.4)
def cleared_before_the_step(fixed):
    return Run(
        manual(in_order("zero_grad", "backward", "step") if fixed else in_order("backward", "zero_grad", "step"))
    )


@fault("no-update", "the learning rate is 0", harm=0.4)
def rate_of_zero(fixed):
    return Run(model(optimizer=adam(0.01 * fixed)))


@fault("no-update", "too small for torch.bfloat16")
def rate_below_the_precision(fixed):
    return Run(model(optimizer=adam(2e-5)), options=epochs(2, precision="bf16-mixed" if fixed else "bf16-true"))


@fault("no-update", "barely moved in 40 batches", harm=0.4)
def tiny_rate(fixed):
    return Run(model(optimizer=adam(0.01 if fixed else 1e-7)), options=epochs(2))


@fault("no-update", "configure_optimizers returned none", harm=0.4)
def optimizer_not_returned(fixed):
    return Run(model(optimizer=adam() if fixed else lambda weights: None))


@fault("no-update", "use_pl_optimizer=False")
def raw_optimizer_so_no_checkpoint(fixed):
    def step(self, batch):
        optimizer = self.optimizers(use_pl_optimizer=fixed)
        optimizer.zero_grad()
        self.manual_backward(classify(self, batch))
        optimizer.step()

    return Run(manual(step), options=epochs(1, enable_checkpointing=True))


@fault("no-update", "max_epochs=0", harm=0.4)
def no_epoch(fixed):
    return Run(model(), options=epochs(int(fixed)))


def gan(detach_generator=False, clear=True):
    def step(self, batch):
        for_critic, for_generator = self.optimizers()
        fake = self.generator(torch.randn(len(batch[0]), 8))
        for_critic.zero_grad(set_to_none=False)
        self.manual_backward(F.softplus(-self.net(batch[0])).mean() + F.softplus(self.net(fake.detach())).mean())
        for_critic.step()
        if clear:
            for_generator.zero_grad()
        self.manual_backward(F.softplus(-self.net(fake.detach() if detach_generator else fake)).mean())
        for_generator.step()

    hooks = {"configure_optimizers": lambda self: [Adam(self.net.parameters()), Adam(self.generator.parameters())]}
    return manual(step, net(outputs=1), hooks=hooks, generator=net(outputs=8))


@fault("no-update", "optimizer 1 (Adam): none of its parameters has a gradient")
def generator_detached(fixed):
    return Run(gan(detach_generator=not fixed))


@fault("stale-gradients", ".2.bias is never cleared")
def one_of_two_optimizers_not_cleared(fixed):
    return Run(gan(clear=fixed))


@fault("stale-gradients", "zero_grad()")
def plain_backward_without_zero_grad(fixed):
    def step(self, batch):
        classify(self, batch).backward()
        self.optimizers(use_pl_optimizer=False).step()
        for weight in self.parameters() if fixed else ():
            weight.grad.data.zero_()

    return Run(manual(step))


def with_penalty(penalty):
    """The penalty is to keep the logits small, which is what the score measures."""

    def step(self, batch):
        logits = self.net(batch[0])
        return CE(logits, batch[1]) + 0.5 * penalty(logits)

    return Run(model(step, optimizer=adam(0.03)), score=lambda module: -module.net(blobs()[0]).square().mean().item())


@fault("no-gradient", ".item()", line=".item()", harm=3)
def penalty_through_item(fixed):
    return with_penalty(lambda z: z.square().mean() if fixed else z.square().mean().item())


@fault("no-gradient", ".numpy()", line=".numpy()", harm=3)
def penalty_through_numpy(fixed):
    return with_penalty(lambda z: z.square().mean() if fixed else torch.tensor(np.square(z.detach().numpy()).mean()))


@fault("no-gradient", "torch.stack", line="torch.tensor(", harm=3)
def penalty_through_a_new_tensor(fixed):
    def penalty(logits):
        parts = [column.square().mean() for column in logits.T]
        return (torch.stack(parts) if fixed else torch.tensor(parts)).mean()

    return with_penalty(penalty)


@fault("no-gradient", "no_grad", line=".square()", harm=3)
def penalty_under_no_grad(fixed):
    def penalty(logits):
        with torch.set_grad_enabled(fixed):
            return logits.square().mean()

    return with_penalty(penalty)


@fault("no-gradient", "create_graph=True", line="autograd.grad")
def gradient_penalty_without_a_graph(fixed):
    def step(self, batch):
        logits = self.net(x := batch[0].requires_grad_())
        (slope,) = torch.autograd.grad(logits.sum(), x, retain_graph=True, create_graph=fixed)
        return CE(logits, batch[1]) + slope.square().mean()

    return Run(model(step))


@fault("no-gradient", "the loss gives the model no gradient: argmax", line="argmax", harm=0.4)
def loss_of_argmax_made_to_require_grad(fixed):
    def step(self, batch):
        chosen = self.net(batch[0]).argmax(1)
        return classify(self, batch) if fixed else F.mse_loss(chosen.float(), batch[1].float()).requires_grad_()

    return Run(model(step))


@fault("no-gradient", "round detached it", line=".round()")
def overlap_of_rounded_predictions(fixed):
    return with_penalty(lambda z: (z.sigmoid() if fixed else z.sigmoid().round()).mean())


@fault("schedule-mismatch", "SequentialLR is 40 steps long but is stepped once per epoch")
def warm_up_and_cosine_by_epochs(fixed):
    def make(optimizer):
        parts = [schedulers.LinearLR(optimizer, 0.1, 1, 5), schedulers.CosineAnnealingLR(optimizer, 35)]
        return schedulers.SequentialLR(optimizer, parts, [5])

    return Run(scheduled(make, "step" if fixed else "epoch"), options=epochs(2))


@fault("schedule-mismatch", "far from its end when the run ended after 40 of its 150 steps")
def cosine_far_longer_than_the_run(fixed):
    return Run(scheduled(lambda o: schedulers.CosineAnnealingLR(o, 50 if fixed else 150), "step"), options=epochs(2))


@fault("schedule-mismatch", '"interval": "step"', harm=0.3)
def warm_up_by_epochs(fixed):
    module = scheduled(lambda o: schedulers.LambdaLR(o, lambda n: min(1, n / 50)), "step" if fixed else "epoch")
    return Run(module, options=epochs(3))


@fault("schedule-mismatch", "by only 1e-07 in each")
def warm_up_by_epochs_with_the_rate_in_the_function(fixed):
    interval = "step" if fixed else "epoch"
    module = scheduled(lambda o: schedulers.LambdaLR(o, lambda n: min(1e-3, 1e-7 * (n + 1))), interval, lr=1.0)
    return Run(module, options=epochs(3))


@fault("schedule-mismatch", "remove your own scheduler.step() call", harm=0.1)
def stepped_by_hand_as_well(fixed):
    module = scheduled(lambda o: schedulers.StepLR(o, 1, 0.3), "epoch")
    if not fixed:
        module.on_train_batch_end = lambda *_: module.lr_schedulers().step()
    return Run(module, options=epochs(3))


@fault("schedule-mismatch", "estimated_stepping_batches")
def decay_as_long_as_one_epoch(fixed):
    return Run(scheduled(lambda o: schedulers.PolynomialLR(o, 100 if fixed else 20), "step"), options=epochs(5))


@fault("schedule-mismatch", "OneCycleLR is 60 steps long", harm=0.1)
def one_cycle_by_epochs(fixed):
    module = scheduled(lambda o: schedulers.OneCycleLR(o, 0.01, total_steps=60), "step" if fixed else "epoch")
    return Run(module, options=epochs(3))


@fault("schedule-mismatch", '"interval": "epoch"', harm=0.2)
def decay_at_every_step(fixed):
    return Run(scheduled(lambda o: schedulers.StepLR(o, 1, 0.3), "epoch" if fixed else "step"), options=epochs(3))


@fault("schedule-mismatch", "over after 3 steps")
def cosine_of_epochs_at_every_step(fixed):
    return Run(scheduled(lambda o: schedulers.CosineAnnealingLR(o, 3), "epoch" if fixed else "step"), options=epochs(3))


@fault("schedule-mismatch", "1280 steps long, but the run has 40 optimizer steps")
def one_cycle_sized_by_samples(fixed):
    module = scheduled(lambda o: schedulers.OneCycleLR(o, 0.01, total_steps=40 if fixed else 1280), "step")
    return Run(module, options=epochs(2))


@fault("schedule-mismatch", "40 steps long, but the run has 10 optimizer steps")
def one_cycle_without_regard_to_accumulation(fixed):
    module = scheduled(lambda o: schedulers.OneCycleLR(o, 0.01, total_steps=10 if fixed else 40), "step")
    return Run(module, options=epochs(2, accumulate_grad_batches=4))


@fault("schedule-mismatch", "in its warm-up")
def warm_up_longer_than_the_run(fixed):
    module = scheduled(lambda o: schedulers.OneCycleLR(o, 0.01, total_steps=40 if fixed else 777), "step")
    return Run(module, options=epochs(2))


@fault("schedule-mismatch", "is 7 steps long, but the run has 40")
def cosine_that_rises_again(fixed):
    return Run(scheduled(lambda o: schedulers.CosineAnnealingLR(o, 40 if fixed else 7), "step"), options=epochs(2))


@fault("schedule-mismatch", "was not stepped")
def scheduler_under_manual_optimization(fixed):
    module = scheduled(lambda o: schedulers.StepLR(o, 1, 0.5), "epoch")
    module.automatic_optimization = False
    module.step = in_order("zero_grad", "backward", "step")
    if fixed:
        module.on_train_epoch_end = lambda: module.lr_schedulers().step()
    return Run(module, options=epochs(2))


@fault("wrong-mode", "net is being trained in eval mode")
def loaded_in_eval_mode(fixed):
    return Run(model(network=net(nn.Dropout()).train(fixed)))


@fault("wrong-mode", "its dropout is off")
def recurrent_layer_in_eval_mode(fixed):
    return Run(model(lambda self, b: CE(self.net(b[0][None])[0][0], b[1]), nn.GRU(8, 4, 2, dropout=0.1).train(fixed)))


@fault("wrong-mode", "again after any code that calls eval()")
def left_in_eval_mode_by_a_hook(fixed):
    hooks = {"on_train_epoch_end": lambda self: self.eval().train(fixed)}
    return Run(model(network=net(nn.Dropout()), hooks=hooks), options=epochs(2))


@fault("wrong-mode", "training=self.training", line="F.dropout", harm=0.1)
def functional_dropout(fixed):
    class Dropping(nn.Module):
        def forward(self, x):
            if fixed:
                return F.dropout(x, 0.8, training=self.training)
            return F.dropout(x, 0.8)

    return Run(model(network=net(Dropping())), validation=held_out(), options=epochs(2))


def long_run(module, *tensors):
    return Run(module, shuffled(*(tensors or blobs(LONG)), batch_size=16), learning={"min_steps": 128})


@fault("not-learning", "ReLU units after net.0 are dead", harm=0.4)
def dead_units(fixed):
    module = model()
    nn.init.constant_(module.net[0].bias, 0 if fixed else -30)
    return Run(module, shuffled(*blobs(3200), batch_size=16))


@fault("not-learning", "remove the ReLU after the last layer")
def dead_relu_on_the_output(fixed):
    x = torch.randn(LONG, 8)
    network = net(outputs=1).append(nn.Identity() if fixed else nn.ReLU())
    nn.init.constant_(network[2].bias, 1)  # so the first steps overshoot
    module = model(lambda self, b: F.mse_loss(self.net(b[0]), b[1]), network, adam(0.05))
    return long_run(module, x, x[:, :1].sigmoid() / 10)


@fault("not-learning", "a dropout with p=1", harm=0.4)
def probability_of_keeping_as_dropout(fixed):
    return long_run(model(network=net(nn.Dropout(0.0 if fixed else 1.0))))


@fault("not-learning", "do not start the weights at 0", harm=0.4)
def all_weights_start_at_zero(fixed):
    module = model()
    for weight in () if fixed else module.parameters():
        nn.init.zeros_(weight)
    return long_run(module)


@fault("not-learning", "lower weight_decay from 2 ", harm=0.3)
def far_too_much_weight_decay(fixed):
    return long_run(model(optimizer=lambda weights: Adam(weights, 0.01, weight_decay=1e-4 if fixed else 2)))


@fault("not-learning", "must return a factor", harm=0.3)
def schedule_that_returns_the_rate(fixed):
    return long_run(scheduled(lambda o: schedulers.LambdaLR(o, lambda _: 1 if fixed else 1e-3), "epoch", lr=1e-3))


@fault("not-learning", "ln 4 = 1.39", harm=0.4)
def labels_shuffled_apart_from_inputs(fixed):
    x, y = blobs(LONG)
    return long_run(model(optimizer=adam(0.002)), x, y if fixed else y[torch.randperm(len(y))])


@fault("not-learning", "the targets' variance")
def regression_on_the_wrong_rows(fixed):
    x = torch.randn(LONG, 8)
    module = model(lambda self, b: F.mse_loss(self.net(b[0]), b[1]), net(outputs=1), adam(0.002))
    return long_run(module, x, x[:, :1] if fixed else x[:, :1].flip(0))


@fault("not-learning", "batch[0] is not normalised")
def one_feature_in_thousands(fixed):
    x, y = blobs(LONG)
    x[:, 0] = torch.randn(LONG) * (1 if fixed else 1e5)
    return long_run(model(), x, y)


@fault("not-learning", "the targets are not normalised")
def prices_as_targets(fixed):
    x = torch.randn(LONG, 8)
    module = model(lambda self, b: F.mse_loss(self.net(b[0]), b[1]), net(outputs=1), adam(0.002))
    return long_run(module, x, x[:, :1] if fixed else 2e5 + 5e4 * x[:, :1])


@fault("not-learning", "wrong sign", harm=0.4)
def likelihood_without_its_minus(fixed):
    def step(self, batch):
        likelihood = self.net(batch[0]).log_softmax(1).gather(1, batch[1][:, None]).mean()
        return -likelihood if fixed else likelihood

    return Run(model(step), options=epochs(3))


@fault("not-learning", "rises steadily", harm=0.4)
def optimizer_that_maximises(fixed):
    return long_run(model(optimizer=lambda weights: Adam(weights, maximize=not fixed)))


@fault("divergence", "at learning rate 0.6")
def loss_that_explodes_and_stays_finite(fixed):
    x, rate = torch.randn(640, 8).sign(), 0.06 if fixed else 0.6
    module = model(lambda self, b: F.mse_loss(self.net(b[0]), b[0][:, :1]), nn.Linear(8, 1), lambda w: SGD(w, rate))
    return Run(module, shuffled(1.5 * x))


@fault("constant-data", "the input batch[0] is the same in all 640", harm=0.4)
def every_index_gives_the_first_input(fixed):
    x, y = blobs()
    return Run(model(), held_out(x if fixed else x[:1].expand_as(x), y), held_out())


@fault("constant-data", "batch[0] is the same for every sample of a batch")
def integer_division_in_the_step(fixed):
    x, y = blobs()
    module = model(lambda self, b: CE(self.net((b[0] / 255 if fixed else b[0] // 255).float()), b[1]))
    return Run(module, shuffled((16 * x + 128).clamp(0, 254).byte(), y))


@fault("not-learning", "from net.2 on, the output no longer depends on the input")
def activation_that_saturates(fixed):
    network = nn.Sequential(nn.Linear(8, 16), nn.Hardtanh(), nn.Linear(16, 4))
    nn.init.constant_(network[0].bias, 0 if fixed else 30)
    return long_run(model(network=network))


@fault("constant-data", "the label batch[1] is the same", harm=0.4)
def every_label_is_zero(fixed):
    x, y = blobs()
    return Run(model(), shuffled(x, y * fixed))


def by_class(count=640):
    x, y = blobs(count)
    return x[y.argsort()], y.sort().values


@fault("sorted-data", "4 classes came one after another", harm=0.1)
def sorted_by_class(fixed):
    return Run(model(optimizer=adam(0.1)), loader(*by_class(), batch_size=16, shuffle=fixed))


@fault("sorted-data", "IterableDataset")
def sorted_stream(fixed):
    class Stream(IterableDataset):
        def __iter__(self):
            return zip(*(blobs(320) if fixed else by_class(320)), strict=True)

    return Run(model(), DataLoader(Stream(), 32), options=epochs(2))


def validated(train, validation, module=None):
    def score(module):
        return (module.net(validation[0]).argmax(1) == validation[1]).float().mean().item()

    return Run(module or model(), shuffled(*train), held_out(*validation), epochs(2), score)


def pixels(count):
    x, y = blobs(count)
    return (0.5 + x / 8).clamp(0, 1), y


@fault("train-val-mismatch", "batch[0] has mean", harm=0.1)
def validation_in_bytes(fixed):
    (x, y), (held, labels) = pixels(640), pixels(128)
    return validated((2 * x - 1, y), (2 * held - 1 if fixed else 255 * held, labels))


@fault("train-val-mismatch", "same scaling and normalisation", harm=0.1)
def only_training_is_centred(fixed):
    (x, y), (held, labels) = pixels(640), pixels(128)
    return validated(((x - 0.5) / 0.4, y), ((held - 0.5) / 0.4 if fixed else held, labels))


@fault("train-val-mismatch", "the input of net.0")
def normalised_in_the_training_step_only(fixed):
    module = model(lambda self, b: CE(self.net((b[0] - 0.5) * 5 if self.training or fixed else b[0]), b[1]))
    return validated(pixels(640), pixels(128), module)


@fault("train-val-overlap", "50 of 200 validation samples (25%)")
def subsets_that_share_indices(fixed):
    whole = TensorDataset(*blobs(800))
    train, validation = Subset(whole, range(550 if fixed else 600)), Subset(whole, list(range(550, 750)))
    return Run(model(), DataLoader(train, 32, shuffle=True), DataLoader(validation, 50))


@fault("train-val-overlap", "160 of 160 validation samples")
def trained_on_the_whole_dataset(fixed):
    train, validation = random_split(whole := TensorDataset(*blobs(800)), [640, 160])
    return Run(model(), DataLoader(train if fixed else whole, 32, shuffle=True), DataLoader(validation, 32))


@fault("train-val-overlap", "64 of 128 validation samples (50%)")
def copies_of_training_samples(fixed):
    (x, y), (held, labels) = blobs(), blobs(128)
    return validated((x, y), (held if fixed else torch.cat([x[:64], held[64:]]), labels))


def measured(step, hooks=None, count=1, **metrics):
    def both(self, batch):
        logits = self.net(batch[0])
        step(self, logits, batch[1])
        return CE(logits, batch[1])

    return Run(model(both, hooks=hooks, **metrics), shuffled(*blobs(160)), held_out(), epochs(count))


@fault("metric-misuse", "updated in training and in validation")
def one_metric_for_both_stages(fixed):
    def step(self, logits, labels):
        metric = self.second if fixed and not self.training else self.first
        metric(logits, labels)
        self.log("train_acc" if self.training else "val_acc", metric)

    return measured(step, first=MulticlassAccuracy(4), second=MulticlassAccuracy(4))


@fault("metric-misuse", "never reset")
def metric_never_reset(fixed):
    def end(self):
        self.log("val_acc", self.metric.compute())
        if fixed:
            self.metric.reset()

    def step(self, logits, labels):
        return self.training or self.metric.update(logits, labels)

    return measured(step, {"on_validation_epoch_end": end}, 2, metric=MulticlassAccuracy(4))


@fault("metric-misuse", "swap the arguments", line=".argmax(1)")
def metric_arguments_swapped(fixed):
    def step(self, logits, labels):
        self.metric(*(logits.argmax(1), labels)[:: 1 if fixed else -1])

    return measured(step, metric=MulticlassPrecision(4))


def logging_step(self, batch):
    loss = CE(logits := self.net(batch[0]), batch[1])
    if not self.training:
        self.log_dict({"val_loss": loss, "val_acc": (logits.argmax(1) == batch[1]).float().mean()})
    return loss


def watched(callback, count=2):
    options = epochs(count, callbacks=[callback], enable_checkpointing=isinstance(callback, ModelCheckpoint))
    return Run(model(logging_step), shuffled(*blobs(160)), held_out(), options)


@fault("monitor-mismatch", 'pass mode="max" to ModelCheckpoint', harm=0.1)
def checkpoint_of_the_lowest_accuracy(fixed):
    run = watched(checkpoint := ModelCheckpoint(monitor="val_acc", mode="max" if fixed else "min"), 4)
    run.score = lambda _: checkpoint.best_model_score.item()
    return run


@fault("monitor-mismatch", "the nearest key is")
def early_stopping_on_a_misspelt_key(fixed):
    return watched(EarlyStopping("val_loss" + ("" if fixed else "es"), strict=False))


@fault("monitor-mismatch", "ReduceLROnPlateau minimises")
def plateau_of_an_accuracy(fixed):
    module = scheduled(lambda o: schedulers.ReduceLROnPlateau(o, "max" if fixed else "min"), "epoch", monitor="val_acc")
    module.step = logging_step
    return Run(module, shuffled(*blobs(160)), held_out(), epochs(4))


@fault("monitor-mismatch", "lower every_n_train_steps from 100 to 10")
def checkpoints_rarer_than_the_run_is_long(fixed):
    return watched(ModelCheckpoint(every_n_train_steps=5 if fixed else 100))


def encoder(batch_first=True, padding_idx=None):
    layer = nn.TransformerEncoderLayer(8, 1, 8, dropout=0.0, batch_first=batch_first)
    return nn.ModuleList([nn.Embedding(16, 8, padding_idx), layer, nn.Linear(8, 4)])


@fault("padding-not-masked", "gets no attention mask", line="self.net[1](")
def padding_without_a_mask(fixed):
    def step(self, batch):
        hidden = self.net[1](self.net[0](batch[0]), src_key_padding_mask=batch[0] == 0 if fixed else None)
        return CE(self.net[2](hidden[:, 0]), batch[1])

    tokens = padded(64)
    return Run(model(step, encoder(padding_idx=0)), shuffled(tokens, tokens[:, 0] % 4))


@fault("samples-mixed", "pass batch_first=True")
def layer_without_batch_first(fixed):
    def step(self, batch):
        return CE(self.net[2](self.net[1](self.net[0](batch[0]))[:, 0]), batch[1])

    tokens = torch.cat([torch.zeros(1000, 1), torch.randint(4, 8, (1000, 2))], 1).long()
    tokens[:, 2] = tokens[:, 1]
    run = Run(model(step, encoder(fixed)), shuffled(tokens, tokens[:, 1] - 4, batch_size=16))
    run.learning = {"min_steps": 60}
    return run


def language_model(step, *tensors, network=None):
    module = model(step, network or Decoder(), adam(0.03))
    return Run(module, shuffled(*(tensors or [counting()])), score=next_token_accuracy)


@fault("label-shift", "not shifted", line="transpose", harm=0.8)
def labels_not_shifted(fixed):
    def step(self, batch):
        logits, tokens = self.net(batch[0]), batch[0]
        logits, tokens = (logits[:, :-1], tokens[:, 1:]) if fixed else (logits, tokens)
        return CE(logits.transpose(1, 2), tokens)

    return language_model(step)


@fault("label-shift", "shifted twice", harm=0.8)
def labels_shifted_twice(fixed):
    def step(self, batch):
        inputs, labels = batch[0][:, :-1], batch[0][:, :-1] if fixed else batch[0][:, 1:]
        return token_loss(self.net(inputs)[:, :-1], labels[:, 1:])

    return language_model(step)


@fault("label-shift", "counts padding")
def padding_in_the_loss(fixed):
    def step(self, batch):
        return token_loss(self.net(batch[0][:, :-1]), batch[0][:, 1:], ignore_index=0 if fixed else -100)

    return language_model(step, padded(), network=Decoder(padding_idx=0))


def recurrent(outputs):
    return nn.ModuleList([nn.Embedding(16, 8), nn.GRU(8, 8, batch_first=True), nn.Linear(8, outputs)])


@fault("label-shift", "not shifted")
def recurrent_model_without_a_shift(fixed):
    def step(self, batch):
        logits = self.net[2](self.net[1](self.net[0](batch[0][:, :-1]))[0])
        return token_loss(logits, batch[0][:, 1:] if fixed else batch[0][:, :-1])

    return language_model(step, network=recurrent(16))
