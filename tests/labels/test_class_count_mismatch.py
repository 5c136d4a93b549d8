import lightning.pytorch as pl
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torchmetrics.classification import MulticlassAccuracy

from lightning_debugkit import ConfigError, DebugKit
from tests.helpers import Model, alarms, data, loader, mlp, only, trainer
from tests.labels.cases import CE, fit, stopped, with_attributes, worst


def test_the_option_stops_the_run_before_any_step():
    finding = stopped(Model(lambda *_: 1 / 0), kit=DebugKit(checks={"num_classes": 7}))
    assert (finding.code, finding.module) == ("class-count-mismatch", "net.3")
    assert alarms(fit(Model(), kit=DebugKit(checks={"num_classes": 4}))) == []


def test_an_unclear_head_is_judged_at_the_first_loss():
    def step(self, batch):
        return F.cross_entropy(self.first(batch[0]), batch[1]) + self.net(batch[0]).mean()

    def build():
        return Model(step, mlp(7), first=nn.Linear(8, 4), decoder=nn.Linear(3, 3))

    assert alarms(fit(build(), kit=DebugKit(checks={"num_classes": 4}))) == []
    assert stopped(build(), kit=DebugKit(checks={"num_classes": 7})).module == "first"


def test_a_misspelt_head_names_the_nearest_module():
    with pytest.raises(ConfigError, match=r"checks.head.*'nte.3'.*did you mean 'net.3'"):
        fit(Model(), kit=DebugKit(checks={"head": "nte.3"}))


@pytest.mark.parametrize(("width", "expected"), [(4, []), (5, []), (1000, ["class-count-mismatch"])])
def test_the_datasets_classes(width, expected):
    assert alarms(fit(Model(net=mlp(width)), with_attributes(classes=list("abcd")))) == expected


def test_the_datamodules_classes():
    class Data(pl.LightningDataModule):
        num_classes = 9

        def train_dataloader(self):
            return loader()

    trainer(kit := DebugKit()).fit(Model(), Data())
    assert "Data.num_classes says 9" in only(kit.report, "class-count-mismatch").message


def test_a_head_for_some_of_the_declared_classes_is_a_note():
    report = fit(Model(), with_attributes(classes=list("0123456789")))
    assert only(report, "class-count-mismatch").severity == "note"


@pytest.mark.parametrize("levels", [2, 16, 256])
def test_classes_say_nothing_of_a_model_that_predicts_its_pixels(levels):
    def step(self, batch):
        return F.cross_entropy(self.net(batch[0][:, None] / levels), batch[0])

    train = loader(torch.randint(min(levels, 9), (32, 4, 4)))
    train.dataset.classes = list("0123456789")
    assert fit(Model(step, nn.Conv2d(1, levels, 1)), train).findings == []


def test_classes_say_nothing_of_labels_that_number_the_samples():
    train = loader(data()[0], torch.arange(64))
    train.dataset.classes = list("0123456789")
    assert fit(Model(net=mlp(64)), train).findings == []


def test_the_option_counts_a_head_that_is_a_bare_matrix():
    def step(self, batch):
        return F.cross_entropy(self.net(batch[0]) @ self.centres, batch[1])

    model = Model(step, mlp(6), centres=nn.Parameter(torch.randn(6, 4)))
    assert alarms(fit(model, kit=DebugKit(checks={"num_classes": 4}))) == []


def test_classes_say_nothing_of_an_autoencoder_or_of_remapped_labels():
    train = with_attributes(classes=list("abcd"))
    assert alarms(fit(Model(lambda self, batch: F.mse_loss(self.net(batch[0]), batch[0]), mlp(8)), train)) == []
    assert (
        alarms(fit(Model(lambda self, batch: F.cross_entropy(self.net(batch[0]), batch[1] % 2), mlp(2)), train)) == []
    )


def scoring(prepare=lambda logits: logits, ignore_index=-100):
    def step(self, batch):
        logits = self.net(batch[0])
        self.accuracy(prepare(logits), batch[1])
        return F.cross_entropy(logits, batch[1], ignore_index=ignore_index)

    return step


def test_a_metric_with_too_few_classes():
    model = Model(scoring(lambda logits: logits.argmax(1)))
    model.accuracy = MulticlassAccuracy(3, average="micro", validate_args=False)
    assert only(fit(model), "class-count-mismatch").module == "accuracy"
    assert alarms(fit(Model(scoring(), accuracy=MulticlassAccuracy(4)))) == []


