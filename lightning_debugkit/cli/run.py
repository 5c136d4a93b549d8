"""``debugkit run``."""

from __future__ import annotations

import os
import runpy
import secrets
import sys
import tempfile
from argparse import Namespace
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from types import ModuleType

from lightning_debugkit.cli import CommandError
from lightning_debugkit.environment_options import VARIABLE, WATCHED_VARIABLE, config_path
from lightning_debugkit.findings import one_line
from lightning_debugkit.import_hook import when_imported
from lightning_debugkit.options import ConfigError, as_switch


def main(arguments: Namespace) -> int:
    script = accept_script(arguments)
    if as_switch(os.environ.get(VARIABLE) or "0") is False:
        os.environ[VARIABLE] = "1"
    config = config_path()
    config = config and os.path.abspath(os.path.expanduser(config))  # the script may change its directory
    marker = os.path.join(tempfile.gettempdir(), f"debugkit-watched-{secrets.token_hex(12)}")
    os.environ[WATCHED_VARIABLE] = marker
    try:
        status = run_script(script, arguments.arguments, _watching_any_loop())
    except SystemExit as stop:
        if stop.code:
            raise
        status = 0
    finally:
        runs = []
        with suppress(OSError):
            runs = Path(marker).read_text().split()
            os.remove(marker)
    if status == 0 and not runs:
        _say_that_nothing_was_watched(arguments.script, config)
    if status == 0 and "failed" in runs and _is_strict(config):
        print("debugkit: the script has gone on after a run that failed, which fails under strict", file=sys.stderr)
        return 1
    return status


def accept_script(arguments: Namespace) -> str:
    """Returns the script's path, and has ``--config`` take effect in it."""
    if not os.path.isfile(arguments.script):
        raise CommandError(f"there is no script {arguments.script}")
    if arguments.config:
        # The file is read later. Reading it now would import torch before the script has set up.
        if not os.path.isfile(arguments.config):
            raise CommandError(ConfigError("cannot be read: there is no such file", file=arguments.config))
        os.environ[VARIABLE] = os.path.abspath(arguments.config)
    return os.path.abspath(arguments.script)


def _is_strict(config: str | None) -> bool:
    from lightning_debugkit.config_file import read_config

    try:
        return config is not None and read_config(config).strict
    except ConfigError as error:
        raise CommandError(error) from None


def _say_that_nothing_was_watched(script: str, config: str | None) -> None:
    """Under ``strict`` that is a failure, since a gate must not pass what it has not seen."""
    problem = f"nothing was watched: {script} ran no batch through a Trainer or a model that an optimizer updates"
    if _is_strict(config):
        raise CommandError(f"{problem}, which fails under strict")
    print(one_line(f"debugkit: {problem}"), file=sys.stderr)


@contextmanager
def _watching_any_loop() -> Iterator[None]:
    """A Lightning Trainer gets its callback through the variable. Other loops are watched once torch is imported."""

    def begin(_: ModuleType) -> None:
        from lightning_debugkit.adapters.watch import watch

        kit = watch()
        kit.automatic = True
        stack.enter_context(kit)

    with ExitStack() as stack, when_imported("torch", begin):
        yield


def run_script(script: str, arguments: list[str], around: AbstractContextManager[object]) -> int:
    sys.argv = [script, *arguments]
    sys.path[0] = os.path.dirname(script)
    try:
        with around:
            runpy.run_path(script, run_name="__main__")
    except Exception as error:
        if isinstance(error, ConfigError) and error.file and error.file == os.environ.get(VARIABLE):
            raise CommandError(error) from None
        _show(error, script)
        return 1
    return 0


def _show(error: Exception, script: str) -> None:
    """Print the traceback as Python would, with a diagnosis if no Trainer has added one."""
    traceback = error.__traceback__
    while traceback is not None and traceback.tb_frame.f_code.co_filename != script:
        traceback = traceback.tb_next
    from lightning_debugkit.report.console import has_note

    if not has_note(error):
        from lightning_debugkit import source
        from lightning_debugkit.environment.known_errors import explain_error
        from lightning_debugkit.errors.checkpoint_mismatch import refused_checkpoint
        from lightning_debugkit.loaders.empty_dataset import refused_dataset

        location = source.user_line(source.frames_of(error))
        if finding := explain_error(error, location) or refused_checkpoint(error) or refused_dataset(error):
            error.add_note(f"\n{finding}")
    sys.excepthook(type(error), error.with_traceback(traceback), traceback)
