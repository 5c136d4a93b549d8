"""Resumes from real checkpoints."""

from collections import Counter

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.optim import SGD
from torch.optim import lr_scheduler as schedulers
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from lightning_debugkit import DebugKit
from tests.helpers import alarms, only, trainer
from tests.learning.parts import CE, blobs, model, scheduled, shuffled


def resumed(build, data=shuffled, steps=40, more=20, second=None, seeds=(0, 1), **kit_options):
    """Stop a run after so many steps, resume it with a new model, and return the second report."""
    path = None
    for seed, make, last in zip(seeds, (build, second or build), (steps, steps + more), strict=True):
        torch.manual_seed(seed)
        kit = DebugKit(workers=False, environment=False, **kit_options)
        saver = ModelCheckpoint("checkpoints", every_n_train_steps=steps)
        run = trainer(kit, saver, enable_checkpointing=True, max_epochs=-1, max_steps=last)
        run.fit(make(), data(), ckpt_path=path)
        path = saver.best_model_path
    return kit.report


def numbered(seen):
    def step(self, batch):
        seen.update(batch[2].tolist())
        return CE(self.net(batch[0]), batch[1])

    return lambda: model(step)


def numbered_rows():
    return TensorDataset(*blobs(800), torch.arange(800))


@pytest.mark.parametrize(("shuffle", "seeds"), [(False, (0, 1)), (True, (0, 0))])
def test_the_repeated_and_the_missing_samples_are_counted(shuffle, seeds):
    seen = Counter()
    report = resumed(numbered(seen), lambda: DataLoader(numbered_rows(), 20, shuffle), 10, 30, seeds=seeds)
    assert (sum(count == 2 for count in seen.values()), 800 - len(seen)) == (200, 200)
    finding = only(report, "resume-mismatch")
    assert "over: 200 samples are trained on twice and 200 are left out" in finding.message
    assert "StatefulDataLoader" in finding.fix


def test_the_count_follows_a_change_of_the_batch_size():
    seen = Counter()
    sizes = iter([20, 10])
    report = resumed(numbered(seen), lambda: DataLoader(numbered_rows(), next(sizes)), 10, 70)
    evidence = only(report, "resume-mismatch").evidence
    assert evidence["repeated"] == sum(count == 2 for count in seen.values()) == 200
    assert evidence["left_out"] == 800 - len(seen) == 100


def test_another_shuffle_gets_an_estimate():
    seen = Counter()
    report = resumed(numbered(seen), lambda: DataLoader(numbered_rows(), 20, True), 10, 30)
    assert only(report, "resume-mismatch").evidence["left_out"] == pytest.approx(800 - len(seen), abs=20)


def test_a_stream_that_starts_over():
    class Stream(IterableDataset):
        def __iter__(self):
            return zip(*rows, strict=True)

    rows = blobs()
    report = resumed(model, lambda: DataLoader(Stream(), 32), 5, 8)
    assert "160 samples are trained on twice" in only(report, "resume-mismatch").message


def test_a_stateful_loader_is_quiet():
    class Stateful(DataLoader):
        def __init__(self):
            self.done = 0
            super().__init__(numbered_rows(), batch_sampler=self.Batches(self))

        class Batches(list):
            def __init__(self, loader):
                super().__init__(torch.arange(800).view(40, 20).tolist())
                self.loader = loader

            def __iter__(self):
                for batch in self[self.loader.done :]:
                    self.loader.done += 1
                    yield batch

        def state_dict(self):
            return {"done": self.done}

        def load_state_dict(self, state):
            self.done = state["done"]

    seen = Counter()
    assert alarms(resumed(numbered(seen), Stateful, 10, 30)) == []
    assert set(seen.values()) == {1}


def decay_by_a_hook(self):
    self.trainer.optimizers[0].param_groups[0]["lr"] = 0.01 * 0.1 ** (self.current_epoch // 2)


@pytest.mark.parametrize(
    "build",
    [
        lambda: model(optimizer=lambda weights: SGD(weights, 0.1)),
        lambda: scheduled(lambda o: schedulers.StepLR(o, 2, 0.1), "epoch"),
        lambda: scheduled(lambda o: schedulers.CosineAnnealingWarmRestarts(o, 41), "step"),
        lambda: scheduled(lambda o: schedulers.LambdaLR(o, lambda step: 1 - step / 61), "step"),
        lambda: scheduled(lambda o: schedulers.LambdaLR(o, lambda step: 0.1 if step > 41 else 1), "step"),
        lambda: model(hooks={"on_train_epoch_start": decay_by_a_hook}),
    ],
)
def test_a_faithful_resume_is_quiet(build):
    report = resumed(build)
    assert alarms(report) == []
    assert "resume" not in str(report.not_checked)


def test_a_checkpoint_from_the_epoch_at_whose_end_max_steps_was_reached():
    trainer(saver := ModelCheckpoint("checkpoints"), enable_checkpointing=True, max_steps=20).fit(model(), shuffled())
    trainer(kit := DebugKit(), max_epochs=2).fit(model(), shuffled(), ckpt_path=saver.best_model_path)
    assert alarms(kit.report) == []


def test_a_warm_up_that_counts_its_own_steps():
    def warm_up(self, *_):
        self.count += 1
        self.trainer.optimizers[0].param_groups[0]["lr"] = 0.01 * min(1, self.count / 20)

    report = resumed(lambda: model(hooks={"on_train_batch_start": warm_up}, count=0))
    assert "from 0.01 to 0.0005 at step 40" in only(report, "resume-mismatch").message


def test_a_schedule_of_another_length():
    def decay(length):
        return lambda: scheduled(lambda o: schedulers.LambdaLR(o, lambda step: 1 - step / length), "step")

    assert "from 0.002 to 0.00" in only(resumed(decay(50), second=decay(100)), "resume-mismatch").message


@pytest.mark.parametrize(("key", "says"), [("lr_schedulers", "StepLR was not"), ("optimizer_states", "exp_avg")])
def test_a_part_that_is_not_restored(key, says):
    def build():
        module = scheduled(lambda o: schedulers.StepLR(o, 3), "epoch")
        module.on_load_checkpoint = lambda checkpoint: checkpoint[key].clear()
        return module

    assert says in only(resumed(build), "resume-mismatch").message


@pytest.mark.parametrize("report_dir", [None, "out"])
def test_a_loss_that_jumps_since_a_tensor_is_no_buffer(report_dir):
    def build():
        return model(lambda self, batch: CE(self.net(batch[0] @ self.mixing), batch[1]), mixing=torch.randn(8, 8))

    assert "the loss jumped from 0." in only(resumed(build, report_dir=report_dir), "resume-mismatch").message


def test_without_the_earlier_report_the_loss_is_listed_as_not_checked():
    trainer(DebugKit(), max_epochs=2).fit(model(), shuffled())  # another run, which has just ended
    (first := trainer()).fit(model(), shuffled())
    first.save_checkpoint("last.ckpt")
    trainer(kit := DebugKit(), max_epochs=2).fit(model(), shuffled(), ckpt_path="last.ckpt")
    assert "the loss after the resume" in kit.report.not_checked
