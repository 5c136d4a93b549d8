"""Common errors of PyTorch and Lightning programs, each with what its finding must and must not say."""

from dataclasses import dataclass

MODULE = """
import lightning.pytorch as pl

class Own(pl.LightningModule):
    def __init__(self):
        super().__init__()
        {init}

    def training_step(self, batch, batch_idx):
        {step}

    def configure_optimizers(self):
        {optimizer}
{more}
model = Own()
train = {train}
"""
DATASET = """
import json, os
from pathlib import Path
from PIL import Image
{before}
class Rows(Dataset):
    def __init__(self):
        {init}

    def __len__(self):
        return {length}

    def __getitem__(self, index):
        {get}

train = DataLoader(Rows(), 8, {options})
"""
FORKED = "num_workers=1, multiprocessing_context='fork'"
"""Other workers could not import the classes of these scripts."""


def lines(text):
    return text.replace("; ", "\n        ")


def data(*shape, batch=8, labels="Y"):
    return f"DataLoader(TensorDataset(torch.randn(96, *{shape}), {labels}), {batch})"


def module(init, step, train="train", more="", optimizer="return torch.optim.SGD(self.parameters(), 0.1)"):
    """A step without the word ``batch`` starts with ``x, y = batch``."""
    step = step if "batch" in step else f"x, y = batch; {step}"
    more = more and f"\n    {lines(more)}\n"
    return MODULE.format(init=lines(init), step=lines(step), train=train, more=more, optimizer=lines(optimizer))


def dataset(get, init="pass", before="", length=96, options=""):
    return DATASET.format(get=lines(get), init=lines(init), before=before, length=length, options=options)


@dataclass
class Case:
    """``at`` is a part of the line that the finding must give. By default that is the line which has raised."""

    text: str
    says: tuple[str, ...]
    never: tuple[str, ...] = ()
    code: str = "step-failed"
    at: str | None = None


def case(text, *says, **expected):
    return Case(text, says, **expected)


FC = "self.fc = nn.Linear(8, 4)"
LOSS = "return F.cross_entropy(self.fc(x), y)"
CONV = "self.conv = nn.Conv2d(3, 2, 3); self.fc = nn.Linear({}, 4)"
ATTENTION = "self.attention = nn.MultiheadAttention(8, 2{}); " + FC
POOLED = "return F.cross_entropy(self.fc(out.mean(1)), y)"

