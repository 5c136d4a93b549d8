"""What a device's error means, and how far the replay gets."""

import ctypes
import os
import resource
import signal
import sys
import threading
import time
import weakref
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

from lightning_debugkit import DebugKit, Report
from lightning_debugkit.run import device
from tests.helpers import Model, cross_entropy_step, data, failed, fit, loader, trainer
from tests.processes import Process, debugkit
from tests.replay.on_sim import NEEDS_SIM, in_own_process, sim, sim_state, simulator
from tests.replay.scenarios import BAD_SAMPLE, faulty_loader, replay_only

pytestmark = NEEDS_SIM

NCCL = "NCCL error in: ProcessGroupNCCL.cpp:3356, {} (run with NCCL_DEBUG=INFO for details)\n{}\nLast error:\n{}"
NCCL_CUDA = NCCL.format("unhandled cuda error", "ncclUnhandledCudaError: Call to CUDA function failed.", "Cuda failure")
NCCL_SYSTEM = NCCL.format("unhandled system error", "ncclSystemError: System call or external library failed.", "{}")
CUBLAS_CREATE = "CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"


def locked(step=cross_entropy_step, **attributes):
    """A module that cannot be pickled, and so is replayed without the cost of a new interpreter."""
    return Model(step, _lock=threading.Lock(), **attributes)


def raising(error, *, lose_device=False):
    def step(self, batch):
        if self.global_step == 1:
            sim_state().ops_until_error = 0 if lose_device else None
            raise type(error)(*error.args)
        return cross_entropy_step(self, batch)

    return locked(step)


@pytest.mark.parametrize("version", ["2.6", "2.14"])
@in_own_process
def test_cuda_errors_that_leave_the_device_alive(version):
    for cause, code in {
        "out of memory": "out-of-memory",
        CUBLAS_CREATE: "out-of-memory",
        "no kernel image is available for execution on the device": "cuda-unavailable",
        "invalid device ordinal": "visible-devices-ignored",
        "invalid configuration argument": "step-failed",
        "CUBLAS_STATUS_NOT_SUPPORTED when calling `cublasGemmEx`": "step-failed",
        "CUBLAS_STATUS_EXECUTION_FAILED when calling `cublasSgemm`": "step-failed",
    }.items():
        model = raising(simulator().cuda_error(cause, version))
        assert failed(RuntimeError, model, **sim()).code == code, cause
        assert model.net[0].weight.is_cpu, cause  # Lightning's teardown has run


@in_own_process
def test_errors_of_libraries_and_other_platforms():
    for text, code in {
        f"{NCCL_CUDA} 2 'out of memory'": "out-of-memory",
        NCCL_SYSTEM.format("Error while creating shared memory segment /dev/shm/nccl-Hs2f"): "shared-memory-low",
        NCCL_SYSTEM.format("socketStartConnect: Connect to 10.0.0.2 failed"): "hardware-failure",
        "cuDNN error: CUDNN_STATUS_SUBLIBRARY_VERSION_MISMATCH": "version-mismatch",
        "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED": "out-of-memory",
        "HIP error: invalid device function": "cuda-unavailable",
        "Invalid buffer size: 14.58 GB": "out-of-memory",
        "Couldn't open shared file mapping: <torch_1_2>, error code: <1455>": "shared-memory-low",
    }.items():
        assert failed(RuntimeError, raising(RuntimeError(text)), **sim()).code == code, text


@in_own_process
def test_what_a_lost_device_says_names_the_cause():
    for cause, words in {
        "uncorrectable ECC error encountered": "the machine failed",
        "the launch timed out and was terminated": "the display driver",
        "CUDA-capable device(s) is/are busy or unavailable": "does not accept another process",
        "out of memory": "out of memory",
    }.items():
        model = raising(RuntimeError("cuDNN error: CUDNN_STATUS_EXECUTION_FAILED"), lose_device=True)
        finding = failed(RuntimeError, model, **sim(error=simulator().cuda_error(cause)))
        assert words in finding.message, finding
    model = raising(simulator().cuda_error("uncorrectable NVLink error detected"), lose_device=True)
    assert failed(RuntimeError, model, **sim(error=simulator().cuda_error("unknown error"))).code == "hardware-failure"


