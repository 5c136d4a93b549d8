"""Files that cannot be read until they are closed survive a check, whose process never closes them."""

import bz2
import gzip
import lzma
import re
import shelve
import tarfile
from io import BytesIO
from pathlib import Path
from zipfile import ZipFile

import h5py
import pytest
import torch
from torch.utils.data import DataLoader

from lightning_debugkit import check
from lightning_debugkit.preflight import summary
from tests.helpers import Model, alarms, loader, trainer
from tests.processes import debugkit, write_script

COMPRESSED = {"log.gz": gzip, "log.bz2": bz2, "log.xz": lzma}


class Files:
    def __init__(self):
        self.logs = [kind.open(name, "at") for name, kind in COMPRESSED.items()]
        self.zip = ZipFile("runs.zip", "a")
        self.tar = tarfile.open("runs.tar", "a")  # noqa: SIM115
        self.shelf = shelve.open("runs")  # noqa: SIM115
        self.group = h5py.File("data.h5", "a", libver="latest").require_group("runs")

    def add(self, word):
        for log in self.logs:
            print(word, file=log, flush=True)
        self.zip.writestr(word, word)
        member = tarfile.TarInfo(word)
        member.size = 20_000
        self.tar.addfile(member, BytesIO(bytes(member.size)))
        self.shelf["words"] = [*self.shelf.get("words", []), word]
        self.group[word] = [1, 2]

    def close(self):
        for file in (*self.logs, self.zip, self.tar, self.shelf, self.group.file):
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
    with tarfile.open("runs.tar", "a") as archive:
        assert archive.getnames() == list(words)
    with shelve.open("runs") as shelf:
        assert shelf["words"] == list(words)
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


def test_a_zip_with_an_open_member():
    class Logging(Model):
        def setup(self, stage):
            self.archive = ZipFile("runs.zip", "a")
            self.member = self.archive.open("log", "w")

    check(trainer(), Logging(), loader(), steps=2, workers=0)
    with ZipFile("runs.zip") as archive:
        assert archive.namelist() == ["old", "log"]


def open_hdf5():
    return h5py.File("cache.h5", "a")


def open_shelf():
    return shelve.open("cache")


class Cached:
    """Its first samples need no cache, so that the check has begun in workers."""

    def __init__(self, open_cache):
        self.open_cache = open_cache

    def __len__(self):
        return 160

    def __getitem__(self, index):
        values = torch.arange(8.0) + index / 160
        if index >= 64:
            with self.open_cache() as cache:
                if str(index) not in cache:
                    cache[str(index)] = values.numpy()
                values = torch.tensor(cache[str(index)][:])
        return values, index % 4


@pytest.mark.parametrize("open_cache", [open_hdf5, open_shelf])
def test_samples_that_fill_one_cache_are_not_loaded_at_once(open_cache):
    report = check(trainer(), Model(), DataLoader(Cached(open_cache), 8), steps=2, workers=3)
    assert alarms(report) == []
    assert re.search("all 160 samples.*in the main process", report.checked[f"{summary.SAMPLES}train loader)"])
    with open_cache() as cache:
        assert {int(key): round(cache[key][0] * 160) for key in cache} == {index: index for index in range(64, 160)}


def test_samples_with_a_cache_file_each_stay_in_workers():
    class OwnFiles(Cached):
        def __getitem__(self, index):
            if not (path := Path(f"{index}.pt")).exists():
                torch.save(torch.randn(8), path)
            return torch.load(path), index % 4

    report = check(trainer(), Model(), DataLoader(OwnFiles(None), 8), steps=2, workers=3)
    assert report.checked[f"{summary.SAMPLES}train loader)"].endswith("in workers")


def test_a_writer_that_is_first_imported_in_a_step():
    script = write_script("""
        import sys
        from tests.helpers import Model, loader, trainer

        class Saving(Model):
            def on_train_batch_end(self, *_):
                import h5py

                h5py.File("data.h5", "w").close()

        assert "h5py" not in sys.modules
        trainer().fit(Saving(), loader())
    """)
    status, output = debugkit("check", "--steps=2", "--workers=1", script)
    assert status == 0, output
    assert_stored("old")
