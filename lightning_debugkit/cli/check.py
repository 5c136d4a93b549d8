"""``debugkit check``."""

from __future__ import annotations

import os
import shutil
import sys
import tempfile
import traceback
from argparse import Namespace
from contextlib import suppress
from pathlib import Path
from typing import NoReturn, TextIO

from lightning_debugkit.adapters.check_script import ScriptCheck
from lightning_debugkit.cli import BAD_INPUT, CommandError
from lightning_debugkit.cli.run import accept_script, run_script
from lightning_debugkit.config import CheckLimits
from lightning_debugkit.findings import first_line, one_line
from lightning_debugkit.options import ConfigError
from lightning_debugkit.preflight import summary
from lightning_debugkit.preflight.request import Request, parse_size
from lightning_debugkit.report.model import Report, RunError

_LIMITS = ("steps", "max_samples", "max_seconds", "workers")
_POOLS = {"concurrent.futures.process", "joblib.externals.loky.process_executor"}
"""Their idle workers would outlive the command, and keep its output open."""


def main(arguments: Namespace) -> int:
    if _is_yaml(arguments.script):
        return _check_files([arguments.script, *arguments.arguments])
    return _Command(arguments).run()


class _Command:
    """The check of one script."""

    def __init__(self, arguments: Namespace) -> None:
        self._arguments = arguments
        self._script = accept_script(arguments)
        try:  # now, so that a typing error does not wait for the script's start
            limits = CheckLimits(**{name: getattr(arguments, name) for name in _LIMITS})
            memory = parse_size(arguments.memory)
        except ConfigError as error:
            raise CommandError(f"{_flag(error.key)}: {error.problem}") from None
        arguments.report_dir = arguments.report_dir and os.path.abspath(arguments.report_dir)  # the script may move
        given = {name: getattr(arguments, name) for name in (*_LIMITS, "memory", "fail_on", "report_dir")}
        flags = [f"{_flag(name)}={value}" for name, value in given.items() if value is not None]
        argv = [str(Path(__file__).parents[1] / "__main__.py"), "check", *flags, self._script, *arguments.arguments]
        self._scratch = tempfile.mkdtemp(prefix="debugkit-")
        request = Request(limits, memory, arguments.report_dir, summary.has_audience(), self._scratch)
        self._check = ScriptCheck(request, argv, self._finish)
        self._json_output = _reserve_stdout() if arguments.format == "json" else None

    def run(self) -> int:
        try:
            failed = bool(run_script(self._script, self._arguments.arguments, self._check))
        except SystemExit as stop:
            if isinstance(stop.code, str):
                print(stop.code, file=sys.stderr)
            failed = bool(stop.code)
        except KeyboardInterrupt:
            failed = True
        finally:
            if guard := sys.modules.get("lightning_debugkit.preflight.guard"):
                guard.GUARD.stop()
            shutil.rmtree(self._scratch, ignore_errors=True)
        how = "failed" if failed else "ended"
        what = "any call of Trainer.fit or any training step of an nn.Module"
        return self._give_up(f"{self._arguments.script} has {how} before {what}, so nothing was checked")

    def _finish(self, outcome: Report | BaseException) -> NoReturn:
        """End the process here and now. The script's ``finally`` may save the model, and its ``except`` train again."""
        from lightning_debugkit.preflight.guard import GUARD

        status = 0  # on other ranks: a launcher kills all when one fails, also the first while it writes the report
        with GUARD.lifted():  # the script may log to a file
            if self._check.is_first_rank:
                status = self._show(outcome)
        GUARD.finish_files()
        for name in _POOLS.intersection(sys.modules):
            sys.modules[name]._python_exit()
        shutil.rmtree(self._scratch, ignore_errors=True)
        with suppress(OSError, ValueError):
            sys.stdout.flush()
            sys.stderr.flush()
        os._exit(status)

    def _show(self, outcome: Report | BaseException) -> int:
        """Returns the exit status."""
        if isinstance(outcome, Report):
            is_complete = summary.is_complete(outcome, needs_memory=bool(self._arguments.memory))
            summary.log(outcome, is_complete=is_complete)
            self._write_json(outcome)
            if summary.fails(outcome, self._arguments.fail_on):
                return 1
            return 0 if is_complete else BAD_INPUT
        if not isinstance(outcome, ConfigError):
            traceback.print_exception(outcome)
        return self._give_up(f"the check has ended with {first_line(outcome)}")

    def _give_up(self, message: str) -> int:
        print(one_line(f"debugkit: {message}"), file=sys.stderr)
        self._write_json(Report(status="failed", error=RunError(message=message)))
        return BAD_INPUT

    def _write_json(self, report: Report) -> None:
        if self._json_output is not None:
            with suppress(BrokenPipeError), self._json_output as file:
                print(report.to_json(), file=file)


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _reserve_stdout() -> TextIO:
    """Send all that the script and its processes print to stderr. Returns the real stdout."""
    sys.stdout.flush()
    real = os.dup(1)
    os.dup2(2, 1)
    return open(real, "w", encoding="utf-8")  # the guard would point a bare descriptor at a copy for good


def _is_yaml(name: str) -> bool:
    return name.lower().endswith((".yaml", ".yml"))


def _check_files(names: list[str]) -> int:
    from lightning_debugkit.config_file import read_any_config

    status = 0
    for name in names:
        if not _is_yaml(name):
            raise CommandError(f"{name} is no YAML file. Options go first: debugkit check --config FILE SCRIPT")
        if not os.access(os.path.expanduser(name), os.R_OK) or os.path.isdir(name):
            raise CommandError(f"there is no file {name} that can be read")
        try:
            read_any_config(name)
        except ConfigError as error:
            print(one_line(f"error: {error}"), file=sys.stderr)
            status = 1
        else:
            print(one_line(f"{name}: valid"))
    return status
