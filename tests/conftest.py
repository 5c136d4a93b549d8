import gc
import os
import tempfile
from pathlib import Path

import pytest
import torch
from loguru import logger

from lightning_debugkit.codes import built_in_codes
from lightning_debugkit.report import store
from tests import warm  # noqa: F401

os.environ["DEBUGKIT_RAISE_INTERNAL"] = "1"
os.environ["PYTHONPATH"] = str(Path(__file__).parent.parent)
os.environ["HF_HUB_OFFLINE"] = "1"
os.environ.pop("DEBUGKIT", None)
if not torch.cuda.is_available():
    os.environ.pop("CUDA_VISIBLE_DEVICES", None)
torch.set_num_threads(1)


@pytest.fixture(autouse=True, scope="session")
def _own_temporary_folder(tmp_path_factory):
    """Replays wait for each other on a lock in that folder, which those of two test processes need not do."""
    os.environ["TMPDIR"] = tempfile.tempdir = str(tmp_path_factory.mktemp("tmp"))


@pytest.fixture(autouse=True)
def _quick_collections():
    """What has been imported so far is left out of each collection, and of each search for an optimizer."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _fresh_folder_and_seed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    torch.distributions.Distribution.set_default_validate_args(True)  # torch.compile turns it off for the process
    yield
    for name in ("PL_GLOBAL_SEED", "PL_SEED_WORKERS"):
        os.environ.pop(name, None)


@pytest.fixture
def log():
    """What DebugKit logs, one entry a message."""
    messages = []
    sink = logger.add(lambda message: messages.append(message.record["message"]))
    yield messages
    logger.remove(sink)


_codes_seen = set()


@pytest.fixture(autouse=True)
def _note_codes(tmp_path, record_property):
    """The codes in the files of real runs, whose ranks have a process id, for the check at the end of the suite."""
    yield
    parts = [part for folder in tmp_path.rglob("ranks") for part in store.read_ranks(folder.parent)]
    record_property("codes", [item.code for part in parts if "pid" in part.ranks[0] for item in part.findings])


def pytest_runtest_logreport(report):
    _codes_seen.update(dict(report.user_properties).get("codes", ()))


def pytest_sessionfinish(session, exitstatus):
    """After the whole suite, each code must have come out of a run."""
    config = session.config
    chosen = config.args_source.name == "ARGS" or config.option.keyword or config.option.markexpr or config.option.lf
    if (
        exitstatus
        or chosen
        or config.option.collectonly
        or hasattr(config, "workerinput")
        or torch.__version__ < "2.10"
    ):
        return
    if unseen := {code.name for family in built_in_codes().values() for code in family} - _codes_seen:
        print(f"\nNo test's run has given these codes: {', '.join(sorted(unseen))}")
        session.exitstatus = pytest.ExitCode.TESTS_FAILED