TRIED = {
    "product without a transpose": case(
        module(
            "self.q, self.k = nn.Linear(8, 12), nn.Linear(8, 12)",
            "queries, keys = self.q(x), self.k(x); scores = queries @ keys; "
            "return F.cross_entropy(scores, torch.arange(len(x)))",
        ),
        "queries: float32 (8, 12)",
        "keys: float32 (8, 12)",
        "`scores = queries @ keys.transpose(-2, -1)`",
        never=("in_features", "queries.transpose"),
    ),
    "channels last": case(
        module(CONV.format(32), "return F.cross_entropy(self.fc(self.conv(x).flatten(1)), y)", data(6, 6, 3)),
        "self.conv(x.movedim(-1, 1))",
        "Conv2d(3, 2, kernel_size=(3, 3)",
    ),
    "no channel dimension": case(
        module(
            "self.conv = nn.Conv1d(1, 2, 3); self.fc = nn.Linear(16, 4)",
            "return F.cross_entropy(self.fc(self.conv(x).flatten(1)), y)",
            data(10),
        ),
        "x.unsqueeze(1)",
    ),
    "no flatten": case(
        module(CONV.format(32), "x = self.conv(x).relu(); " + LOSS, data(3, 6, 6)),
        "self.fc(x.flatten(1))",
        "from conv (Conv2d): float32 (8, 2, 4, 4)",
    ),
    "view of a transposed tensor": case(
        module(FC, "x = x.transpose(1, 2).view(len(x), -1); " + LOSS, data(2, 4)), ".contiguous().view("
    ),
    "fixed batch size": case(
        module(FC, "x = x.view(10, 8); " + LOSS, data(2, 4, batch=10)), "a last batch of 6", "x.view(x.size(0), 8)"
    ),
    "output and state of an LSTM": case(
        module(
            "self.rnn = nn.LSTM(8, 8, batch_first=True); " + FC,
            "out = self.rnn(x); return F.cross_entropy(self.fc(out).mean(1), y)",
            data(5, 8),
        ),
        "`out` is of type tuple",
        "self.fc(out[0])",
    ),
    "dict of a model": case(
        module(
            FC,
            "out = self(x); return F.cross_entropy(out, y)",
            more="def forward(self, x):; return {'logits': self.fc(x), 'features': x}",
        ),
        "F.cross_entropy(out['logits'], y)",
    ),
    "float mask": case(
        module(FC, "mask = (x > 1).float(); x = x.masked_fill(mask, 0); " + LOSS), "x.masked_fill(mask.bool(), 0)"
    ),
    "mask of real tokens as a padding mask": case(
        module(
            ATTENTION.format(", batch_first=True"),
            "mask = torch.ones(len(x), 5).long(); out, _ = self.attention(x, x, x, key_padding_mask=mask); " + POOLED,
            data(5, 8),
        ),
        "mask.eq(0)",
        never=("mask.float()", "mask.bool()"),
    ),
    "matrix from NumPy": case(
        module(FC, "mix = torch.from_numpy(np.eye(8)); x = x @ mix; " + LOSS),
        "mix: float64 (8, 8)",
        "from `torch.from_numpy(np.eye(8))`",
        "x @ mix.float()",
    ),
    "float index": case(
        module(FC, "scores = self.fc(x).log_softmax(1); return -scores.gather(1, y[:, None].float()).mean()"),
        ".long()",
    ),
    "index with too few dimensions": case(
        module(FC, "return -self.fc(x).log_softmax(1).gather(1, y).mean()"), "gather(1, y[..., None])"
    ),
    "channel dimension too many": case(
        module("self.conv = nn.Conv1d(2, 2, 1)", "return self.conv(x).mean()", data(1, 2, 4)), "x.squeeze(1)"
    ),
    "a mean for each channel": case(
        module(
            "self.register_buffer('mean', torch.ones(3)); self.fc = nn.Linear(6, 1)",
            "return self.fc(x - self.mean).mean()",
            data(3, 5, 6),
        ),
        "self.mean[:, None, None]",
    ),
    "positions that are laid out for batch_first=False": case(
        module(
            "self.register_buffer('table', torch.randn(5, 1, 8)); " + FC,
            "out = x + self.table; " + POOLED,
            data(5, 8, batch=12),
        ),
        "self.table.squeeze(1)",
        never=("; or",),
    ),
    "one feature without its dimension": case(module("self.fc = nn.Linear(1, 4)", LOSS, data()), "x.unsqueeze(1)"),
    "NumPy array as an input": case(module(FC, "x = x.numpy(); " + LOSS), "torch.as_tensor(x)", "from `x.numpy()`"),
}

