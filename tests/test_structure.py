"""The rules of the layout that docs/architecture.md states."""

import ast
import graphlib
import inspect
import re
from contextlib import nullcontext
from dataclasses import asdict

import lightning.pytorch as pl
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader
from torchmetrics import MeanMetric, Metric

import lightning_debugkit
from docs.pages import patch_section, patch_table
from lightning_debugkit import Code, DebugKit, Finding, patches, watch
from lightning_debugkit.loaders.events import LoaderMonitor
from lightning_debugkit.method_patch import MethodPatch
from lightning_debugkit.run import monitors
from lightning_debugkit.run.events import Monitor
from tests.helpers import ROOT, Model, cross_entropy_step, loader, trainer
from tests.test_contract import CALLBACKS

PACKAGE = ROOT / "lightning_debugkit"
TREES = {path.relative_to(PACKAGE): ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py")}
MODULES = {".".join(path.with_suffix("").parts).removesuffix(".__init__"): tree for path, tree in TREES.items()}
FEATURES = ["labels", "nonfinite", "learning", "loaders", "environment"]
LAYERS = [["report"], ["run"], ["probe"], ["rerun"], ["errors"], FEATURES, ["replay"], ["preflight"], ["adapters"]]
LEVELS = {folder: level for level, folders in enumerate([*LAYERS, ["autoload"], ["cli"]], 1) for folder in folders}


def files_with(test):
    return sorted(str(path) for path, tree in TREES.items() if any(map(test, ast.walk(tree))))


def imported(node):
    if isinstance(node, ast.ImportFrom):
        return [f"{node.module}.{item.name}" for item in node.names]
    return [item.name for item in node.names] if isinstance(node, ast.Import) else []


def own_imports(module):
    """Those that run. An import for an annotation does not."""
    tree = MODULES[module]
    unrun = {item for node in tree.body if isinstance(node, ast.If) for item in node.body}
    for name in (name for node in ast.walk(tree) if node not in unrun for name in imported(node)):
        if name.startswith("lightning_debugkit."):
            name = name.removeprefix("lightning_debugkit.")
            target = name if name in MODULES else name.rpartition(".")[0]
            # A report renders itself in a notebook, and imports its renderer only then.
            if target in MODULES and (module, target) != ("report.model", "report.html"):
                yield target


def test_only_the_adapters_import_lightning_or_transformers():
    packages = ("lightning", "pytorch_lightning", "lightning_fabric", "transformers", "accelerate")
    files = files_with(lambda node: any(name.partition(".")[0] in packages for name in imported(node)))
    assert {file.partition("/")[0] for file in files} == {"adapters"}


def test_imports_point_down():
    upward = []
    for module in MODULES.keys() - {"__init__", "__main__"}:
        own = module.partition(".")[0]
        for target in own_imports(module):
            other = target.partition(".")[0]
            if other != own and LEVELS.get(other, -1) >= LEVELS.get(own, 0):
                upward.append((module, target))
    assert upward == []


def test_no_import_circle():
    graph = {module: set(own_imports(module)) - {module} for module in MODULES.keys() - {"__init__"}}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) > 20


def test_one_file_raises_for_a_finding_and_sets_a_severity():
    def raises(node):
        return isinstance(node, ast.Raise) and re.search("DebugKitError|error_like", ast.unparse(node))

    def grades(node):
        assigns = isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and node.attr == "severity"
        replaces = isinstance(node, ast.Call) and ast.unparse(node.func) == "replace"
        return assigns or (replaces and any(keyword.arg == "severity" for keyword in node.keywords))

    assert files_with(raises) == ["severity.py"]
    assert files_with(grades) == ["severity.py"]


def test_a_built_in_finding_comes_from_a_declared_code():
    def names_a_code_by_text(node):
        if not isinstance(node, ast.Call) or not node.args:
            return isinstance(node, ast.Call) and ast.unparse(node.func) == "Finding"
        return ast.unparse(node.func) == "call.finding" and isinstance(node.args[0], ast.Constant)

    assert files_with(names_a_code_by_text) == ["codes.py"]


