"""The models that the overhead is measured on."""

import logging
import warnings

import lightning.pytorch as pl
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}


def silence():
    from loguru import logger  # not at the top: its import belongs to the start-up that is measured

    warnings.simplefilter("ignore")
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    logger.remove()
    torch.set_num_threads(1)


class Task(pl.LightningModule):
    def __init__(self, net, loss=lambda net, batch: F.cross_entropy(net(batch[0]), batch[1])):
        super().__init__()
        self.net, self.loss = net, loss

    def training_step(self, batch, batch_idx):
        return self.loss(self.net, batch)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-4)


def classified(batch_size, *shape, batches=200, classes=10):
    count = batch_size * batches
    return DataLoader(TensorDataset(torch.randn(count, *shape), torch.randint(classes, (count,))), batch_size, True)


def mlp(batch_size=32, width=128, classes=10):
    layers = [nn.Linear(64, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, classes)]
    return Task(nn.Sequential(*layers)), classified(batch_size, 64, classes=classes)


def cnn():
    def block(before, after):
        return [nn.Conv2d(before, after, 3, padding=1), nn.BatchNorm2d(after), nn.ReLU(), nn.MaxPool2d(2)]

    net = nn.Sequential(*block(3, 16), *block(16, 32), nn.Flatten(), nn.Linear(32 * 64, 10))
    return Task(net), classified(16, 3, 32, 32)


def transformer():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(64, 4, 128, batch_first=True), 2)
    net = nn.Sequential(nn.Embedding(1000, 64), encoder, nn.Flatten(), nn.Linear(64 * 24, 10))
    return Task(net), DataLoader(TensorDataset(torch.randint(1000, (1600, 24)), torch.randint(10, (1600,))), 8, True)


def resnet18():
    from transformers import ResNetConfig, ResNetForImageClassification

    config = ResNetConfig(layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512], num_labels=1000)
    task = Task(ResNetForImageClassification(config), lambda net, batch: net(batch[0], labels=batch[1]).loss)
    return task, classified(16, 3, 112, 112, batches=20, classes=1000)


def gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    net = GPT2LMHeadModel(GPT2Config(n_layer=4, n_embd=256, n_head=4))
    net.loss_type = "ForCausalLM"
    batches = [torch.randint(50257, (4, int(torch.randint(32, 129, ())))) for _ in range(200)]
    return Task(net, lambda net, ids: net(ids, labels=ids).loss), DataLoader(batches, batch_size=None)
