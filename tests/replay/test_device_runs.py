"""Memory, precision, compiled code and waits on the simulated device."""

import gc
import hashlib
import threading
import time
from itertools import pairwise

import lightning.pytorch as pl
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from lightning_debugkit import DebugKit
from lightning_debugkit.nonfinite.updates import NonFiniteUpdateMonitor
from lightning_debugkit.run import device, reductions
from tests.helpers import Model, alarms, cross_entropy_step, data, failed, fit, loader, mlp, stopped, trainer
from tests.nonfinite.cases import finite, poisoned
from tests.replay.on_sim import NEEDS_SIM, in_own_process, sim, sim_state, simulator
from tests.replay.scenarios import faulty_loader

pytestmark = NEEDS_SIM


def wide():
    return Model(net=nn.Sequential(nn.Linear(8, 300), nn.Linear(300, 300), nn.Linear(300, 4)))


def peak_of(build, train, *setting):
    """The most device memory that bare Lightning takes."""
    trainer(**sim(*setting)).fit(build(), train)
    gc.collect()
    return sim_state().peak


@in_own_process
def test_a_scalers_overflows_fit_into_the_memory_of_the_bare_run():
    scaler, train = {"init_scale": 2.0**46}, loader(*data(288))
    peak = peak_of(wide, train, "16-mixed", scaler)
    gc.disable()
    report = fit(wide(), train, **sim("16-mixed", scaler, memory_limit=1.05 * peak))
    assert [(finding.code, finding.count > 25) for finding in report.findings] == [("fp16-overflow", True)]


@in_own_process
def test_a_nan_stops_the_run_when_there_is_no_memory_for_a_rerun():
    class Full(Model):
        def on_before_optimizer_step(self, optimizer):
            if self.global_step == 5:
                sim_state().memory_limit = simulator().memory_allocated() + 2**15

    finding = stopped(model := Full(table=nn.Buffer(torch.zeros(2**17))), poisoned(), **sim())
    assert finding.samples == [42]
    assert "out of memory" in str(finding)
    assert finite(model)


@in_own_process
def test_tracing_an_early_nan_takes_less_than_another_step():
    def build():
        return Model(net=nn.Sequential(nn.Linear(8, 2**16), *(nn.Tanh() for _ in range(40)), nn.Linear(2**16, 4)))

    peak = peak_of(build, loader(*data(8)))
    finding = stopped(build(), poisoned(3, count=8), **sim(memory_limit=2 * peak))
    assert finding.source == "replay", finding


@in_own_process
def test_guarded_operations_in_an_activation_checkpoint():
    def inner(logits, y):
        p = logits.sigmoid()
        return F.binary_cross_entropy(p[:, 0], y / 3) + (torch.bernoulli(p) * p).mean() + torch.multinomial(p, 1).sum()

    model = Model(lambda self, batch: checkpoint(inner, self.net(batch[0]), batch[1], use_reentrant=False))
    assert fit(model, **sim()).findings == []


@in_own_process
def test_the_guard_is_back_after_compiled_code_in_a_probed_step():
    def step(self, batch):
        compiled(torch.ones(1))
        return F.binary_cross_entropy(self.net(batch[0]).sigmoid()[:, 0], batch[1] / 3)

    compiled = torch.compile(lambda x: x + 1, backend="eager")
    assert stopped(Model(step), poisoned(3), **sim()).samples == [3]
    assert sim_state().ops_until_error is None


@in_own_process
def test_a_guarded_nan_stops_the_run_when_the_nan_check_is_lost():
    def broken(*_):
        raise ValueError

    NonFiniteUpdateMonitor.before_update = broken
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("DEBUGKIT_RAISE_INTERNAL")
        model = Model(lambda self, batch: F.binary_cross_entropy(self.net(batch[0]).sigmoid()[:, 0], batch[1] / 3))
        assert stopped(model, poisoned(), **sim()).samples == [42]


