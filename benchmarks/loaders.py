"""Tuned loaders beside a grid search, torch's default and Lightning's rule of thumb.

Throughput is steps a second once the setting has settled, the start of each epoch included. The grid's best setting and
the tuned runs are measured in turn several times, and their medians are compared.

    python -m benchmarks.loaders [DATA...]
"""

import io
import sys
import tempfile
import time
from statistics import median

import lightning.pytorch as pl
import numpy as np
import torch
from lightning.fabric.utilities import suggested_max_num_workers
from loguru import logger
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, Dataset

from benchmarks import workloads
from lightning_debugkit import DebugKit

BATCH, GRID, TOO_MANY = 16, (0, 1, 2, 4, 8, 16, 32), 32
EPOCHS = {"long": 100_000, "short": 16}
SECONDS, REPEATS, SETTLE = 2.0, 3, 96


def jpeg():
    smooth = Image.fromarray(np.random.default_rng(0).integers(255, size=(32, 32, 3), dtype=np.uint8)).resize(
        (320, 320)
    )
    smooth.save(file := io.BytesIO(), "JPEG", quality=90)
    return file.getvalue()


class Data(Dataset):
    def __init__(self, kind, batches):
        self.kind, self.length, self.features, self.jpeg = kind, batches * BATCH, torch.randn(256, 64), jpeg()

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        if self.kind == "io":
            time.sleep(0.003)
        elif self.kind == "cpu":
            sum(number * number for number in range(20_000))
        elif self.kind == "jpeg":
            image = Image.open(io.BytesIO(self.jpeg)).convert("L").resize((8, 8))
            return torch.from_numpy(np.asarray(image, dtype=np.float32).flatten() / 255), index % 10
        return self.features[index % 256], index % 10


class Clock(pl.Callback):
    """Lets the run settle, and then counts steps over whole epochs if they are short."""

    def __init__(self, batches, settle):
        self.every, self.settle, self.marks = batches if batches < 1000 else 1, settle, []

    def on_message(self, message):
        """After a change, the batches of the old workers are used up and the new setting is on trial."""
        if "changed num_workers" in message or "went back" in message:
            self.settle, self.marks = self.step + SETTLE, []

    def on_train_batch_end(self, trainer, *_):
        self.step = trainer.global_step
        if trainer.global_step == 1:
            self.started = time.perf_counter()
        if trainer.global_step >= self.settle and trainer.global_step % self.every == 0:
            self.marks.append((trainer.global_step, time.perf_counter()))
            trainer.should_stop = self.marks[-1][1] - self.marks[0][1] > SECONDS

    @property
    def rate(self):
        return (self.marks[-1][0] - self.marks[0][0]) / (self.marks[-1][1] - self.marks[0][1])

    @property
    def lost(self):
        """The seconds from the first step until the run had settled, beyond what its steady rate would have needed."""
        return self.marks[0][1] - self.started - (self.marks[0][0] - 1) / self.rate


def run(kind, batches, workers, *, persistent=False, tune=False):
    loader = DataLoader(Data(kind, batches), BATCH, num_workers=workers, persistent_workers=persistent and workers > 0)
    clock = Clock(batches, settle=SETTLE if tune else max(4, min(3 * workers, batches)))
    sink = logger.add(clock.on_message)
    with tempfile.TemporaryDirectory() as folder:
        kit = DebugKit(
            checks=False, nonfinite=False, replay=False, environment=False, workers={"tune": "apply"}, report_dir=folder
        )
        trainer = pl.Trainer(callbacks=[clock, kit] if tune else [clock], max_epochs=-1, devices=1, **workloads.QUIET)
        trainer.fit(workloads.Task(nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 10))), loader)
        clock.setting = kit.report.loaders[0]["phases"][-1]["setting"] if tune else None
    logger.remove(sink)
    return clock


def measure(kind, epochs):
    batches = EPOCHS[epochs]
    # With short epochs the grid has persistent workers, since nothing else comes close.
    options = {"persistent": epochs == "short"}
    grid = {workers: run(kind, batches, workers, **options).rate for workers in GRID}
    best = max(grid, key=grid.get)
    rounds = [
        [run(kind, batches, best, **options), run(kind, batches, 0, tune=True), run(kind, batches, TOO_MANY, tune=True)]
        for _ in range(REPEATS)
    ]
    reference = median(clocks[0].rate for clocks in rounds)
    rule = run(kind, batches, suggested_max_num_workers(1)).rate
    cells = [
        f"{kind}, {epochs}",
        f"{reference:.0f}/s at {best}",
        f"{grid[0] / reference:.0%}",
        f"{rule / reference:.0%}",
    ]
    for clocks in list(zip(*rounds, strict=True))[1:]:
        share, lost = median(clock.rate for clock in clocks) / reference, median(clock.lost for clock in clocks)
        cells.append(f"{share:.0%} at {clocks[-1].setting.partition(',')[0].partition('=')[2]}, {lost:.1f} s")
    return cells


if __name__ == "__main__":
    workloads.silence()
    print(f"| data, epochs | grid's best | default | Lightning's rule | tuned from 0 | tuned from {TOO_MANY} |")
    print("|---" * 6 + "|", flush=True)
    for name in sys.argv[1:] or ("memory", "io", "cpu", "jpeg"):
        for length in EPOCHS:
            print("|", " | ".join(measure(name, length)), "|", flush=True)
