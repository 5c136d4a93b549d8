"""Files that cannot be read until they are closed survive a check, whose process never closes them."""

import bz2
import gzip
import lzma
from zipfile import ZipFile

import h5py
import pytest

from lightning_debugkit import check
from tests.helpers import Model, alarms, loader, trainer
from tests.processes import debugkit, write_script

COMPRESSED = {"log.gz": gzip, "log.bz2": bz2, "log.xz": lzma}


class Files:
    def __init__(self):
        self.logs = [kind.open(name, "at") for name, kind in COMPRESSED.items()]
        self.zip = ZipFile("runs.zip", "a")
        self.group = h5py.File("data.h5", "a", libver="latest").require_group("runs")

    def add(self, word):
        for log in self.logs:
            print(word, file=log, flush=True)
        self.zip.writestr(word, word)
        self.group[word] = [1, 2]

    def close(self):
        for file in (*self.logs, self.zip, self.group.file):
            file.close()


def opened():
    files = Files()
    files.add("opened")
    return files


def assert_stored(*words):
    for name, kind in COMPRESSED.items():
        with kind.open(name, "rt") as log:
            assert log.read().split() == list(words)
    with ZipFile("runs.zip") as archive:
        assert [archive.read(name).decode() for name in archive.namelist()] == list(words)
    with h5py.File("data.h5") as file:
        assert {name: list(values) for name, values in file["runs"].items()} == {word: [1, 2] for word in words}


class Writing(Model):
    files = None

    def setup(self, stage):
        self.files = self.files or opened()

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.files.add(f"step-{batch_idx}")


class Unprepared(Writing):
    def prepare_data(self):
        raise OSError("no such folder")


@pytest.fixture(autouse=True)
def _earlier_run():
    files = Files()
    files.add("old")
    files.close()


@pytest.mark.parametrize(("module", "status"), [("Writing", 0), ("Unprepared", 1)])
def test_the_script_has_opened_them(module, status):
    script = write_script(f"""
        from tests.preflight.test_archives import *

        trainer().fit({module}(files=opened()), loader())
    """)
    result, output = debugkit("check", "--steps=2", "--workers=1", script)
    assert result == status, output
    assert_stored("old", "opened")


def test_setup_opens_them():
    assert alarms(check(trainer(), Writing(), loader(), steps=2, workers=0)) == []
    assert_stored("old", "opened")


def test_the_caller_goes_on_with_its_own():
    files = opened()
    assert alarms(check(trainer(), Writing(files=files), loader(), steps=2, workers=0)) == []
    files.add("later")
    files.close()
    assert_stored("old", "opened", "later")