@in_own_process
def test_outputs_that_the_next_call_overwrites():
    def step(self, batch):
        self.first_loss = getattr(self, "first_loss", loss := graphed(self, batch))
        return loss

    for options, every in (({}, 1), ({"accumulate_grad_batches": 2}, 1), ({}, 2)):
        graphed, kit = simulator().as_cuda_graph(cross_entropy_step), DebugKit(nonfinite={"every_n_steps": every})
        assert stopped(Model(step), poisoned(), loader(), kit=kit, **options, **sim()).samples == [42]


@in_own_process
def test_an_rnns_dropout_state_is_left_alone_while_the_scale_comes_down():
    model = Model(rnn=nn.LSTM(2, 2, 2, dropout=0.5).requires_grad_(False))
    report = fit(model, loader(*data(240)), **sim("16-mixed", {"init_scale": 2.0**50}))
    assert report.findings[0].count > 25
    assert sim_state().reseeded == 0


def launches_per_step(net, precision, *names):
    class Count(pl.Callback):
        def on_train_batch_start(self, trainer, module, batch, batch_idx):
            counts.append(sum(sim_state().launches[name] for name in names))

    counts = []
    trainer(Count(), DebugKit(), **sim(precision)).fit(Model(net=net), loader(*data(120)))
    return min(after - before for before, after in pairwise(counts))  # some steps also measure each layer


def deep():
    return nn.Sequential(*(nn.Linear(8, 8) for _ in range(20)))


@in_own_process
def test_the_read_takes_few_launches_in_true_half_precision():
    assert launches_per_step(deep(), "bf16-true", "stack", "cat") <= 3


@in_own_process
def test_a_read_keeps_the_order_and_the_range_of_its_numbers():
    sim()
    numbers = [(1.5, torch.bfloat16), (1e300, torch.float64), (3.0, torch.float32), (4.0, torch.bfloat16)]
    scalars = [torch.tensor(number, dtype=dtype).to("sim:0") for number, dtype in numbers]
    assert reductions.read([torch.tensor(7.0), *scalars]) == [7.0, 1.5, 1e300, 3.0, 4.0]
    assert sim_state().syncs == 1


@in_own_process
def test_a_device_like_mps_gets_few_norms_and_no_snapshot():
    class Reads(pl.Callback):
        def on_train_batch_start(self, trainer, module, batch, batch_idx):
            reads.append(sim_state().syncs)

    reads = []
    device.METAL.add("sim")
    trainer(DebugKit(checks=False, nonfinite=False), Reads(), **sim()).fit(Model(net=deep()), loader())
    assert reads[0] < len(list(deep().parameters()))
    assert stopped(Model(net=deep()), poisoned(), **sim()).samples == [42]

    error, kit = torch.AcceleratorError("index 4 is out of bounds"), DebugKit(checks=False)
    model = Model(net=mlp(), _lock=threading.Lock())
    finding = failed(RuntimeError, model, faulty_loader(), kit=kit, **sim(error=error, sticky=False, lag=10**6))
    assert finding.evidence["weights"] == "the weights at the failure"


@pytest.mark.parametrize(("busy", "expected"), [(False, []), (True, ["run-stalled"])])
@in_own_process
def test_a_hook_that_uses_the_cpu_is_stuck_only_if_it_waits_for_the_device(busy, expected):
    class Computing(Model):
        def on_train_epoch_end(self):
            hashlib.pbkdf2_hmac("sha256", b"", b"", int(1.2 * rate))  # one long call, as a spinning wait is

    started = time.process_time()
    hashlib.pbkdf2_hmac("sha256", b"", b"", 10**5)
    rate = 10**5 / (time.process_time() - started)
    time.process_time = time.monotonic  # however busy the machine is
    assert alarms(fit(Computing(), kit=DebugKit(environment={"stall_seconds": 0.5}), **sim(busy=busy))) == expected
