"""The steps and hooks of a check change none of the user's files."""

import bz2
import dbm.dumb
import gzip
import json
import logging
import mmap
import os
import pickle
import posix
import random
import re
import shelve
import shutil
import sqlite3
import subprocess
import tarfile
import tempfile
import threading
import time
from contextlib import closing
from os import remove
from pathlib import Path
from shutil import rmtree

import lightning.pytorch as pl
import numpy as np
import pandas as pd
import pytest
import torch
from filelock import FileLock
from lightning.pytorch.callbacks import LearningRateMonitor, ModelCheckpoint, OnExceptionCheckpoint
from lightning.pytorch.loggers import CSVLogger
from PIL import Image
from safetensors.torch import load_file, save_file
from torch.utils.data import DataLoader

from lightning_debugkit import DebugKit, check
from lightning_debugkit.preflight import scratch, summary
from lightning_debugkit.preflight.guard import GUARD
from tests.helpers import Model, alarms, cross_entropy_step, loader, only, trainer
from tests.learning.parts import model
from tests.preflight.parts import Samples, features, listed, training, usual, validation
from tests.processes import in_new_process

OLD = "a week's training"
ONE = torch.ones(2)


def files():
    """Each file and folder of the user's, with its content, permissions and time."""
    found = (path for path in Path().rglob("*") if "debugkit" not in path.parts)
    return {
        str(path): (path.read_bytes(), path.stat().st_mode, path.stat().st_mtime_ns) if path.is_file() else None
        for path in found
    }


def make_files():
    Path("kept/inner").mkdir(parents=True)
    for name in ("old", "kept/a.ckpt", "kept/inner/b.ckpt"):
        Path(name).write_text(OLD)
    Path("link").symlink_to("old")
    Path("linked").symlink_to("kept")
    np.save("labels.npy", np.zeros(4))
    with closing(sqlite3.connect("rows.db")) as database:
        database.executescript("CREATE TABLE rows (x); INSERT INTO rows VALUES (1)")


def write(file, content="new"):
    with file:
        file.write(content)


def atomic_save():
    with tempfile.NamedTemporaryFile(dir="kept", delete=False) as file:
        torch.save(ONE, file)
    os.replace(file.name, "old")
    return torch.load("old", mmap=True).tolist()


def through_a_temporary_folder():
    with tempfile.TemporaryDirectory() as folder:
        torch.save(ONE, f"{folder}/new")
        shutil.move(f"{folder}/new", "old")
        shutil.move("kept", folder)
    return torch.load("old").tolist()


def rotation():
    torch.save(ONE, "kept/z.ckpt")
    for stale in sorted(Path("kept").glob("*.ckpt"))[:-1]:
        stale.unlink()


def memory_map():
    np.load("labels.npy", mmap_mode="r+").fill(1)
    with open("old", "r+b") as file, mmap.mmap(file.fileno(), 0) as memory:
        memory[:1] = b"b"
    return np.load("labels.npy").tolist()


def database():
    with closing(sqlite3.connect("rows.db")) as connection, connection:
        connection.execute("INSERT INTO rows VALUES (2)")
    with closing(sqlite3.connect("rows.db")) as connection:
        return connection.execute("SELECT * FROM rows").fetchall()


def archives():
    with tarfile.open("old", "w") as archive:
        archive.add("kept")
    write(gzip.open("kept/a.ckpt", "wt"))  # noqa: SIM115
    write(bz2.open("new.bz2", "wt"))  # noqa: SIM115
    shutil.unpack_archive(shutil.make_archive("all", "zip", "kept"), "unpacked")


def shelf():
    with FileLock("kept/lock"), shelve.Shelf(dbm.dumb.open("shelf")) as stored:
        stored["a"] = 1
    with shelve.Shelf(dbm.dumb.open("shelf")) as stored:
        return stored["a"]


def chrome_trace():
    with torch.profiler.profile() as profiler:
        ONE.sum()
    profiler.export_chrome_trace("old")


def in_a_thread():
    (thread := threading.Thread(target=torch.save, args=(ONE, "old"))).start()
    thread.join()


