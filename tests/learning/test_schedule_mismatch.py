"""Schedules that do not fit the run."""

import transformers as hf
from lightning.pytorch.callbacks import GradientAccumulationScheduler
from torch.optim import lr_scheduler as schedulers

from lightning_debugkit import LearningCheck
from tests.helpers import alarms, failed, fit, only, trainer
from tests.learning.parts import Run, blobs, scheduled, shuffled


def test_a_hugging_face_warm_up_in_a_run_of_one_epoch():
    module = scheduled(lambda optimizer: hf.get_linear_schedule_with_warmup(optimizer, 50, 160), "epoch", lr=5e-5)
    assert alarms(fit(module, shuffled(*blobs(512)), max_steps=16)) == ["schedule-mismatch"]


def test_the_step_at_which_the_rate_reached_zero_is_named():
    module = scheduled(lambda o: schedulers.LambdaLR(o, lambda step: max(0, 1 - step / 50)), "step")
    report = Run(module, shuffled(*blobs(432), batch_size=4)).fit(LearningCheck())
    assert "to 0 by step 50 of the run's 108" in only(report, "schedule-mismatch").message


def test_one_cycle_that_is_stepped_beyond_its_end():
    module = scheduled(lambda o: schedulers.OneCycleLR(o, 0.01, total_steps=10), "step")
    assert failed(ValueError, module, shuffled()).headline.startswith("error[schedule-mismatch]: OneCycleLR is 10")


def test_the_first_epochs_accumulation_is_not_taken_for_that_of_the_run():
    module = scheduled(lambda o: schedulers.OneCycleLR(o, 0.01, total_steps=4 * 32), "step")
    trainer(kit := LearningCheck(), GradientAccumulationScheduler({0: 4, 1: 1}), max_epochs=4).fit(
        module, shuffled(*blobs(128), batch_size=4)
    )
    assert alarms(kit.report) == []
    assert "the length of a learning-rate schedule" in kit.report.not_checked