STEPS = {
    "one number for each sample, used twice": case(
        module(
            FC,
            "t = torch.rand(len(x)); noisy = (1 - t) * x + t * torch.randn_like(x); "
            "return F.mse_loss(self.fc(noisy), x[..., :4])",
            data(10, 8, batch=4),
        ),
        "1 - t: float32 (4,)",
        "`torch.rand(len(x))`",
        "use (1 - t)[..., None, None], also wherever else",
    ),
    "tuple that is indexed like a tensor": case(
        module(
            "self.rnn = nn.GRU(8, 8, batch_first=True); " + FC,
            "out = self.rnn(x); return F.cross_entropy(self.fc(out[:, -1]), y)",
            data(5, 8),
        ),
        "use `out[0]`",
    ),
    "class token that is not expanded": case(
        module(
            "self.token = nn.Parameter(torch.zeros(1, 1, 8)); " + FC,
            "out = torch.cat([self.token, x], 1); " + POOLED,
            data(5, 8),
        ),
        "self.token: float32 (1, 1, 8)",
        ".expand(batch_size",
    ),
    "loss for each sample": case(
        module(FC, "loss = F.cross_entropy(self.fc(x), y, reduction='none'); return loss"),
        "training_step returns float32 (8,)",
        ".mean()",
        at="return loss",
    ),
    "tuple for the loss": case(
        module(
            FC,
            "result = self(x, y); return result",
            more="def forward(self, x, y):; return F.cross_entropy(self.fc(x), y), self.fc(x)",
        ),
        "returns tuple [float32 (), float32 (8, 4)]",
        "the member [0]",
        at="return result",
    ),
    "batch of one tensor": case(
        module(FC, "return self.fc(batch.view(batch.size(0), -1)).mean()", "DataLoader(TensorDataset(X), 8)"),
        "use `batch[0]`",
    ),
    "wrong in_features": case(
        module(CONV.format(50), "x = self.conv(x).flatten(1); " + LOSS, data(3, 6, 6)),
        "build fc with in_features=32",
        "from batch[0]: float32 (8, 3, 6, 6)",
        "built at line",
    ),
    "wrong in_features in a Sequential": case(
        module(
            "self.fc = nn.Sequential(nn.Conv2d(3, 2, 3), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(32, 4))",
            LOSS,
            data(3, 6, 6),
        ),
        "build fc.3 with in_features=8",
        "from fc.1 (MaxPool2d): float32 (8, 2, 2, 2)",
    ),
    "pooled maps that are not flattened": case(
        module("self.fc = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Linear(3, 4))", LOSS, data(3, 6, 6)),
        "nn.Flatten(), for in_features=3",
        never=("movedim", "pool the"),
    ),
    "token ids with the tokenizer's batch dimension": case(
        "from transformers import BertConfig, BertModel\n"
        + module(
            "self.bert = BertModel(BertConfig(hidden_size=4, num_hidden_layers=1, num_attention_heads=1))",
            "inputs = {'input_ids': y.view(-1, 1, 1).expand(-1, 1, 5)}; return self.bert(**inputs)[0].mean()",
        ),
        "(8, 1, 5)",
        ".squeeze(0)",
    ),
    "two scores for a binary metric": case(
        "from torchmetrics.classification import BinaryAccuracy\n"
        + module("self.score = BinaryAccuracy(); " + FC, "self.score(self.fc(x)[:, :2], y % 2)"),
        ".argmax(1)",
    ),
    "maps that are not pooled": case(module(FC, LOSS, data(8, 6, 6, batch=12)), "pool the maps"),
    "class weights from NumPy": case(
        module("self.loss = nn.CrossEntropyLoss(torch.tensor(np.ones(4))); " + FC, "return self.loss(self.fc(x), y)"),
        "CrossEntropyLoss(weight: float64 (4,))",
    ),
    "in_features that equals the batch size": case(module(FC, LOSS, data(5)), "in_features=5", never=("transpose",)),
    "view with the size of other images": case(
        module(CONV.format(50), "x = self.conv(x).view(-1, 50); " + LOSS, data(3, 8, 8)), "in_features=72"
    ),
    "grey images": case(
        module(CONV.format(32), "x = self.conv(x).flatten(1); " + LOSS, data(1, 6, 6)),
        'convert("RGB")',
        "in_channels=1",
    ),
    "image smaller than the kernel": case(
        module(CONV.format(32), "x = self.conv(x).flatten(1); " + LOSS, data(3, 2, 2)), "smaller than its kernel"
    ),
    "BatchNorm of another width": case(
        module("self.fc = nn.Sequential(nn.Linear(8, 4), nn.BatchNorm1d(5))", LOSS), "num_features=4"
    ),
    "attention without batch_first": case(
        module(
            ATTENTION.format(""),
            "mask = x[..., 0] > 9; out, _ = self.attention(x, x, x, key_padding_mask=mask); " + POOLED,
            data(5, 8),
        ),
        "mask: bool (8, 5)",
        "batch_first=False",
        "build the layer with batch_first=True",
        never=("transpose",),
    ),
    "state without the second direction": case(
        module(
            "self.rnn = nn.GRU(8, 4, batch_first=True, bidirectional=True); " + FC,
            "state = torch.zeros(1, len(x), 4); out, _ = self.rnn(x, state); " + POOLED,
            data(5, 8),
        ),
        "give the state the shape (2, 8, 4)",
        "bidirectional=True",
    ),
    "state for a full batch": case(
        module(
            "self.rnn = nn.GRU(8, 8, batch_first=True); self.size = 10; " + FC,
            "out, _ = self.rnn(x, torch.zeros(1, self.size, 8)); " + POOLED,
            data(5, 8, batch=10),
        ),
        "a last batch of 6",
        "self.size = 10",
    ),
    "LSTM in a Sequential": case(
        module("self.fc = nn.Sequential(nn.LSTM(8, 8), nn.Linear(8, 4))", LOSS), "out of any nn.Sequential"
    ),
    "skip connection of an odd size": case(
        module(
            "self.down = nn.Conv2d(3, 2, 3, stride=2, padding=1)",
            "up = F.interpolate(self.down(x), scale_factor=2); return torch.cat([up, x], 1).mean()",
            data(3, 7, 8),
        ),
        "up: float32 (8, 2, 8, 8)",
        "a stride has rounded an odd size",
    ),
    "residual of another width": case(
        module(FC, "out = self.fc(x); out += x; return out.mean()"), "from fc (Linear)", never=("unsqueeze", "None]")
    ),
    "fractional size": case(
        module("self.periods = 8 / 3; " + FC, "x = x.view(len(x), int(self.periods), 3); " + LOSS),
        "self.periods = 2.66667",
        "`self.periods = 8 / 3`",
    ),
    "float for a size": case(
        module("self.half_width = 8 / 2; " + FC, "x = x.view(len(x), 2, self.half_width); " + LOSS),
        "self.half_width = 4.0",
        "// in place of /",
    ),
    "third value in the batch": case(
        module(FC, LOSS, "DataLoader(TensorDataset(X, Y, Y), 8)"), "name as many values", "int64 (8,), int64 (8,)]"
    ),
    "dict unpacked like a tuple": case(
        module(FC, LOSS, "DataLoader([dict(image=x, label=y) for x, y in zip(X, Y)], 8)"),
        "gives its keys",
        "'label'",
        at="x, y = batch",
    ),
    "key that the batch lacks": case(
        module(
            FC,
            "x, y = batch['image'], batch['labels']; " + LOSS,
            "DataLoader([dict(image=x, label=y) for x, y in zip(X, Y)], 8)",
        ),
        "'label': int64 (8,)",
        "spelling",
    ),
    "labels that are strings": case(
        module(FC, LOSS, "DataLoader([(x, 'abcd'[y]) for x, y in zip(X, Y)], 8)"), "y: tuple of 8 str", "class ids"
    ),
    "list for a sample": case(
        module(FC, LOSS, "DataLoader([(x.tolist(), y) for x, y in zip(X, Y)], 12)"), "each sample has a Python list"
    ),
    "forward without a return": case(
        module(FC, "return F.cross_entropy(self(x), y)", more="def forward(self, x):; x = self.fc(x)"),
        "self(x) = None",
        "without a return",
    ),
    "loss class called like a function": case(
        module(FC, "return nn.CrossEntropyLoss(self.fc(x), y)"), "nn.CrossEntropyLoss()(self.fc(x), y)"
    ),
    "misspelt layer": case(module(FC, LOSS.replace("fc", "fc1")), "correct the name"),
    "NumPy in the loss": case(module(FC, "return np.mean(self.fc(x).numpy())"), "no gradient passes through NumPy"),
    "tensor as a condition": case(module(FC, "x = x if y > 0 else -x; " + LOSS), "y: int64 (8,)", ".any()"),
    "count of 0": case(
        module(FC, "count = int((y > 9).sum()); return self.fc(x).sum() * (1 / count)"), "count = 0", "(y > 9).sum()"
    ),
    "logged vector": case(
        module(FC, "hits = self.fc(x).argmax(1) == y; self.log('acc', hits); " + LOSS), "hits: bool (8,)", ".mean()"
    ),
    "dict without loss": case(
        module(FC, "return {'train_loss': F.cross_entropy(self.fc(x), y)}"),
        "{'train_loss': float32 ()}",
        "the key 'loss'",
        at="return {",
    ),
    "loss as a float": case(module(FC, LOSS + ".item()"), "without .item()", at=".item()"),
    "dataset in place of a loader": case(
        module("self.fc = mlp(norm=True)", LOSS, "train.dataset"), "DataLoader(dataset, batch_size=32)"
    ),
    "scores that are compared with labels": case(
        module(FC, "hits = self.fc(x) == y; " + LOSS), "self.fc(x).argmax(1)", never=("None]", "unsqueeze")
    ),
    "reshape that mixes samples": case(module(FC, "x = x.view(-1, 16); " + LOSS), "these 4 rows of 8 samples"),
    "LSTM with half a state": case(
        module("self.rnn = nn.LSTM(8, 6)", "self.rnn(x, torch.zeros(1, 5, 6))", data(5, 8)), "a pair, (h, c)"
    ),
    "gradient in validation": case(
        module(FC, LOSS, more="def validation_step(self, *_):; self.fc(X).sum().backward()")
        + "options = {'val_dataloaders': train}",
        "torch.enable_grad()",
    ),
    "two tensors for one": case(
        module(FC, "out = self(x); return F.cross_entropy(out, y)", more="def forward(self, x):; return x, self.fc(x)"),
        "out: tuple [float32 (8, 8), float32 (8, 4)]",
        never=("out[",),
    ),
    "maximum with its indices": case(module(FC, "best = self.fc(x).max(1); return best.mean()"), ".values or .indices"),
    "BatchNorm over a sequence": case(
        module("self.norm = nn.BatchNorm1d(8); " + FC, "out = self.norm(x); " + POOLED, data(5, 8, batch=4)),
        ".movedim(-1, 1) before norm, and back after it",
    ),
    "list of layers that is called": case(module("self.fc = nn.ModuleList([mlp()])", LOSS), "nn.Sequential"),
    "activation class called like a function": case(
        module(FC, "x = nn.ReLU(x); " + LOSS), "x = nn.ReLU()(x)", at="nn.ReLU(x)"
    ),
    "maps that differ by more than a stride": case(
        module(FC, "return torch.cat([x, x.repeat(1, 1, 2, 2)], 1).mean()", data(3, 7, 8)),
        "float32 (8, 3, 14, 16)",
        never=("stride",),
    ),
    "bad sample in the last batch": case(
        module(FC, "assert batch_idx < 9 or batch[0].max() > 99; return None", data(8, batch=10)),
        "batch_idx = 9",
        never=("repeated", "drop_last"),
    ),
    "tensor from inference mode": case(
        module(
            "with torch.inference_mode(): self.scale = torch.ones(4); " + FC, "return (self.fc(x) * self.scale).mean()"
        ),
        "self.scale: float32 (4,)",
        "inference_mode=False",
    ),
    "constant loss": case(
        module(FC, "return torch.tensor(0.0)"), "return None", code="no-gradient", at="torch.tensor(0.0)"
    ),
    "two training loaders": case(module(FC, LOSS, "[train, DataLoader(train.dataset, 8)]"), "each of 2 loaders"),
}


