"""``debugkit check`` on unchanged scripts and on YAML files."""

import json
import os
import sys
import textwrap
from pathlib import Path

import pytest
import torch

from lightning_debugkit import Report
from lightning_debugkit.cli import main
from tests.helpers import ROOT, alarms
from tests.preflight.parts import listed
from tests.processes import Process, debugkit, fresh, write_script

PARTS = """
import os, signal, sys, time
import lightning.pytorch as pl, torch
from tests.helpers import Model, cross_entropy_step, mlp
from tests.preflight.parts import CE, Stream, features, training, validation

class Net(Model):
    def __init__(self, classes: int = 4):
        super().__init__(net=mlp(classes))

class Data(pl.LightningDataModule):
    def __init__(self, bad: bool = False):
        super().__init__()
        self.odd = {33: (features(0), 4), 150: OSError("truncated")} if bad else {}

    def train_dataloader(self):
        return training(self.odd, pin_memory=True)

    def val_dataloader(self):
        return validation(self.odd)
"""
ROWS = {"train: label-out-of-range": [33], "train: bad-sample": [150], "validate: label-out-of-range": [33]}


def checked(source, *arguments, options=()):
    """The exit status, the output and the report."""
    script = write_script(PARTS + textwrap.dedent(source))
    status, output = debugkit("check", "--steps=2", "--workers=1", "--report-dir=out", *options, script, *arguments)
    return status, output, Report.load(Path("out")) if Path("out").exists() else None


def test_a_clean_script_trains_and_saves_nothing():
    status, output, report = checked(
        """
        assert sys.argv[1:] == ["--steps", "9"]
        trainer = pl.Trainer(max_epochs=100, callbacks=[pl.callbacks.ModelCheckpoint("kept")])
        try:
            trainer.fit(Net(), Data())
        finally:
            open("after", "w")
        """,
        "--steps",
        "9",
    )
    assert (status, alarms(report), report.calls) == (0, [], {"check": 1}), output
    assert list(report.not_checked) == ["loggers", "hooks that end an epoch or the fit"]
    assert "no problems found\n" in output
    assert "train: all 200 samples (100%) were read" in output
    assert {path.name for path in Path().iterdir()} == {"train.py", "out"}
    assert Path("out/bad_samples.csv").read_text() == "loader,index,path,code,reason\n"


def test_the_script_before_fit_runs_as_in_training():
    status, output, _ = checked(
        """
        model, trainer = Net(), pl.Trainer(logger=False)
        model.validation_step = lambda *_: model.log("rows", 8.0)
        log = open("log", "w")
        print(trainer.validate(model, validation()), len(trainer.predict(model, validation())), file=log)
        model.on_train_batch_end = lambda *_: print("step", file=log, flush=True)
        trainer.fit(model, training())
        """
    )
    assert (status, Path("log").read_text()) == (0, "[{'rows': 8.0}] 8\n"), output


def test_a_try_of_the_model_before_the_trainer_is_not_the_training():
    status, output, report = checked(
        """
        optimizer = torch.optim.SGD((model := Net()).parameters())
        cross_entropy_step(model, next(iter(validation()))).backward()
        torch.save(model.state_dict(), "first.pt")
        model.on_fit_start = lambda: torch.load("first.pt")
        pl.Trainer().fit(model, Data(bad=True))
        """
    )
    assert (status, listed(report), "hook-failed" in alarms(report)) == (1, ROWS, False), output


