"""Plain loops in processes of their own: scripts with no edit, ranks, workers and the simulated device."""

import os
import sys
import textwrap
import time
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_debugkit import DebugKitError, Report, watch
from lightning_debugkit.import_hook import when_imported
from tests.helpers import alarms, only
from tests.processes import Process, debugkit, fresh, write_script
from tests.replay.on_sim import NEEDS_SIM, in_own_process, simulator

SAMPLE = 45
SCRIPT = """
    import os, sys
    os.environ["OMP_NUM_THREADS"] = "1"
    assert "torch" not in sys.modules or sys.argv[1] != "first"
    import torchmetrics, torch  # the first imports the second, and DebugKit needs both
    from torch import nn

    torch.manual_seed(0)
    x = torch.randn(64, 8)
    y = x[:, :4].argmax(1)
    if sys.argv[2] == "label":
        y[45] = 4
    if sys.argv[2] == "nan":
        x[45, 0] = float("nan")
    model = nn.Linear(8, 4)
    data, sampler = torch.utils.data.TensorDataset(x, y), None
    if "RANK" in os.environ:
        torch.distributed.init_process_group("gloo")
        model, sampler = nn.parallel.DistributedDataParallel(model), torch.utils.data.DistributedSampler(data)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for inputs, labels in torch.utils.data.DataLoader(data, 8, sampler=sampler):
        loss = nn.functional.cross_entropy(model(inputs), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
"""


def the_report():
    (folder,) = (path.parent for path in Path("debugkit").glob("*/report.json"))
    return Report.load(folder)


@pytest.mark.parametrize("ending", ["complete = True", "complete = True\nraise ImportError"])
def test_the_package_that_imports_torch_is_complete_before_anything_is_watched(ending, tmp_path, monkeypatch):
    (folder := tmp_path / "site-packages").mkdir()
    (folder / "torch.py").touch()
    (folder / "vision.py").write_text(f"import torch\n{ending}")
    monkeypatch.syspath_prepend(folder)
    seen = []
    with patch.dict(sys.modules), suppress(ImportError):
        del sys.modules["torch"]
        with when_imported("torch", lambda _: seen.append(sys.modules["vision"].complete)):
            import_module("vision")
    assert seen == [True]


def test_a_script_with_no_edit():
    status, output = debugkit("run", write_script(SCRIPT), "later", "label")
    assert status == 1
    assert "train.py:22" in output
    assert only(the_report(), "label-out-of-range").samples == [SAMPLE]


def test_a_healthy_script_with_no_edit():
    status, output = debugkit("run", write_script(SCRIPT), "later", "none")
    assert status == 0
    assert "nothing was watched" not in output
    assert the_report().status == "finished"


def test_a_script_with_its_own_block_has_one_report():
    head, loop = textwrap.dedent(SCRIPT).split("for inputs")
    own = "from lightning_debugkit import watch\nwith watch(model):\n" + textwrap.indent("for inputs" + loop, "    ")
    status, _ = debugkit("run", write_script(head + own), "later", "nan")
    assert status == 1
    assert only(the_report(), "nonfinite-input").samples == [SAMPLE]


def torchrun(*arguments):
    from torch.distributed.run import main

    main(["--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2", *arguments])


def test_ranks_under_torchrun_import_torch_themselves_stop_together_and_share_a_report():
    status, output = Process(torchrun, "-m", "lightning_debugkit", "run", write_script(SCRIPT), "first", "nan").wait()
    report = the_report()
    assert status == 1
    assert len(report.ranks) == 2
    assert (report.worst.code, report.worst.samples) == ("nonfinite-input", [SAMPLE]), output


class Troubled(TensorDataset):
    def __init__(self, trouble):
        super().__init__(torch.randn(64, 8))
        self.trouble = trouble

    def __getitem__(self, index):
        if index == SAMPLE and self.trouble == "dies":
            os._exit(3)
        if index == SAMPLE and self.trouble == "hangs":
            time.sleep(2.5)
        return super().__getitem__(index)


