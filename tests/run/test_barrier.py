"""A bug in DebugKit, or a private name that is gone, costs one check and never the run."""

import json
import signal
import time
from contextlib import nullcontext
from functools import cache
from pathlib import Path
from pkgutil import resolve_name
from types import SimpleNamespace

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.plugins import Precision
from torch.utils.data import DataLoader

from lightning_debugkit import DebugKit, DebugKitError, patches, watch
from lightning_debugkit.labels.monitor import BatchMonitor
from lightning_debugkit.loaders import torch_private as dataloader
from lightning_debugkit.missing_names import MissingName, private
from lightning_debugkit.run import monitors
from lightning_debugkit.run.dispatcher import is_event
from lightning_debugkit.run.events import Events, Monitor
from tests.adapters.test_watch import simple, trained
from tests.helpers import Model, alarms, data, fit, loader, same_state, stopped, trainer
from tests.loaders.datasets import Recording
from tests.loaders.items import Items, Stream
from tests.nonfinite.cases import binary, division, finite, poisoned, with_switch


@pytest.fixture(autouse=True)
def _as_for_users(monkeypatch):
    monkeypatch.delenv("DEBUGKIT_RAISE_INTERNAL")


def bug(*_, **__):
    raise ZeroDivisionError("a bug in DebugKit")


def healthy():
    return Model(), loader(shuffle=True), loader()


def with_workers(hook=None, **options):
    """Forked, since only such a worker has the bug that a test has planted."""
    return Recording(), DataLoader(
        Items(16, hook=hook), 4, shuffle=True, num_workers=1, multiprocessing_context="fork", **options
    )


def slow_worker():
    return with_workers(lambda _, index: time.sleep(0.3 * (index == 5)))