def hook(more, *says, init=FC, train="train", at=None, **parts):
    return case(module(init, LOSS, train, more, **parts), *says, code="hook-failed", at=at)


SETUP = "def setup(self, stage):; if stage == {}: self.rows = TensorDataset(X, Y)\n    def train_dataloader(self):; "
SGD = "sgd = torch.optim.SGD(self.parameters(), 0.1); "
HOOKS = {
    "hook of Lightning 1": hook(
        "def on_train_epoch_end(self, outputs):; pass", "`def on_train_epoch_end(self)`", at="outputs"
    ),
    "callback of Lightning 1": hook(
        "class Old(pl.Callback):; def on_train_start(self, trainer): pass\n"
        "    def configure_callbacks(self):; return self.Old()",
        "`def on_train_start(self, trainer, pl_module)`",
        at="def on_train_start",
    ),
    "step that takes the batch apart": hook(
        "def training_step(self, x, y, batch_idx):; pass", "(self, batch, batch_idx)`", at="self, x, y"
    ),
    "optimizer_step of Lightning 1": hook(
        "def optimizer_step(self, epoch, batch_idx, optimizer, index, closure=None):; optimizer.step(closure)",
        "optimizer, optimizer_closure=None)`",
        at="def optimizer_step",
    ),
    "empty list of outputs": hook(
        "def on_train_epoch_end(self):; torch.stack(self.outputs)",
        "self.outputs: empty list",
        "`self.outputs = []`",
        init="self.outputs = []; " + FC,
    ),
    "outputs of two sizes": hook(
        "def on_train_epoch_end(self):; outputs = [X, X[:3]]; torch.stack(outputs)", "float32 (3, 8)", "torch.cat"
    ),
    "no logger": hook("def on_train_start(self):; self.logger.experiment", "give the Trainer a logger"),
    "hyperparameter that is not saved": hook(
        "", "self.save_hyperparameters()", optimizer="return torch.optim.SGD(self.parameters(), self.hparams.lr)"
    ),
    "rate that is a string": hook(
        "",
        "'1e-3'",
        "float()",
        init="self.lr = '1e-3'; " + FC,
        optimizer="return torch.optim.Adam(self.parameters(), self.lr)",
    ),
    "layers in a list": hook("", "nn.ModuleList", init="self.layers = [mlp()]"),
    "stage that Lightning never passes": hook(
        SETUP.format("'train'") + "return DataLoader(self.rows, 8)",
        "in setup, which sets it, has not run",
        "'fit'",
        train="None",
    ),
    "loader that is not returned": hook(
        "def train_dataloader(self):; DataLoader(TensorDataset(X, Y), 8)",
        "train_dataloader returned None",
        at="def train_dataloader",
        train="None",
    ),
    "optimizer and scheduler in a tuple": hook(
        "",
        "returned tuple [SGD, StepLR]",
        "[optimizer], [scheduler]",
        at="return sgd",
        optimizer=SGD + "return sgd, torch.optim.lr_scheduler.StepLR(sgd, 1)",
    ),
}


