import pytest
import torch

from lightning_debugkit import machine
from lightning_debugkit.environment import devices, installation
from tests.helpers import Model, alarms, fit, only


@pytest.fixture
def gpus(tmp_path, monkeypatch):
    """The files of an NVIDIA driver with two GPUs, under a torch that cannot use them."""
    for number in range(2):
        (tmp_path / "nvidia/gpus" / str(number)).mkdir(parents=True)
    (tmp_path / "nvidia/version").write_text("NVRM version: NVIDIA UNIX x86_64 Kernel Module  470.82.01  Wed")
    monkeypatch.setattr(installation, "NVIDIA", tmp_path / "nvidia")
    monkeypatch.setattr(torch.version, "cuda", None)


def test_the_environment_is_recorded_without_its_variables(monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "hunter2")
    monkeypatch.setenv("SLURM_JOB_ID", "77")
    monkeypatch.setenv("SLURM_RESTART_COUNT", "2")
    report = fit(Model())
    assert report.environment["torch"] == torch.__version__
    assert (report.ranks[0]["slurm_job"], report.ranks[0]["slurm_restarts"]) == ("77", "2")
    assert "hunter2" not in report.to_json()


def test_cgroup_limits(tmp_path, monkeypatch):
    files = {
        "cpu.max": "50000 100000",
        "memory.max": "1000",
        "memory.current": "900",
        "memory.stat": "inactive_file 300",
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(machine, "_cgroups", lambda controller: [tmp_path / "job", tmp_path])
    assert (machine.usable_cores(), machine.memory()) == (0.5, (600, 1000))


@pytest.mark.parametrize(("cuda", "words"), [(None, "CPU build"), ("12.8", "needs driver 525"), ("11.8", None)])
def test_a_gpu_that_torch_cannot_use(gpus, monkeypatch, cuda, words):
    monkeypatch.setattr(torch.version, "cuda", cuda)
    report = fit(Model())
    assert words in only(report, "cuda-unavailable").message if words else alarms(report) == []


def test_gpus_that_are_hidden_on_purpose(gpus, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert alarms(fit(Model())) == []


@pytest.mark.parametrize(("value", "hides"), [("5", True), ("cuda:0", True), ("1,5", False), ("GPU-8f6d", False)])
def test_a_visible_device_that_does_not_exist(gpus, monkeypatch, value, hides):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", value)
    assert ("visible-devices-ignored" in alarms(fit(Model()))) == hides


@pytest.mark.parametrize(
    ("earlier", "value", "seen", "late"),
    [("1", "1", 2, True), ("1", "1", 1, False), ("0", "1", 1, True), ("MIG-a,MIG-b", "MIG-a,MIG-b", 1, False)],
)
def test_a_variable_that_was_set_after_cuda_started(gpus, monkeypatch, earlier, value, seen, late):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch._C, "_cuda_getDeviceCount", lambda: seen, raising=False)
    devices._first_value_under_cuda.cache_clear()
    for setting in (earlier, value):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", setting)
        found = devices.device_findings(on_cpu=False)
    assert ["after CUDA started" in item.message for item in found] == [True] * late
