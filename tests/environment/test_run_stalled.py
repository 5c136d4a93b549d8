import threading
import time
from pathlib import Path

from lightning_debugkit import DebugKit
from tests.helpers import Model, alarms, cross_entropy_step, fit, line_of, only


def test_a_step_that_hangs_is_reported_while_it_does():
    reported = threading.Event()

    def release():
        while not Path("out/report.json").exists() or "run-stalled" not in Path("out/report.json").read_text():
            time.sleep(0.1)
        reported.set()

    def step(self, batch):
        if self.global_step == 5:
            assert reported.wait(60)
        return cross_entropy_step(self, batch)

    threading.Thread(target=release, daemon=True).start()
    finding = only(fit(Model(step), kit=DebugKit(workers={"stall_seconds": 1}, report_dir="out")), "run-stalled")
    assert (finding.step, line_of(finding)) == (5, "assert reported.wait(60)")


def test_a_slow_first_step_is_no_stall():
    class Slow(Model):
        def on_train_batch_start(self, batch, batch_idx):
            time.sleep(0.8 * (batch_idx == 0))

    assert alarms(fit(Slow(), kit=DebugKit(environment={"stall_seconds": 0.5}))) == []