def test_each_patch_comes_from_the_table_and_the_manual_has_that_table():
    assert files_with(lambda node: isinstance(node, ast.Call) and ast.unparse(node.func) == "MethodPatch") == [
        "patches.py"
    ]
    assert (ROOT / "docs/patches.md").read_text().split("\n\n", 2)[2] == patch_table() + "\n", "run `make docs`"


@pytest.mark.parametrize("plain", [False, True])
def test_all_that_differs_within_a_probed_step_is_in_the_table(plain):
    def attributes():
        objects = [run, run.strategy, run.precision_plugin, train, *model.modules()]
        modules = [torch, torch._C._nn, torch.overrides, torch._dynamo.eval_frame]
        owners = [*objects, *modules, DataLoader, Metric, nn.Module, nn.Sequential, torch.Tensor]
        return {(id(owner), name): item for owner in owners for name, item in vars(owner).items() if callable(item)}

    def step(self, batch):
        during.append(attributes())
        return cross_entropy_step(self, batch)

    model, train, during = Model(step, mean=MeanMetric()), loader(), []
    run = trainer(DebugKit(nonfinite={"action": "skip"}), max_steps=1)
    before = attributes()
    with watch(model.net) if plain else nullcontext():
        step(model, next(iter(train))) if plain else run.fit(model, train)
    changed = {key[1]: item for key, item in during[0].items() if before.get(key) is not item}
    ours = {name for name, item in changed.items() if "lightning_debugkit" in str(getattr(item, "__module__", ""))}
    assert {"__iter__", "backward" if plain else "_after_closure"} <= ours
    assert ours <= {name for patch in patches.TABLE for name in patch.names.split()}
    assert not any(isinstance(item, MethodPatch) for item in attributes().values())


@pytest.mark.parametrize("plain", [False, True])
def test_a_healthy_run_installs_at_most_15_patches(plain, monkeypatch):
    def existing(patch, *arguments):
        installed.add(patch)
        return original(patch, *arguments)

    installed, original = set(), patches.Patch.existing
    monkeypatch.setattr(patches.Patch, "existing", existing)
    model = Model(mean=MeanMetric())
    if plain:
        with watch(model.net, optimizer := model.configure_optimizers()):
            for batch in loader():
                optimizer.zero_grad()
                cross_entropy_step(model, batch).backward()
                optimizer.step()
    else:
        trainer(DebugKit()).fit(model, loader(), loader())
    assert 8 <= len(installed) <= 15
    assert set(map(patch_section, installed)) <= {"In a training run", "In a loop under `watch`"}


def test_a_monitor_overrides_only_events_that_exist():
    """A misspelt event would never be called."""
    for kind in monitors.built_in():
        methods = {name for name, item in vars(kind).items() if inspect.isfunction(item)}
        assert {name for name in methods if re.match("on_|before_|after_|around_", name)} <= {*dir(LoaderMonitor)}, kind


@pytest.mark.parametrize("kind", [kind for kind in CALLBACKS if kind is not DebugKit])
def test_a_callback_alone_has_the_defaults_of_its_section(kind):
    assert asdict(kind().config) == asdict(getattr(lightning_debugkit.DebugKit().config, kind.section))
    assert issubclass(kind, pl.Callback)


def test_the_reporter_changes_no_finding_that_it_is_given(monkeypatch):
    class Emitting(Monitor):
        title = "mine"
        section = "checks"

        def on_batch_start(self, step):
            self.reporter.emit(finding, step)

    finding = Code("a-shared-finding").finding("m", "f", rows=[1])
    original = Finding.from_dict(finding.to_dict())
    monkeypatch.setattr(monitors, "built_in", lambda: [Emitting])
    trainer(kit := DebugKit()).fit(Model(), loader())
    assert finding == original
    assert kit.report.worst.count == 8
    assert kit.report.worst.samples == [1]