SCENARIOS = {
    "before_workers": with_workers,
    "on_waiting": slow_worker,
    "on_tick": slow_worker,
    "on_workers_failed": lambda: with_workers(lambda *_: time.sleep(0.3), timeout=0.05),
    "on_batch_failed": lambda: (Recording(), DataLoader(Items(hook=lambda _, index: {0: None}[index // 9]), 4)),
    "on_fatal": lambda: (Model(), poisoned()),
    **dict.fromkeys(["on_step_error", "on_failure", "explain"], lambda: (Model(lambda *_: {}["mine"]), loader())),
}
EVENTS = [*filter(is_event, vars(Events)), "on_pass_start", "before_workers", "on_waiting", "on_batch_failed"]


def result(build, *callbacks):
    """The trained model, and the type of the error that ended its run."""
    pl.seed_everything(0, verbose=False)
    model, *loaders = build()
    try:
        trainer(*callbacks).fit(model, *loaders)
    except Exception as error:
        return model, type(error)
    return model, None


without_kit = cache(result)


def assert_unharmed(build, log):
    kit = DebugKit(environment={"stall_seconds": 1}, ignore=["run-stalled"])
    model, error = result(build, kit)
    # A NaN is stopped, also if something else breaks.
    bare, expected = (model, DebugKitError) if build is SCENARIOS["on_fatal"] else without_kit(build)
    assert error is expected
    assert same_state(model, bare)
    assert finite(model)
    # A broken probe costs each of the checks that use one.
    assert {"a bug in DebugKit" in item.message for item in kit.report.findings if item.code == "internal-error"} == {
        True
    }
    assert any("a bug in DebugKit" in line for line in log[:-1])
    assert "not all was checked" in log[-1]
    assert "no problems found" not in log[-1]
    return kit.report


@pytest.mark.parametrize("event", EVENTS)
def test_a_new_monitor_that_raises_in_each_event(event, monkeypatch, log):
    broken = type("Broken", (Monitor,), {"title": "the broken check", "section": "checks", event: bug})
    kinds = [broken, *monitors.built_in()]
    monkeypatch.setattr(monitors, "built_in", lambda: kinds)
    report = assert_unharmed(SCENARIOS.get(event, healthy), log)
    assert "the broken check" in report.not_checked
    assert "devices and environment" in report.checked


@pytest.mark.parametrize("event", ["__init__", "on_batch_start", "on_pass_start", "summarize"])
def test_each_built_in_monitor_that_raises(event, monkeypatch):
    for kind in monitors.built_in():
        monkeypatch.setattr(kind, event, bug, raising=False)
    model, error = result(healthy, kit := DebugKit())
    assert error is None
    assert same_state(model, without_kit(healthy)[0])
    assert len(kit.report.findings) >= 9


def break_it(name, monkeypatch):
    owner, _, attribute = name.replace(":", ".", name.count(".", name.index(":")) == 0).rpartition(".")
    monkeypatch.setattr(resolve_name(f"lightning_debugkit.{owner}"), attribute, bug)


@pytest.mark.parametrize(
    ("name", "build"),
    [
        ("loaders.tracked:TrackedLoaders.adopt", healthy),
        ("loaders.tracked:TrackedLoaders.claim", healthy),
        ("loaders.tracked:TrackedLoaders.close", healthy),
        ("loaders.fetcher:Fetcher._blame", SCENARIOS["on_batch_failed"]),
        ("loaders.fetcher:load_clock", with_workers),
        (
            "loaders.inspection:checksums",
            lambda: (Recording(), DataLoader(Stream(), 8, num_workers=1, multiprocessing_context="fork")),
        ),
        ("loaders.worker:Worker._start_watching", with_workers),
        ("run.steps:History.keep", healthy),
        ("run.rng:StepStates.get", healthy),
        ("run.reporter:attach_samples", SCENARIOS["on_fatal"]),
        ("probe.lineage:Lineage.record", healthy),
        ("report.store:write_rank", healthy),
        ("nonfinite.actions:Actions.save_last_good", SCENARIOS["on_fatal"]),
    ],
)
def test_a_bug_in_the_data_path_the_workers_the_probe_or_the_report(name, build, monkeypatch, log):
    break_it(name, monkeypatch)
    assert_unharmed(build, log)


@pytest.mark.parametrize("name", ["Steps.deliver", "Steps.before_call", "Steps.before_backward", "Steps.before_update"])
def test_a_bug_in_following_a_plain_loop(name, monkeypatch, log):
    bare, _, _ = trained(simple, lambda *_: nullcontext())
    break_it(f"adapters.plain.steps:{name}", monkeypatch)
    model, _, kit = trained(simple, watch)
    assert same_state(model, bare)
    assert "following the loop" in kit.report.not_checked
    assert "not all was checked" in log[-1]


def test_report_json_tells_of_a_bug_in_the_page(monkeypatch):
    break_it("report.plots:line_plot", monkeypatch)
    fit(Model(), kit=DebugKit(report_dir="out"))
    stored = json.loads(Path("out/report.json").read_text())
    assert stored["status"] == "finished"
    assert "writing the report" in stored["not_checked"]


def test_a_bug_before_there_is_a_report_turns_debugkit_off_in_one_line(monkeypatch, log):
    break_it("report.store:new_run_id", monkeypatch)
    assert same_state(result(healthy, DebugKit())[0], without_kit(healthy)[0])
    assert len(log) == 1
    assert log[0].startswith("DebugKit is off for this run")


@pytest.mark.parametrize("name", ["rerun.tracer:Tracer._keep", "rerun.isolation:StateCopier._copy_tensor"])
def test_a_nan_is_stopped_or_skipped_although_its_diagnosis_fails(name, monkeypatch):
    break_it(name, monkeypatch)
    assert stopped(model := Model(division), with_switch()).code == "nonfinite-forward"
    assert finite(model)
    report = fit(model := Model(division), with_switch(), kit=DebugKit(nonfinite={"action": "skip"}))
    assert report.worst.evidence["skipped_steps"] == 1
    assert finite(model)


def test_the_float_guard_hides_no_nan_when_the_check_that_reads_it_is_lost(monkeypatch):
    break_it("nonfinite.updates:NonFiniteUpdateMonitor._read", monkeypatch)
    assert stopped(Model(binary), with_switch(), kit=DebugKit(nonfinite={"action": "skip"})).step == 5


def renamed(owner, name, callers, monkeypatch):
    """As a new release might: the method gets another name, which its callers use."""
    monkeypatch.setattr(owner, f"{name}_now", getattr(owner, name), raising=False)
    monkeypatch.delattr(owner, name)
    for caller in callers:
        names = tuple(f"{name}_now" if item == name else item for item in caller.__code__.co_names)
        monkeypatch.setattr(caller, "__code__", caller.__code__.replace(co_names=names))


@pytest.mark.parametrize(
    ("owner", "name", "callers", "lost"),
    [
        (pl.Trainer, "_run_stage", [pl.Trainer._run], "seeing a failure first"),
        (Precision, "_after_closure", [Precision._wrap_closure], "NaN and Inf"),
        (DataLoader, "_get_iterator", [DataLoader.__iter__], "following the loaders"),
    ],
)
def test_a_private_name_that_is_gone(owner, name, callers, lost, monkeypatch):
    bare, _ = without_kit(healthy)
    monkeypatch.setenv("DEBUGKIT_RAISE_INTERNAL", "1")
    renamed(owner, name, callers, monkeypatch)
    dataloader.require_names.cache_clear()
    model, error = result(healthy, kit := DebugKit())
    dataloader.require_names.cache_clear()
    assert error is None
    assert same_state(model, bare)
    assert lost in kit.report.not_checked
    assert {name in item.message for item in kit.report.findings if item.code == "internal-error"} == {True}


def test_without_the_hook_into_compiled_code_there_is_no_probe_and_all_else_works(monkeypatch):
    monkeypatch.setattr(patches, "COMPILED_CODE", SimpleNamespace(install=private("torch._dynamo.eval_frame:_gone")))
    assert stopped(Model(), poisoned(), kit=(kit := DebugKit())).step == 5
    assert "labels, targets and indices" in kit.report.not_checked


def test_a_failure_is_explained_without_the_patch_that_sees_it_first(monkeypatch):
    renamed(pl.Trainer, "_run_stage", [pl.Trainer._run], monkeypatch)
    x, y = data()
    assert stopped(Model(), loader(x, y + 1)).code == "label-out-of-range"


def test_a_name_that_is_gone_at_import_fails_only_when_it_is_used():
    gone = private("torch.overrides:_no_such_function")
    assert not isinstance(1, gone)
    with pytest.raises(MissingName, match=r"torch\.overrides\._no_such_function"):
        type("Subclass", (gone,), {})()


@pytest.mark.parametrize(("stage", "at"), [("fit", 2), ("fit", 7), ("validate", 7), ("test", 2), ("predict", 7)])
def test_strict_stops_for_what_the_watchdog_finds_in_every_stage_and_in_the_last_batch(stage, at):
    def step(self, batch):
        calls.append(1)
        while len(calls) == at + 1 and "run-stalled" not in alarms(kit.report):
            time.sleep(0.01)
        return self.net(batch[0]).mean()

    calls, kit = [], DebugKit(environment={"stall_seconds": 0.1}, strict=True)
    with pytest.raises(DebugKitError, match="run-stalled"):
        getattr(trainer(kit), stage)(Model(step), loader())
    assert len(calls) <= at + 1


def test_an_exception_from_the_users_signal_handler_is_not_taken_for_a_bug(monkeypatch):
    def time_is_up(*_):
        raise TimeoutError

    monkeypatch.setattr(BatchMonitor, "on_batch_start", lambda *_: signal.raise_signal(signal.SIGUSR1))
    previous = signal.signal(signal.SIGUSR1, time_is_up)
    try:
        assert result(healthy, DebugKit())[1] is TimeoutError
    finally:
        signal.signal(signal.SIGUSR1, previous)


@pytest.mark.parametrize("odd", [lambda x: x.to(torch.float8_e4m3fn), torch.Tensor.to_mkldnn, torch.Tensor.to_sparse])
def test_an_odd_buffer_does_not_cost_the_check_of_the_gradients(odd):
    def step(self, batch):
        self.table = odd(torch.ones(2, 2))
        return division(self, batch)

    model = Model(step)
    model.register_buffer("table", torch.ones(2, 2))
    assert stopped(model, with_switch()).step == 5
