"""``debugkit report``."""

from __future__ import annotations

import sys
from argparse import Namespace
from pathlib import Path

from jinja2 import TemplateError

from lightning_debugkit.commands import CommandError
from lightning_debugkit.findings import Severity
from lightning_debugkit.report import console, store
from lightning_debugkit.report.merge import merge
from lightning_debugkit.report.model import Report, ReportError


def main(arguments: Namespace) -> int:
    output = Path(arguments.output) if arguments.output else None
    kind = arguments.format or (output.suffix[1:] if output else "text")
    render = {"html": Report.to_html, "json": Report.to_json}.get(kind, console.full_text)
    try:
        report = _combined([_load(Path(path)) for path in arguments.paths])
        text = render(report)
    except ReportError as error:
        raise CommandError(error) from None
    except (TypeError, ValueError, KeyError, AttributeError, IndexError, TemplateError) as error:
        raise CommandError(f"{', '.join(arguments.paths)} is damaged: {error!r}") from None
    try:
        if output is None:
            encoding = sys.stdout.encoding or "utf-8"
            print(text.encode(encoding, "xmlcharrefreplace" if kind == "html" else "backslashreplace").decode(encoding))
        else:
            output.write_text(text, encoding="utf-8", errors="backslashreplace")
    except OSError as error:
        raise CommandError(f"{output or 'the output'} cannot be written: {error.strerror}") from None
    if arguments.fail_on is None:
        return 0
    grave = any(finding.severity.weight >= Severity(arguments.fail_on).weight for finding in report.findings)
    return int(grave or report.outcome in ("failed", "killed"))


def _load(path: Path) -> Report:
    if path.suffix == ".html":
        path = path.with_suffix(".json")
    if path.is_dir() and not (path / "report.json").exists():
        if merged := store.read_merged(path):
            return merged
        patterns = ("*/", "debugkit/*/", "*/debugkit/*/", "*/*/debugkit/*/")
        runs = [file for pattern in patterns for file in path.glob(f"{pattern}report.json")]
        if not runs:
            raise CommandError(f"{path} holds no report.json")
        path = max(runs, key=lambda file: file.stat().st_mtime)
        print(f"debugkit: showing the newest run, {path.parent}", file=sys.stderr)
    report = Report.load(path)
    # A rank may have written its own file and been killed before it could merge.
    parts = store.read_ranks(report.directory) if report.directory and len(report.ranks) > 1 else []
    if len(parts) >= len(report.ranks) > 1 and all(part.run_id == report.run_id for part in parts):
        report, directory = merge(parts), report.directory
        report.directory = directory
    return report


def _combined(reports: list[Report]) -> Report:
    distinct = {(report.run_id, *(rank.get("rank") for rank in report.ranks)): report for report in reports}
    if len({report.run_id for report in reports}) > 1:
        print("debugkit: these reports are of different runs", file=sys.stderr)
    anonymous = any(report.run_id is None for report in reports)
    return merge(reports if anonymous else distinct.values())
