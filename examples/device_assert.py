"""One bad label, with the live checks off, so that only the replay can find it.

On a GPU the kernel asserts, and the replay runs in a fresh interpreter. Without one, this uses the simulated
device of the test suite if it is run from a checkout, and else the CPU.
"""

import sys
from pathlib import Path

import lightning.pytorch as pl
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, TensorDataset

from lightning_debugkit import DebugKit


class Classifier(pl.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.head = torch.nn.Linear(8, 4)

    def training_step(self, batch: list[torch.Tensor], batch_idx: int) -> torch.Tensor:
        features, labels = batch
        return F.cross_entropy(self.head(features), labels)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.1)


def device() -> dict[str, object]:
    if torch.cuda.is_available():
        return {"accelerator": "cuda", "devices": 1}
    sys.path.append(str(Path(__file__).parent.parent))
    try:
        from tests import simdevice
    except (ImportError, AttributeError):
        return {"accelerator": "cpu"}
    simdevice.reset(lag=100)
    return simdevice.trainer_args()


if __name__ == "__main__":
    labels = torch.arange(400) % 4
    labels[123] = 4
    kit = DebugKit(checks=False, nonfinite=False)
    trainer = pl.Trainer(callbacks=[kit], max_epochs=2, default_root_dir="runs", **device())
    try:
        trainer.fit(Classifier(), DataLoader(TensorDataset(torch.randn(400, 8), labels), batch_size=8, shuffle=True))
    except (RuntimeError, IndexError) as error:
        print(f"\ntorch said: {str(error).splitlines()[0]}\nDebugKit says:\n{kit.report.worst}")