@in_own_process
def test_an_assert_is_replayed_whatever_error_meets_it_first():
    for first in (CUBLAS_CREATE, f"{NCCL_CUDA} 'an illegal memory access'", "Unable to find an engine"):
        arguments = sim(first_error=RuntimeError(first), error=simulator().cuda_error("device-side assert triggered"))
        assert failed(RuntimeError, locked(), faulty_loader(), kit=replay_only(), **arguments).samples == [BAD_SAMPLE]


@in_own_process
def test_an_error_that_surfaces_in_backward():
    kit = replay_only()
    with pytest.raises(RuntimeError) as caught:
        fit(locked(), faulty_loader(), kit=kit, **sim(lag=3))
    assert "backward" in [entry.name for entry in caught.traceback]
    assert kit.report.worst.samples == [BAD_SAMPLE]


@pytest.mark.parametrize(("nonfinite", "lag"), [(True, 10**6), (False, 100)])
@in_own_process
def test_an_error_that_is_reported_only_once(nonfinite, lag):
    error = torch.AcceleratorError("index 4 is out of bounds: 1, range 0 to 4")
    kit, model = DebugKit(checks=False, nonfinite=nonfinite), locked()
    finding = failed(RuntimeError, model, faulty_loader(), kit=kit, **sim(error=error, sticky=False, lag=lag))
    assert finding.samples == [BAD_SAMPLE]
    assert model.net[0].weight.is_cpu


@in_own_process
def test_a_device_that_does_not_answer_is_judged_by_the_text():
    simulator()
    device._ANSWER_SECONDS, torch.sim.synchronize = 0.05, lambda _: time.sleep(99)
    assert failed(RuntimeError, locked(), faulty_loader(), kit=replay_only(), **sim()).samples == [BAD_SAMPLE]


def noting_reruns(self, batch):
    if batch[0].is_cpu:
        with open("reruns", "a") as file:
            print(self.global_step, torch.is_autocast_enabled("cpu"), self.net[0].weight.dtype, file=file)
    return cross_entropy_step(self, batch)


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true"])
@in_own_process
def test_the_replay_starts_in_fp32_with_the_batch_after_the_last_read(precision):
    finding = failed(RuntimeError, locked(noting_reruns), faulty_loader(), kit=DebugKit(checks=False), **sim(precision))
    assert finding.samples == [BAD_SAMPLE]
    assert Path("reruns").read_text() == "10 False torch.float32\n"


@in_own_process
def test_of_two_bad_batches_the_first_is_named():
    x, y = data(160)
    y[[BAD_SAMPLE, BAD_SAMPLE + 8]] = 4
    assert failed(RuntimeError, locked(), loader(x, y), kit=replay_only(), **sim(lag=200)).samples == [BAD_SAMPLE]


@in_own_process
def test_a_fault_that_needs_half_precision_is_still_found():
    def step(self, batch):
        logits = self.net(batch[0])
        index = torch.full((8,), 511.0 * (self.global_step == 3), device=self.device).to(logits.dtype).long()
        return logits.mean() + torch.ones(512, device=self.device).index_select(0, index).sum()

    finding = failed(RuntimeError, locked(step), kit=DebugKit(checks=False), **sim("bf16-mixed"))
    assert (finding.code, finding.step) == ("index-out-of-range", 3)


@in_own_process
def test_the_new_interpreter_has_the_runs_import_path_its_lightning_package_and_the_cores():
    import pytorch_lightning as legacy

    class Legacy(legacy.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = nn.Linear(8, 4)

        def training_step(self, batch, batch_idx):
            Path("seen").write_text(f"{os.environ['OMP_NUM_THREADS']} {os.environ.get('CUDA_VISIBLE_DEVICES')}")
            Path("pid").write_text(str(os.getpid()))
            return F.cross_entropy(self.net(batch[0]) * self.trainer.max_epochs, batch[1])

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.01)

    class Accelerator(simulator().SimAccelerator, legacy.accelerators.Accelerator): ...

    Path("cloudpickle.py").write_text("raise ImportError('this is not on the path of the run')")
    os.environ.update(PYTHONPATH=os.getcwd(), OMP_NUM_THREADS="0")
    kit = replay_only(save=False)
    strategy = legacy.strategies.SingleDeviceStrategy(simulator().DEVICE, Accelerator())
    with pytest.raises(RuntimeError, match="device-side assert"):
        legacy.Trainer(strategy=strategy, callbacks=[kit], max_epochs=1).fit(Legacy(), faulty_loader())
    threads, visible = Path("seen").read_text().split()
    assert kit.report.worst.samples == [BAD_SAMPLE]
    assert int(Path("pid").read_text()) != os.getpid()
    assert int(threads) > 0
    assert visible == "-1"