def test_a_metric_that_fails_is_explained():
    finding = stopped(Model(scoring(), accuracy=MulticlassAccuracy(3)))
    assert finding.code == "class-count-mismatch"
    assert "num_classes=4" in finding.fix


def test_a_metric_that_does_not_ignore_the_void_label():
    x, y = data()
    y[50] = 255
    metric = MulticlassAccuracy(4, average="micro", validate_args=False)
    finding = only(fit(Model(scoring(ignore_index=255), accuracy=metric), loader(x, y)), "class-count-mismatch")
    assert (finding.samples, finding.fix) == ([50], "build the metric with ignore_index=255")
    model = Model(scoring(ignore_index=255), accuracy=MulticlassAccuracy(4, ignore_index=255))
    assert alarms(fit(model, loader(x, y))) == []


def test_a_metric_may_count_the_ignored_label_as_its_last_class():
    step, metric = scoring(lambda logits: logits.argmax(1), ignore_index=4), MulticlassAccuracy(5, ignore_index=4)
    model = Model(step, accuracy=metric, later=metric.clone())
    assert alarms(fit(model, loader(*data(classes=5)))) == []


def test_a_validation_set_may_have_fewer_classes():
    validation = loader(*data(classes=2))
    validation.dataset.classes = list("ab")
    assert fit(Model(), with_attributes(classes=list("abcd")), validation).findings == []


VOCABULARIES = {
    "a sequence": (lambda z, y: F.cross_entropy(z[:, :, None].expand(-1, -1, 3), y), 3, 9),
    "the next word": (lambda z, y: F.cross_entropy(z, y[:, 0]), 1, 100),
    "a transcript": (lambda z, y: F.ctc_loss(z.log_softmax(1).expand(3, -1, -1), y, [3] * 8, [1] * 8), 1, 9),
}


@pytest.mark.parametrize("name", VOCABULARIES)
def test_unused_outputs_of_a_vocabulary_are_not_reported(name):
    loss, length, rows = VOCABULARIES[name]
    x, y = data()
    model = Model(
        lambda self, b: loss(self.net(b[0]), b[1]), mlp(100), words=nn.Embedding(rows, 2).requires_grad_(False)
    )
    assert fit(model, loader(x, 1 + y[:, None].repeat(1, length))).findings == []


def test_head_too_wide():
    assert only(fit(Model(net=mlp(100))), "head-too-wide").evidence["unused"] == 96
    assert fit(Model()).findings == []
    assert fit(Model(net=mlp(100)), limit_train_batches=2).findings == []


def test_unused_outputs_are_not_reported_where_the_inputs_are_of_the_same_kind():
    model = Model(lambda self, batch: CE(self.net(F.one_hot(batch[0], 50).float()), batch[1]), nn.Linear(50, 50))
    assert fit(model, loader(torch.arange(64) % 20, torch.arange(1, 65) % 20)).findings == []


@pytest.mark.parametrize(
    ("outputs", "classes", "shift", "fix"),
    [
        (4, 4, 1, "subtract 1 from the labels"),
        (3, 4, 0, "give the head 4 outputs"),
        (4, 6, 0, "build the metric with num_classes=4"),
    ],
)
def test_the_one_of_labels_head_and_metric_that_differs_is_to_be_changed(outputs, classes, shift, fix):
    x, y = data()
    assert worst(Model(scoring(), mlp(outputs), accuracy=MulticlassAccuracy(classes)), x, y + shift).fix.startswith(fix)


@pytest.mark.parametrize(
    ("trained", "evaluated", "expected"),
    [([0, 1], [2, 3], ["train-val-mismatch"]), ([0], [0, 1, 2, 3], []), ([0, 1, 2, 3], [0], [])],
    ids=["split by class", "some classes at a time", "validation of one class"],
)
def test_classes_on_one_side_of_the_split(trained, evaluated, expected):
    def of(classes):
        return loader(torch.randn(64, 8), torch.tensor(classes).repeat(64)[:64])

    report = fit(Model(), of(trained), of(evaluated), kit=DebugKit(learning=False))
    assert alarms(report) == expected