def bug(text, *says, at=None):
    return case(text, *says, never=("drop this",), code="dataset-bug", at=at)


READER = "def imread(path):\n    return np.load(path) if os.path.exists(path) else None"
DATASETS = {
    "position as a pandas label": bug(
        dataset("return X[index], self.y[index]", "self.y = pd.Series(Y.tolist(), range(5, 101))", options=FORKED),
        ".reset_index(drop=True)",
        at="self.y[index]",
    ),
    "row taken as a column": bug(
        dataset("row = self.table[index]; return row.x, 0", "self.table = pd.DataFrame({'x': Y})"),
        ".iloc[index]",
    ),
    "keys from JSON": bug(
        dataset("return X[index], self.y[index]", "self.y = {str(n): 0 for n in range(96)}"), "with str keys", "JSON"
    ),
    "a key with its line break": bug(
        dataset("return X[index], self.ids[self.names[index]]", r"self.ids, self.names = {'a': 0}, ['a\n'] * 96"),
        ".strip()",
    ),
    "transforms in a list": bug(dataset("return self.steps(X[index]), 0", "self.steps = [abs]"), "Compose"),
    "flipped array in collation": bug(dataset("return np.flip(X.numpy()[index]), 0"), ".copy()", at="np.flip"),
    "graph in a worker": bug(
        dataset("return self.x[index], 0", "self.x = X.clone().requires_grad_()", options=FORKED),
        ".detach()",
        at="self.x[index]",
    ),
    "windows that run over the end": bug(
        dataset("return Y[index : index + 8].float(), Y[index]"), "subtract 7 from what __len__", at="index + 8"
    ),
    "id that a table lacks": case(
        dataset("return X[index], self.y[index]", "self.y = pd.Series(Y.tolist()).drop(40)"),
        "sample 40",
        never=("reset_index",),
        code="bad-sample",
    ),
    "bad label in the last sample": case(
        dataset("return X[index], [0, 1, 2, 3][self.y[index]]", "self.y = [*Y.tolist()[:-1], 200]"),
        "sample 95",
        "self.y[index] = 200",
        never=("__len__",),
        code="bad-sample",
    ),
    "wrong folder": bug(dataset("return np.load(f'data/train/{index}.npy'), 0"), "correct the path", "16 of 16 other"),
    "reader that gives None": bug(
        dataset(
            "path = os.path.join('images', f'{index}.npy'); x = imread(path); return x.astype('float32'), 0",
            before=READER,
        ),
        "from `imread(path)`",
        "path: 'images/0.npy'",
        "missing or broken",
    ),
    "PIL image": bug(
        dataset("image = Image.new('RGB', (4, 2)); return image, 0"),
        "PIL image, mode RGB",
        "ToTensor()",
        at="return image",
    ),
    "path in a sample": bug(dataset("return X[index], Y[index], Path('a.png')"), "str(path)", at="Path('a.png')"),
    "forgotten return": bug(dataset("sample = X[index], Y[index]"), "a return of the sample", at="def __getitem__"),
    "array of objects": bug(
        dataset(
            "row = self.table.values[index]; return torch.tensor(row), 0",
            "self.table = pd.DataFrame({'a': Y, 'b': 'x'})",
        ),
        "row: NumPy object (2,)",
        ".astype(np.float32)",
    ),
    "length that is too large": bug(dataset("return X[index + 4], Y[index]"), "subtract 4 from what __len__ returns"),
    "transform class in place of an instance": bug(
        dataset("return self.transform(X[index]), 0", "self.transform = Flip", "class Flip: pass"),
        "an instance, Flip()",
    ),
    "transform that was never given": bug(
        dataset("return self.transform(X[index]), 0", "self.transform = None"),
        "self.transform = None",
        "give the None a value",
    ),
    "collate function for dicts": bug(
        dataset("return X[index], Y[index]", options="collate_fn=lambda rows: [row['x'] for row in rows]"),
        "first sample: tuple [float32 (8,), int64 ()]",
    ),
    "image without boxes": case(
        dataset("boxes = np.array([[1, 2]] * (index != 6)); return X[index], int(boxes[:, 0].sum())"),
        "sample 6",
        "boxes: NumPy float64 (0,)",
        code="bad-sample",
    ),
    "one grey image": case(
        dataset(
            "image = torch.rand(1 if index == 9 else 3, 4, 4); return image.sub_(torch.zeros(3, 1, 1)).flatten()[:8], 0"
        ),
        "sample 9",
        'convert("RGB")',
        code="bad-sample",
    ),
}