def pretrained():
    from tokenizers import Tokenizer, models
    from transformers import BertConfig, BertModel

    size = {"hidden_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 4}
    BertModel(BertConfig(vocab_size=4, **size)).save_pretrained("kept/best")
    Tokenizer(models.BPE()).save("kept/best/tokenizer.json")
    return BertModel.from_pretrained("kept/best").config.hidden_size


USUAL_WAYS = {
    "write": lambda: write(open("old", "w")),  # noqa: SIM115
    "append": lambda: (write(open("old", "a")), Path("old").read_text()),  # noqa: SIM115
    "update": lambda: (write(open("old", "r+")), Path("old").read_text()),  # noqa: SIM115
    "exclusive": lambda: write(open("old", "x")),  # noqa: SIM115
    "missing folder": lambda: Path("missing/new").write_text(""),
    "missing file": lambda: os.remove("missing"),
    "full folder": lambda: os.rmdir("kept"),
    "keywords and bytes": lambda: (write(open(file=b"old", mode="w")), os.unlink(path=b"link")),  # noqa: SIM115
    "through links": lambda: (Path("link").write_text(""), Path("linked/a.ckpt").write_text("")),
    "descriptor": lambda: os.write(os.open("old", os.O_WRONLY | os.O_TRUNC), b"new"),
    "truncate": lambda: (os.truncate("old", 1), Path("old").read_text()),
    "attributes": lambda: (Path("old").touch(), Path("new").touch(), os.chmod("old", 0o600)),
    "imported names": lambda: (remove("old"), rmtree("kept")),
    "new folders": lambda: (os.makedirs("a/b"), Path("a/b/c").write_text(""), os.rename("a", "d")),
    "replace a folder": lambda: (shutil.copytree("kept", "copy"), rmtree("kept"), os.rename("copy", "kept")),
    "rename and write": lambda: (os.rename("kept", "moved"), Path("moved/a.ckpt").write_text("new")),
    "copy": lambda: shutil.copy2("labels.npy", "old"),
    "temporary file": lambda: write(tempfile.NamedTemporaryFile("w", dir="kept")),  # noqa: SIM115
    "torch": lambda: (torch.save(ONE, "old"), torch.save(ONE, "ü.pt"), torch.load("old").tolist()),
    "traced": lambda: (torch.jit.trace(torch.nn.ReLU(), ONE).save("old"), torch.jit.load("old")(ONE).tolist()),
    "safetensors": lambda: (save_file({"a": ONE}, "old"), load_file("old")["a"].tolist()),
    "numpy": lambda: (np.save("labels", ONE), np.savez("new", ONE), np.ones(2).tofile("old")),
    "text table": lambda: (np.savetxt("old", ONE), np.loadtxt("old").tolist()),
    "pandas": lambda: (pd.DataFrame([1]).to_csv("old"), pd.read_csv("old").shape),
    "picture": lambda: Image.new("L", (2, 2)).save("kept/new.png"),
    "chrome trace": chrome_trace,
    "log file": lambda: logging.FileHandler("old", "w").close(),
} | {
    way.__name__: way
    for way in (atomic_save, through_a_temporary_folder, rotation, memory_map, database, archives, shelf, in_a_thread)
}


def outcome(way):
    """What the code itself sees."""
    try:
        result = way()
    except OSError as error:
        result = type(error)
    return result, sorted(os.path.join(top, name) for top, *names in os.walk(".") for part in names for name in part)


def compare_with_real_files(ways):
    for name, way in ways.items():
        results = []
        for guarded in (False, True):
            os.chdir(tempfile.mkdtemp())
            make_files()
            before = files()
            if guarded:
                GUARD.start(tempfile.mkdtemp())
            results.append(outcome(way))
            GUARD.stop()
        assert results[1] == results[0], (name, results)
        assert files() == before, name


def usual_ways():
    compare_with_real_files(USUAL_WAYS | {"pretrained": pretrained})


def random_changes(seed):
    draw, seen = random.Random(seed), []
    names = ["old", "new", "kept", "kept/a.ckpt", "kept/inner", "kept/inner/b.ckpt", "new/a.ckpt", "new/inner"]
    changes = [
        lambda path: Path(path).write_text(str(draw.random())),
        lambda path: write(open(path, "a")),  # noqa: SIM115
        lambda path: Path(path).read_text(),
        lambda path: os.rename(path, draw.choice(names)),
        lambda path: shutil.copy(path, draw.choice(names)),
        *(os.remove, os.mkdir, os.rmdir, shutil.rmtree),
    ]
    for _ in range(25):
        try:
            seen.append(draw.choice(changes)(draw.choice(names)))
        except OSError:
            seen.append("failed")
    return seen


def random_ways():
    compare_with_real_files({seed: lambda seed=seed: random_changes(seed) for seed in range(30)})


@pytest.mark.parametrize("scenario", [usual_ways, random_ways])
def test_guarded_code_sees_what_it_would_have_done(scenario):
    in_new_process(scenario)


def checked(module, *callbacks, train=None, workers=0, **options):
    """The report of a check that has changed no file."""
    before = files()
    report = check(trainer(*callbacks, **options), module, train or loader(), validation(), steps=4, workers=workers)
    assert files() == before
    return report


def test_a_log_file_that_opens_during_a_step():
    handler = logging.FileHandler("old", delay=True)

    def step(module, batch):
        handler.emit(logging.makeLogRecord({"msg": "a step"}))
        return cross_entropy_step(module, batch)

    assert summary.is_complete(checked(Model(step)))


@pytest.mark.parametrize("is_large", [False, True])
def test_a_file_that_compiled_code_has_opened_before(is_large, monkeypatch):
    def step(module, batch):
        os.pwrite(descriptor, b"new", 0)
        assert os.pread(descriptor, 8, 0) == b"new" + OLD[3:8].encode()
        return cross_entropy_step(module, batch)

    make_files()
    monkeypatch.setattr(scratch, "_LARGEST_COPY", 0 if is_large else 2**30)
    descriptor = os.open("old", os.O_RDWR)
    report = checked(Model(step))
    os.close(descriptor)
    assert alarms(report) == []
    assert re.search("too large to copy" if is_large else r"writing.* old\b", report.not_checked["changes to files"])


def test_what_was_held_back_is_listed():
    def save(self, *_):
        self.trainer.save_checkpoint("kept/new.ckpt")
        assert "state_dict" in torch.load("kept/new.ckpt", weights_only=False)
        Path("kept/a.ckpt").unlink(missing_ok=True)
        Path("new.tmp").write_text("")
        os.replace("new.tmp", "old")
        sqlite3.connect("rows.db").execute("SELECT * FROM rows")

    make_files()
    report = checked(model(hooks={"on_train_batch_end": save}))
    assert (alarms(report), summary.is_complete(report)) == ([], True)
    held_back = report.not_checked["changes to files"]
    assert held_back == "these were held back: writing kept/new.ckpt, old; removing kept/a.ckpt"


def test_a_write_that_would_fail_is_a_finding():
    report = checked(model(hooks={"on_train_start": lambda self: open("missing/log", "w")}))  # noqa: SIM115
    assert "FileNotFoundError" in report.worst.message


OTHER_WAYS = {
    "program": lambda: subprocess.run(["rm", "old"], check=True),
    "shell": lambda: os.system("echo > old"),
    "raw file": lambda: __import__("io").FileIO("old", "w"),
    "symbolic link": lambda: os.symlink("old", "last"),
    "hard link": lambda: os.link("old", "hard"),
    "posix": lambda: posix.unlink("old"),
    "database by address": lambda: sqlite3.connect("file:rows.db?mode=rw", uri=True).execute("DROP TABLE rows"),
}


def test_other_ways_are_refused_and_the_check_goes_on():
    make_files()
    callbacks = [pl.callbacks.LambdaCallback(on_fit_start=lambda *_, way=way: way()) for way in OTHER_WAYS.values()]
    report = checked(Model(), *callbacks, train=training({150: (features(0), 4)}))
    assert alarms(report) == ["label-out-of-range"]
    assert report.not_checked["changes to files"].count("(refused)") == len(OTHER_WAYS)
    assert "LambdaCallback.on_fit_start" in report.not_checked["the rest of some hooks"]


def test_a_step_that_is_always_refused_is_neither_blamed_nor_passed():
    make_files()
    report = checked(Model(lambda self, batch: OTHER_WAYS["program"]()))
    assert (alarms(report), summary.is_complete(report)) == ([], False)
    assert "may come from a write that was held back" in report.not_checked["the steps"]


@pytest.mark.parametrize("opened_in", ["the script", "setup"])
def test_files_that_are_open_already(opened_in):
    class Writing(Model):
        def open_all(self):
            self.text, self.both = open("old", "a"), open("kept/a.ckpt", "r+b")  # noqa: SIM115
            self.labels, self.database = np.load("labels.npy", mmap_mode="r+"), sqlite3.connect("rows.db")

        def setup(self, stage):
            if opened_in == "setup":
                self.open_all()

        def on_train_batch_end(self, *_):
            print("step", file=self.text, flush=True)
            pickle.dump(1, self.both)
            self.both.flush()
            self.labels += 1
            self.labels.flush()
            with self.database:
                self.database.execute("INSERT INTO rows VALUES (2)")

    make_files()
    module = Writing()
    if opened_in == "the script":
        module.open_all()
    before = files()
    report = check(trainer(), module, loader(), steps=2, workers=0)
    assert files() == before
    held_back = report.not_checked["changes to files"]
    assert alarms(report) == []
    assert all(words in held_back for words in ("writing kept/a.ckpt, old", "map of labels.npy", "SQLite")), held_back


def test_logs_and_checkpoints_are_untouched():
    def make(epochs):
        savers = ModelCheckpoint("kept", save_last=True, every_n_train_steps=1), OnExceptionCheckpoint("kept")
        options = {"logger": CSVLogger("logs"), "enable_checkpointing": True, "log_every_n_steps": 1}
        return trainer(*savers, LearningRateMonitor(), DebugKit(), profiler="simple", max_epochs=epochs, **options)

    make(1).fit(Model(), loader())
    before, run, module = files(), make(9), Model()
    report = check(run, module, training({150: (features(0), 4)}), validation(), steps=4)
    assert listed(report) == {"train: label-out-of-range": [150]}
    assert alarms(check(run, model(hooks={"prepare_data": lambda self: 1 / 0}), loader())) != []
    assert files() == before
    assert report.not_checked["loggers"] == "CSVLogger did not run"
    assert "changes to files" not in report.not_checked


def test_a_hook_may_use_its_logger():
    class Plotting(pl.Callback):
        def on_validation_batch_end(self, trainer, *_):
            (logger,) = (logger for logger in trainer.loggers if isinstance(logger, CSVLogger))
            logger.experiment.config.update({"plots": 1})
            logger.experiment["plots"].append(1)
            Path(logger.log_dir, "plot.png").touch()

    assert alarms(checked(Model(), Plotting(), logger=CSVLogger("logs"))) == []


def test_the_reports_folder_does_not_expose_the_users_files_in_it():
    make_files()
    module = model(hooks={"on_train_start": lambda self: shutil.rmtree("kept")})
    report = check(trainer(), module, loader(), steps=2, workers=0, report_dir="kept")
    assert (Path("kept/a.ckpt").read_text(), report.status) == (OLD, "finished")
    assert json.loads(Path("kept/report.json").read_text())["status"] == "finished"


@pytest.mark.parametrize("workers", [0, 1])
def test_data_is_prepared_and_cached_as_in_training(workers):
    class Caching(Samples):
        def __getitem__(self, index):
            self.seen[index] = 1
            if not (cached := Path(f"cache/{index}.pt")).exists():
                torch.save(super().__getitem__(index), partial := cached.with_suffix(".part"))
                partial.rename(cached)
            return torch.load(cached)

    class Preparing(Model):
        def prepare_data(self):
            subprocess.run(["mkdir", "cache"], check=True)

        def setup(self, stage):
            self.dataset = Caching(count=32, seen=np.lib.format.open_memmap("seen.npy", "w+", np.uint8, (32,)))

        def train_dataloader(self):
            Path("split").touch()
            return DataLoader(self.dataset, 8)

    assert alarms(check(trainer(), Preparing(), steps=2, workers=workers)) == []
    assert (len(os.listdir("cache")), np.load("seen.npy").sum(), Path("split").exists()) == (32, 32, True)


def test_a_dataset_finds_what_a_hook_has_written():
    def make(index):
        return features(index), json.loads(Path("made/labels").read_text())[index]

    def write_labels(self):
        os.mkdir("made")
        Path("made/labels").write_text(json.dumps([0, 1, 2, 3] * 50))

    assert alarms(checked(model(hooks={"on_fit_start": write_labels}), train=training(make=make), workers=1)) == []


def test_a_worker_finishes_its_sample():
    def make(index):
        with open(f"{index}.cache", "w") as file:
            time.sleep(0.02)
            file.write("whole")
        return usual(index)

    check(trainer(), Model(), training(count=4000, make=make), steps=1, max_seconds=0.3, workers=3)
    assert {path.read_text() for path in Path().glob("*.cache")} == {"whole"}


ENDING = [
    "on_train_epoch_end",
    "on_validation_epoch_end",
    "on_validation_end",
    "on_train_end",
    "on_fit_end",
    "teardown",
]


def test_no_hook_that_ends_an_epoch_or_the_fit_is_run():
    def end(*_, **__):
        os._exit(1)

    callback = pl.callbacks.LambdaCallback(**dict.fromkeys(ENDING, end))
    report = checked(model(hooks=dict.fromkeys(ENDING, end)), callback, max_epochs=3)
    assert (alarms(report), summary.is_complete(report)) == ([], True)
    assert all(f"LambdaCallback.{hook}" in report.not_checked["hooks that end an epoch or the fit"] for hook in ENDING)


def test_such_a_hook_with_other_arguments_is_still_found():
    class Old(Model):
        def on_train_epoch_end(self, outputs):
            pass

    assert "on_train_epoch_end" in only(checked(Old()), "hook-failed").message


def test_nothing_is_blamed_on_what_such_a_hook_would_have_done():
    from torchmetrics import MeanMetric

    class Relying(Model):
        def training_step(self, batch, batch_idx):
            assert not self.evaluating
            loss = cross_entropy_step(self, batch) * (self.scale if self.current_epoch else 1)
            self.mean.update(loss.detach())
            self.log("mean", self.mean.compute())
            return loss

        def on_validation_start(self):
            self.evaluating = True

        def on_validation_end(self):
            self.evaluating = False

        def on_train_epoch_end(self):
            self.scale = 0.5
            self.log("score", 1.0)
            self.mean.reset()

        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), 0.05)
            plateau = {"scheduler": torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer), "monitor": "score"}
            return {"optimizer": optimizer, "lr_scheduler": plateau}

    module = Relying(evaluating=False, mean=MeanMetric())
    report = checked(module, pl.callbacks.EarlyStopping("score"), max_epochs=3)
    assert (alarms(report), summary.is_complete(report)) == ([], True)
    assert "no step logs 'score'" in report.not_checked["keys logged at the end of an epoch"]
    assert "may come from leaving out Relying.on_validation_end" in report.not_checked["some of the steps"]


def test_a_key_that_nothing_can_log_is_an_error():
    assert only(checked(Model(), pl.callbacks.EarlyStopping("score")), "monitor-mismatch").severity == "error"


def test_a_shared_tensor_and_the_folder_of_torch_home(monkeypatch):
    monkeypatch.setenv("TORCH_HOME", "kept")
    make_files()
    bank = torch.from_file("old", shared=True, size=2)

    def step(self, batch):
        bank.add_(1e30)
        torch.save(ONE, "kept/a.ckpt")
        return cross_entropy_step(self, batch)

    before = files()
    assert alarms(checked(Model(step))) == []
    assert files() == before