@pytest.mark.skipif(torch.cuda.is_available(), reason="it needs a machine without a GPU")
def test_a_script_for_gpus_runs_on_the_cpu():
    status, output, report = checked(
        """
        torch.cuda.set_device(0)
        weights = torch.ones(4, device="cuda")
        step = lambda self, batch: CE(self.net(batch[0].cuda()), batch[1].to("cuda:0"), weight=weights)
        torch.save(mlp().state_dict(), "first.pt")
        model = Model(step).cuda()
        model.net.to(torch.device("cuda")).load_state_dict(torch.load("first.pt", map_location="cuda"))
        options = dict(accelerator="gpu", devices=[2, 3], num_nodes=2, strategy="ddp", precision="16-mixed")
        pl.Trainer(max_epochs=9, **options).fit(model, Data(bad=True))
        """
    )
    assert (status, listed(report)) == (1, ROWS), output
    assert "lacks its accelerator" in report.not_checked["the script's own devices"]


def test_lightning_cli():
    Path("fit.yaml").write_text("data:\n  bad: true\ntrainer:\n  max_epochs: 3\n")
    source = "from lightning.pytorch.cli import LightningCLI\nLightningCLI(Net, Data)"
    status, output, report = checked(source, "fit", "--config", "fit.yaml")
    assert (status, listed(report)) == (1, ROWS), output
    assert not Path("lightning_logs").exists()


@pytest.mark.skipif(sys.version_info >= (3, 14), reason="argparse refuses the arguments of Hydra 1.3")
def test_hydra_with_two_ranks():
    Path("fit.yaml").write_text("bad: false\ntrainer: {_target_: lightning.pytorch.Trainer, max_epochs: 3}\n")
    status, output, report = checked(
        """
        import hydra

        class Noting(Data):
            def val_dataloader(self):
                def make(index):
                    print(index, file=open(f"read-by-{os.environ['LOCAL_RANK']}", "a"))
                    return features(index), index % 4

                return validation(self.odd | {100: lambda: os._exit(9)}, 201, make)

        @hydra.main(".", "fit", None)
        def main(config):
            hydra.utils.instantiate(config.trainer, accelerator="cpu", devices=2).fit(Net(), Noting(config.bad))

        main()
        """,
        "bad=true",
    )
    assert (status, listed(report)) == (1, ROWS | {"validate: bad-sample": [150], "validate: worker-died": [100]})
    assert output.count("validate: all 201 samples (100%) were read") == 1, output
    assert "the script's own devices" not in report.not_checked
    assert {int(index) % 2 for index in Path("read-by-1").read_text().split()} == {1}


@pytest.mark.parametrize("option", ["--fail-on=warning", "--config=ci.yaml"])
def test_a_warning_fails_when_asked(option):
    Path("ci.yaml").write_text("strict: true")
    source = "pl.Trainer().fit(Model(lambda self, b: CE(self.net(b[0]).softmax(1), b[1])), training(count=16))"
    status, output, report = checked(source, options=[option])
    assert (status, alarms(report)) == (1, ["wrong-activation"]), output


def into_a_file(*arguments):
    os.dup2(os.open("out.json", os.O_WRONLY | os.O_CREAT), 1)
    sys.exit(main(list(arguments)))


def test_the_commands_options_win_and_json_stands_alone():
    Path("ci.yaml").write_text("workers:\n  on_bad_sample: skip\n")
    source = """
        from lightning_debugkit import DebugKit
        print("starting")
        kit = DebugKit(ignore=["wrong-activation"], workers={"on_bad_sample": "raise"})
        model = Model(lambda self, batch: CE(self.net(batch[0]).softmax(1), batch[1]))
        pl.Trainer(callbacks=[kit]).fit(model, training({3: OSError(), 150: OSError()}))
        """
    options = "--config=ci.yaml", "--fail-on=warning", "--format=json", "--steps=2"
    status, output = Process(into_a_file, "check", *options, write_script(PARTS + textwrap.dedent(source))).wait()
    report = json.loads(Path("out.json").read_text())
    assert (status, [item["code"] for item in report["findings"]]) == (0, ["bad-sample"]), output
    assert (output.count("warning[bad-sample]"), "Checking train" in output) == (1, False)


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("import a_missing_package", "has failed before any call of Trainer.fit"),
        ("pl.Trainer().test(Net(), validation())", "has ended before any call of Trainer.fit"),
        ("pl.Trainer(accelerator='gup')", "invalid accelerator name"),
    ],
)
def test_a_script_that_cannot_be_checked(source, words):
    status, output, _ = checked(source)
    assert (status, words in output) == (2, True), output