@pytest.mark.parametrize(("trouble", "code"), [("dies", "worker-died"), ("hangs", "loader-stalled")])
def test_a_worker_in_trouble_has_its_sample(trouble, code):
    model = nn.Linear(8, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    try:
        with watch(model, optimizer, workers={"stall_seconds": 1}) as kit:
            for (inputs,) in DataLoader(Troubled(trouble), 8, num_workers=1):
                optimizer.zero_grad()
                model(inputs).square().mean().backward()
                optimizer.step()
    except (RuntimeError, ConnectionError, EOFError):
        assert trouble == "dies"
    assert only(kit.report, code).samples == [SAMPLE]


def test_a_worker_that_dies_during_the_diagnosis_does_not_cost_it(monkeypatch):
    def kill_the_worker(*_):
        batches._workers[0].kill()
        time.sleep(0.3)

    monkeypatch.setattr("lightning_debugkit.run.failure.examine_device", kill_the_worker)
    model = nn.Linear(4, 1)
    with pytest.raises(RuntimeError, match="shapes"), watch(model) as kit:
        model(next(batches := iter(DataLoader(Troubled(None), 8, num_workers=1)))[0])
    assert kit.report.worst.code == "step-failed"


def train_on(device, tokens, labels, **options):
    """The report and the error of a loop that moves its batches itself."""
    model = nn.Sequential(nn.Embedding(10, 4), nn.Flatten(), nn.Linear(12, 4)).to(device)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    try:
        with watch(model, optimizer, **options) as kit:
            for x, y in DataLoader(TensorDataset(tokens, labels), 8):
                loss = F.cross_entropy(model(x.to(device)), y.to(device))
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
    except Exception as error:
        return kit.report, error
    return kit.report, None


def assert_is_replayed(device):
    """The batch check is off, so that the kernel asserts."""
    tokens = torch.randint(10, (64, 3))
    tokens[SAMPLE, 1] = 10
    report, error = train_on(device, tokens, torch.randint(4, (64,)), checks=False)
    finding = only(report, "index-out-of-range")
    assert "device-side assert" in str(error)
    assert (finding.source, finding.samples) == ("replay", [SAMPLE])
    return finding


@NEEDS_SIM
@in_own_process
def test_a_device_side_assert_is_rerun_on_the_cpu():
    assert_is_replayed(simulator().DEVICE)


@NEEDS_SIM
@in_own_process
def test_a_bad_label_is_stopped_before_its_kernel():
    labels = torch.randint(4, (64,))
    report, error = train_on(simulator().DEVICE, torch.randint(10, (64, 3)), labels)
    assert (error, alarms(report)) == (None, [])
    labels[SAMPLE] = 4
    report, error = train_on(simulator().DEVICE, torch.randint(10, (64, 3)), labels)
    assert isinstance(error, DebugKitError)
    assert (error.finding.code, error.finding.samples) == ("label-out-of-range", [SAMPLE])


@pytest.mark.parametrize("command", ["run", "check"])
def test_importing_torch_does_not_import_transformers_before_the_script_has_set_its_cache(command):
    script = write_script("import sys, torch\nprint('early' if 'transformers' in sys.modules else 'in time')")
    assert "in time" in fresh("-m", "lightning_debugkit", command, script)[1]


def test_a_capsule_under_accelerates_mixed_precision():
    script = write_script("""
        import torch
        from accelerate import Accelerator

        engine = Accelerator(cpu=True, mixed_precision="bf16")
        model = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.Linear(5, 1))
        model, optimizer = engine.prepare(model, torch.optim.SGD(model.parameters(), 0.1))
        for x in torch.utils.data.DataLoader(torch.ones(6, 3), 2):
            optimizer.zero_grad()
            engine.backward(model(x).sum())
            optimizer.step()
    """)
    assert debugkit("run", script)[0] == 1
    status, output = debugkit("replay", *the_report().capsule_paths())
    assert status == 0, output
    assert "in_features=5" in output
