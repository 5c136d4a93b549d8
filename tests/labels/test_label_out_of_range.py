from collections import namedtuple
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset

from lightning_debugkit import DebugKit, DebugKitError
from tests.helpers import Model, alarms, data, line_of, loader, mlp, trainer
from tests.labels.cases import (
    fit,
    stopped,
    with_label,
    worst,
)


def test_one_bad_label_deep_in_a_shuffled_epoch_with_workers():
    x, y = with_label(4, at=500, count=512)
    seen = []

    def step(self, batch):
        seen.append(batch[1].max().item())
        return F.cross_entropy(self.net(batch[0]), batch[1])

    finding = stopped(Model(step), loader(x, y, shuffle=True, num_workers=1))
    assert (finding.code, finding.samples, finding.module) == ("label-out-of-range", [500], "net.3")
    assert finding.batch_idx == finding.step == seen.index(4) > 2
    assert finding.source == "live"
    assert line_of(finding).startswith("return F.cross_entropy")
    assert "label 4 " in finding.message
    assert "1-based" not in str(finding)


TRANSFORMS = {
    "shift": (lambda y: y + 1, lambda y: y - 1, 0),
    "float": (lambda y: y.float(), lambda y: y.long(), 9),
    "column": (lambda y: torch.stack([y * 0 + 7, y], 1), lambda y: y[:, 1], 7),
    "squeeze": (lambda y: y[:, None].int(), lambda y: y.squeeze(1).long(), 4),
    "divide": (lambda y: y * 10, lambda y: y // 10, 50),
    "masked": (lambda y: y, lambda y: y.masked_fill(y == 0, -100), 4),
    "in place": (lambda y: y + 1, lambda y: y.sub_(1), 5),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_labels_transformed_in_the_step(name):
    store, restore, bad = TRANSFORMS[name]
    x, y = data(128)
    stored = store(y)
    model = Model(lambda self, batch: F.cross_entropy(self.net(batch[0]), restore(batch[1])))
    assert alarms(fit(model, loader(x, stored, batch_size=16, shuffle=True))) == []
    stored[100] = bad
    finding = stopped(model, loader(x, stored))
    assert (finding.code, finding.samples, finding.batch_idx) == ("label-out-of-range", [100], 12)


def test_samples_are_found_behind_a_filter_and_a_flip():
    x, y = with_label(9, at=45)
    y[::4] = -1

    def step(self, batch):
        x, y = (part.flip(0) for part in batch)
        return F.cross_entropy(self.net(x)[y >= 0], y[y >= 0])

    assert stopped(Model(step), loader(x, y)).samples == [45]


def test_samples_are_found_in_shifted_and_flattened_sequences():
    tokens = torch.randint(20, (64, 8))
    labels = tokens.clone()
    labels[:, :2], labels[37, 5] = -100, -1

    def step(self, batch):
        logits = self.net(batch[0])[:, :-1].reshape(-1, 20)
        return F.cross_entropy(logits, batch[1][..., 1:].contiguous().view(-1))

    finding = stopped(Model(step, nn.Sequential(nn.Embedding(20, 4), nn.Linear(4, 20))), loader(tokens, labels))
    assert finding.samples == [37]
    assert "replace -1 with -100" in finding.fix


def test_uncounted_background_and_a_stray_beside_the_void_value():
    images, masks = torch.randn(32, 3, 32, 32), torch.randint(21, (32, 32, 32))
    masks[:, 0] = 255

    def step(self, batch):
        return F.cross_entropy(self.net(batch[0]), batch[1], ignore_index=255)

    assert "21 outputs" in stopped(Model(step, nn.Conv2d(3, 20, 1)), loader(images, masks, batch_size=2)).fix
    masks[27, 9, 9] = 21
    finding = stopped(Model(step, nn.Conv2d(3, 21, 1)), loader(images, masks, batch_size=2))
    assert (finding.samples, finding.evidence["values"]) == ([27], [21])


def test_label_in_validation_only():
    finding = stopped(Model(), loader(), loader(*with_label(6)))
    assert (finding.stage, finding.samples, finding.batch_idx) == ("validate", [41], 5)
    assert "validation or test data only" in str(finding)


def test_the_sanity_check_is_covered():
    assert stopped(Model(), loader(), loader(*with_label(6, at=9))).stage == "sanity_check"


@pytest.mark.parametrize("entry", ["validate", "test", "predict"])
def test_every_entry_point_is_covered(entry):
    with pytest.raises(DebugKitError) as caught:
        getattr(trainer(DebugKit()), entry)(Model(), loader(*with_label(4)))
    assert (caught.value.finding.stage, caught.value.finding.samples) == (entry, [41])


@dataclass
class Pair:
    x: torch.Tensor
    y: torch.Tensor


Named = namedtuple("Named", "x y")


STRUCTURES = {
    "dict": (lambda x, y: {"x": x, "y": y}, lambda batch: (batch["x"], batch.pop("y"))),
    "nested": (lambda x, y: {"in": [x], "out": {"y": y}}, lambda batch: (batch["in"][0], batch["out"]["y"])),
    "dataclass": (Pair, lambda batch: (batch.x, batch.y)),
    "namedtuple": (Named, tuple),
    "list of samples": (lambda x, y: (x, [label[None] for label in y]), lambda batch: (batch[0], torch.cat(batch[1]))),
}


@pytest.mark.parametrize("name", STRUCTURES)
def test_any_batch_structure(name):
    pack, unpack = STRUCTURES[name]

    def step(self, batch):
        x, y = unpack(batch)
        return F.cross_entropy(self.net(x), y)

    train = loader(*with_label(4), collate_fn=lambda samples: pack(*torch.utils.data.default_collate(samples)))
    assert stopped(Model(step), train).samples == [41]


def test_a_collate_function_that_sorts_does_not_mislead():
    def collate(samples):
        return torch.utils.data.default_collate(sorted(samples, key=lambda sample: -sample[1]))

    assert stopped(Model(), loader(*with_label(4, at=45), collate_fn=collate)).samples == [45]


def test_rows_that_cannot_be_tied_to_samples_are_not_guessed():
    model = Model(lambda self, batch: F.cross_entropy(self.net(batch[0]), batch[1].sort().values))
    finding = stopped(model, loader(*with_label(4)))
    assert finding.samples == []
    assert finding.evidence["batch_indices"] == list(range(40, 48))


def test_index_behind_a_subset_and_file_path():
    dataset = TensorDataset(*with_label(4))
    dataset.samples = [(f"images/{number}.png", 0) for number in range(64)]
    finding = stopped(Model(), DataLoader(Subset(dataset, range(30, 64)), batch_size=8))
    assert finding.samples == [11]
    assert finding.evidence["sample_details"] == [{"index": 11, "base_index": 41, "path": "images/41.png"}]


def test_the_right_one_of_several_heads():
    x, y = data()
    small = y % 2
    small[50] = 3

    def step(self, batch):
        features = self.net(batch[0])
        return F.cross_entropy(self.wide(features), batch[1]) + self.loss(self.narrow(features), batch[2])

    model = Model(step, narrow=nn.Linear(4, 2), wide=nn.Linear(4, 9), loss=nn.CrossEntropyLoss())
    finding = stopped(model, loader(x, y, small))
    assert (finding.module, finding.samples) == ("narrow", [50])


def test_ctc_targets_count_only_within_their_lengths():
    targets = torch.tensor([[1, 2, 99]] * 64)

    def step(self, batch):
        scores = self.net(batch[0]).log_softmax(1).expand(6, -1, -1)
        return F.ctc_loss(scores, batch[1], [6] * 8, [2] * 8)

    assert alarms(fit(Model(step), loader(data()[0], targets))) == []
    targets[20, 1] = 4
    assert stopped(Model(step), loader(data()[0], targets)).samples == [20]


def test_a_step_that_catches_torchs_error_goes_on():
    def step(self, batch):
        try:
            return F.cross_entropy(self.net(batch[0]), batch[1])
        except IndexError:
            return None

    assert fit(Model(step), loader(*with_label(4))).status == "finished"


def test_hugging_face_classifier_with_batch_encoding():
    from transformers import BatchEncoding, BertConfig, BertForSequenceClassification

    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    net = BertForSequenceClassification(BertConfig(vocab_size=30, num_labels=4, max_position_embeddings=12, **sizes))

    def run(ids, labels):
        def collate(samples):
            ids, labels = torch.utils.data.default_collate(samples)
            return BatchEncoding({"input_ids": ids, "labels": labels})

        return stopped(Model(lambda self, batch: self.net(**batch).loss, net), loader(ids, labels, collate_fn=collate))

    ids = torch.randint(30, (64, 10))
    finding = run(ids, with_label(4)[1])
    assert (finding.module, finding.samples, finding.location.file) == ("net.classifier", [41], __file__)
    ids[33, 2] = 30
    finding = run(ids, data()[1])
    assert (finding.code, finding.samples) == ("index-out-of-range", [33])
    assert "word_embeddings" in finding.message
    assert "resize_token_embeddings" in finding.fix
    finding = run(torch.randint(30, (64, 13)), data()[1])
    assert finding.code == "index-out-of-range"
    assert "12" in finding.fix


def test_a_shift_that_rests_on_few_labels_says_so():
    finding = stopped(Model(), loader(torch.randn(4, 8), torch.tensor([1, 2, 2, 4])))
    assert "Only 4 were seen" in finding.fix


def test_one_bad_label_in_a_small_dataset_is_a_stray():
    assert "this sample" in stopped(Model(), loader(*with_label(4, at=45, count=48))).fix


@pytest.mark.parametrize("value", [-1, 255])
def test_the_fix_keeps_an_ignore_index_that_is_in_use(value):
    x, y = with_label(value, at=45, count=48)
    y[::8] = -100
    assert f"replace {value} with -100" in stopped(Model(), loader(x, y)).fix


def test_the_labels_of_boxes_are_not_called_one_based():
    def step(self, batch):
        return F.cross_entropy(self.net(batch["boxes"]), batch["labels"][batch["boxes"][:, 0].argsort()])

    x, y = data()
    finding = stopped(Model(step), DataLoader([{"boxes": x, "labels": y + 1}], batch_size=None))
    assert finding.fix.startswith("if 0 is the background, give the head 5 outputs")


def test_a_missing_label_that_was_cast_before_training():
    x, y = data(16)
    y[5] = torch.iinfo(torch.int64).min
    finding = worst(Model(), x, y)
    assert (finding.code, finding.samples) == ("label-out-of-range", [5])
    assert "dropna" in finding.fix


def test_row_numbers_as_labels():
    assert "not another column" in worst(Model(), data(64)[0], 100 + torch.arange(64)).fix


def test_a_split_without_labels_is_not_told_to_ignore_them_all():
    assert "only predict" in stopped(Model(), loader(), loader(data()[0], torch.full((64,), -1))).fix


def test_a_hidden_folder_that_shifts_the_labels():
    x, y = data()
    train = loader(x, y + 1)
    train.dataset.classes = [".ipynb_checkpoints", *"abcd"]
    assert stopped(Model(), train).fix.startswith("delete .ipynb_checkpoints from the dataset's folder")
    assert "hidden" not in str(stopped(Model(net=mlp(3)), train))


@pytest.mark.skipif(not hasattr(F, "linear_cross_entropy"), reason="needs a newer torch")
def test_a_loss_that_is_fused_with_the_head():
    def model():
        return Model(lambda self, batch: F.linear_cross_entropy(batch[0], self.net.weight, batch[1]), nn.Linear(8, 4))

    x, y = data()
    assert alarms(fit(model(), loader(x, y))) == []
    y[37] = 4
    finding = stopped(model(), loader(x, y))
    assert (finding.code, finding.samples) == ("label-out-of-range", [37])