@pytest.mark.parametrize(("name", "bad", "expected"), [("SIGINT", False, 2), ("SIGTERM", True, 1)])
def test_an_interruption_keeps_what_was_found(name, bad, expected):
    status, output, report = checked(
        f"""
        from lightning_debugkit.preflight import worker

        worker.FINISH_SECONDS = 0.1
        main = os.getpid()
        odd = {{500: lambda: (os.kill(main, signal.{name}), time.sleep(60))}}
        odd |= {{150: (features(0), 4)}} if {bad} else {{}}
        pl.Trainer().fit(Net(), torch.utils.data.DataLoader(Stream(odd, None), 8))
        """
    )
    assert (status, report.status) == (expected, "interrupted"), output
    assert listed(report) == ({"train: label-out-of-range": [150]} if bad else {})
    assert "samples of an unknown number were read: it was interrupted" in output


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["missing.py"], "there is no script missing.py"),
        (["missing.yaml"], "there is no file missing.yaml"),
        (["--max-samples=many", "train.py"], "--max-samples"),
        (["--memory=24", "train.py"], "--memory: expected a size with its unit"),
        (["--config=missing.yaml", "train.py"], "missing.yaml"),
        (["kit.yaml", "train.py"], "debugkit check --config FILE SCRIPT"),
    ],
)
def test_wrong_arguments(arguments, words, capsys):
    Path("train.py").touch()
    Path("kit.yaml").touch()
    assert main(["check", *arguments]) == 2
    assert words in capsys.readouterr().err


def test_the_script_is_the_first_to_import_torch():
    _, output = fresh("-m", "lightning_debugkit", "check", write_script("import sys; print('torch' in sys.modules)"))
    assert "False" in output.splitlines(), output


def test_the_shipped_configurations_are_valid(capsys):
    files = sorted(map(str, (ROOT / "configs").glob("*.yaml")))
    assert main(["check", *files]) == 0
    assert capsys.readouterr().out.splitlines() == [f"{file}: valid" for file in files]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (
            "workers:\r\n  on_bad_sample: skp\r\n",
            "workers.on_bad_sample: 'skp' is not a valid value; did you mean 'skip'",
        ),
        ("trainer:\n  max_epochs: 3\n", "it has no DebugKit callback"),
        ("workers:\n\tmax_bad_samples: 5\n", "line 2"),
        (
            "trainer:\n  callbacks:\n  - class_path: lightning_debugkit.DebugKit\n    init_args: {stict: true}\n",
            "trainer.callbacks.0.stict",
        ),
        ("kit:\n  _target_: lightning_debugkit.WorkerTuner\n  max_bad_samples: -1\n", "max_bad_samples"),
    ],
)
def test_a_mistake_in_a_configuration(text, words, capsys):
    Path("kit.yml").write_bytes(text.encode("utf-16"))
    assert main(["check", "kit.yml"]) == 1
    assert words in capsys.readouterr().err


def test_other_peoples_parts_of_a_configuration_are_left_alone():
    model = "".join(f"{' ' * depth}init_args:\n" for depth in range(12)) + " " * 12 + "shape: !!python/tuple [1, 2]\n"
    kit = "kit:\n  _target_: lightning_debugkit.DebugKit\n  report_dir: ${paths.out}\n"
    Path("all.yaml").write_text(model + kit)
    assert main(["check", "all.yaml"]) == 0


def test_it_says_that_it_has_checked_the_tuners_trial():
    _, output, report = checked("pl.tuner.Tuner(pl.Trainer()).lr_find(Net(), datamodule=Data())")
    assert "the fit after the Tuner's trial" in report.not_checked, output
