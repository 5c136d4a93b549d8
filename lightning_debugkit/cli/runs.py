"""``debugkit runs``."""

from __future__ import annotations

import re
import sys
from argparse import Namespace
from pathlib import Path

from lightning_debugkit.cli import CommandError, output
from lightning_debugkit.environment.ranks_out_of_step import with_cause_of_abort
from lightning_debugkit.findings import one_line
from lightning_debugkit.report import runs, store
from lightning_debugkit.report.model import ReportError
from lightning_debugkit.report.runs import RunRow


def main(arguments: Namespace) -> int:
    rows = []
    failed = False
    for folder in _folders([Path(path) for path in arguments.paths]):
        try:
            report = with_cause_of_abort(store.load(folder))
            rows.append(RunRow.of(folder, report))
            failed |= output.fails(report, arguments)
        except output.DAMAGE as error:
            why = str(error) if isinstance(error, ReportError) else f"{folder} is damaged: {error!r}"
            if (folder / store.RANKS).is_dir():
                rows.append(RunRow(folder, "unreadable", error=why.removeprefix(f"{folder / 'report.json'} ")))
                failed |= arguments.fail_on is not None
            else:  # other tools write a report.json too
                print(one_line(f"debugkit: left out, because {why}"), file=sys.stderr)
    if not rows:
        raise CommandError(f"there is no DebugKit report under {', '.join(arguments.paths)}")
    if (kind := output.format_of(arguments)) == "html":
        output.write(runs.as_html(rows, output.home_of(arguments)), arguments)
    else:
        output.write(runs.as_json(rows) if kind == "json" else runs.as_text(rows), arguments)
    return int(failed)


def _folders(roots: list[Path]) -> list[Path]:
    for root in roots:
        if not root.is_dir():
            raise CommandError(f"{root} is not a folder")
    distinct = {folder.resolve(): folder for root in roots for folder in store.find(root)}
    return sorted(distinct.values(), key=_in_counting_order)


def _in_counting_order(folder: Path) -> list[str]:
    """So that version_2 comes before version_10."""
    return [re.sub(r"\d+", lambda digits: digits[0].zfill(20), part) for part in folder.parts]