@pytest.mark.parametrize("executable", ["/bin/false", "/missing"])
@in_own_process
def test_without_a_new_interpreter_the_replay_runs_here(executable):
    sys.executable = executable
    assert failed(RuntimeError, Model(), faulty_loader(), kit=replay_only(), **sim()).samples == [BAD_SAMPLE]


def with_large_weights(file_limit):
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (file_limit, file_limit))
    sys.executable = "/missing"
    kit = DebugKit(checks=False, nonfinite=False, report_dir="out")
    failed(RuntimeError, Model(spare=nn.Linear(1500, 1500)), faulty_loader(), kit=kit, **sim())


@pytest.mark.parametrize(
    ("file_limit", "ending", "weights"),
    [(2**20, -signal.SIGXFSZ, "placeholder weights"), (2**30, 0, "weights of step 0")],
)
def test_a_rank_that_is_killed_while_it_saves_the_weights_leaves_a_capsule(file_limit, ending, weights):
    status, output = Process(with_large_weights, file_limit).wait()
    assert status == ending, output
    (capsule,) = Report.load("out").capsules
    _, output = debugkit("replay", Path("out", capsule))
    assert f"dataset index {BAD_SAMPLE}" in output
    assert weights in output


class PinnedBatches:
    """Makes each batch when it is asked for, and keeps none."""

    def __init__(self, padding):
        self.padding, (self.x, self.y) = padding, faulty_loader().dataset.tensors

    def __len__(self):
        return 20

    def __getitem__(self, index):
        rows = slice(8 * index, 8 * index + 8)
        return self.x[rows], self.y[rows], torch.zeros(self.padding)


def pin_until_failure(batch):
    """Bare Lightning frees a batch after its transfer. With a later one, it would abort by itself."""
    return [simulator().pinned(part) if sim_state().ops_until_error is None else part for part in batch]


class FailsAtNextTransfer(Model):
    def transfer_batch_to_device(self, batch, device, dataloader_idx):
        if device.type == "sim":
            simulator().synchronize()
        return [part.to(device) for part in batch]


def with_pinned_batches(padding):
    train = DataLoader(PinnedBatches(padding), batch_size=None, collate_fn=pin_until_failure)
    finding = failed(
        RuntimeError,
        FailsAtNextTransfer(_lock=threading.Lock(), step=two_fields),
        train,
        kit=replay_only(),
        **sim(lag=10**6),
    )
    print(finding.code, flush=True)
    if padding == 1:
        ctypes.pythonapi.Py_Exit(0)  # a forked process would leave without freeing anything


def two_fields(self, batch):
    return cross_entropy_step(self, batch[:2])


@pytest.mark.parametrize("padding", [1, 2**21], ids=["copied", "held"])
def test_no_pinned_batch_is_freed_after_an_assert(padding):
    status, output = Process(with_pinned_batches, padding).wait()
    assert status == 0, output
    assert "\nlabel-out-of-range" in output


class OnDevice:
    """A loader that delivers its batches on the device, as DALI does."""

    def __init__(self, source):
        self.source, self.delivered, self.most_alive = source, [], 0

    def __len__(self):
        return len(self.source)

    def __iter__(self):
        for x, y in self.source:
            self.most_alive = max(self.most_alive, sum(kept() is not None for kept in self.delivered))
            self.delivered.append(weakref.ref(x := x.to("sim:0")))
            yield [x, y.to("sim:0")]


@in_own_process
def test_batches_that_come_on_the_device_are_not_kept():
    trainer(**sim()).fit(Model(), bare := OnDevice(loader()))
    assert fit(Model(), watched := OnDevice(loader()), **sim()).findings == []
    assert watched.most_alive == bare.most_alive

    x, y = data()
    x[10] = torch.nan
    kit = DebugKit(nonfinite={"action": "skip"})
    assert fit(Model(), OnDevice(loader(x, y)), kit=kit, accumulate_grad_batches=4, **sim()).worst.batch_idx == 1
    assert fit(Model(), loader(), OnDevice(loader(x, y)), **sim()).worst.batch_idx == 1
    finding = failed(RuntimeError, Model(), OnDevice(faulty_loader()), kit=replay_only(), **sim())
    assert "already on the device" in str(finding)
