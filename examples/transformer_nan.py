"""A NaN in a small Hugging Face transformer: mean pooling over one text that is all padding."""

import lightning.pytorch as pl
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader
from transformers import BertConfig, BertModel

from lightning_debugkit import DebugKit, DebugKitError


class TextClassifier(pl.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 64}
        self.encoder = BertModel(BertConfig(vocab_size=100, **sizes), add_pooling_layer=False)
        self.head = torch.nn.Linear(32, 2)

    def training_step(self, batch: dict[str, torch.Tensor], batch_idx: int) -> torch.Tensor:
        labels = batch.pop("labels")
        hidden = self.encoder(**batch).last_hidden_state
        mask = batch["attention_mask"][:, :, None]
        pooled = (hidden * mask).sum(1) / mask.sum(1)
        return F.cross_entropy(self.head(pooled), labels)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=1e-3)


def text(number: int) -> dict[str, object]:
    length = 0 if number == 77 else 4 + number % 12
    mask = (torch.arange(16) < length).long()
    return {"input_ids": torch.randint(1, 100, (16,)) * mask, "attention_mask": mask, "labels": number % 2}


if __name__ == "__main__":
    trainer = pl.Trainer(callbacks=[DebugKit()], max_epochs=1, default_root_dir="runs", devices=1)
    try:
        trainer.fit(TextClassifier(), DataLoader([text(number) for number in range(128)], batch_size=8, shuffle=True))
    except DebugKitError as error:
        print(f"\nStopped on sample {error.finding.samples}, at {error.finding.location}")
