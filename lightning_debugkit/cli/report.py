"""``debugkit report``."""

from __future__ import annotations

import sys
from argparse import Namespace
from pathlib import Path

from lightning_debugkit.cli import CommandError, output
from lightning_debugkit.environment.ranks_out_of_step import with_cause_of_abort
from lightning_debugkit.findings import listed, one_line
from lightning_debugkit.report import console, store
from lightning_debugkit.report.merge import merge
from lightning_debugkit.report.model import Report, ReportError

_USUAL_PLACES = ("*", "debugkit/*", "*/debugkit/*", "*/*/debugkit/*")


def main(arguments: Namespace) -> int:
    kind = output.format_of(arguments)
    try:
        reports = [_load(Path(path)) for path in dict.fromkeys(arguments.paths)]
        if arguments.output or len(reports) > 1 or kind == "html":
            reports = [report.seen_from(output.home_of(arguments)) for report in reports]
        report = _combined(reports)
        if kind == "html":
            text = report.to_html()
        elif kind == "json":
            text = report.to_json()
        else:
            text = console.full_text(report, with_checked=arguments.checked)
    except ReportError as error:
        raise CommandError(error) from None
    except output.DAMAGE as error:
        raise CommandError(f"{', '.join(arguments.paths)} is damaged: {error!r}") from None
    output.write(text, arguments)
    return int(output.fails(report, arguments))


def _load(path: Path) -> Report:
    if path.suffix == ".html":
        path = path.with_suffix(".json")
    if path.is_dir() and not (path / "report.json").exists() and not store.rank_numbers(path):
        # The usual places first: a whole project, with its datasets, takes long to search.
        runs = [file.parent for pattern in _USUAL_PLACES for file in path.glob(f"{pattern}/report.json")]
        if not (runs := runs or list(store.find(path))):
            raise CommandError(f"{path} holds no report.json")
        others = "; `debugkit runs` lists them all" if len(runs) > 1 else ""
        path = max(runs, key=store.last_written)
        print(one_line(f"debugkit: showing the newest run, {path}{others}"), file=sys.stderr)
    return with_cause_of_abort(store.load(path))


def _combined(reports: list[Report]) -> Report:
    if len(run_ids := {report.run_id for report in reports}) > 1:
        raise CommandError(
            f"these reports are of different runs ({listed(sorted(map(str, run_ids)), 3)}), and only the nodes of one "
            "run can be merged; `debugkit runs` compares runs"
        )
    return merge(reports)
