"""report.html: one offline file with no script. Everything from the user is escaped by the template engine."""

from __future__ import annotations

import html
import json
import re
from functools import cache
from pathlib import Path

from jinja2 import Environment, Template

from lightning_debugkit.findings import jsonable
from lightning_debugkit.report import console, plots
from lightning_debugkit.report.model import Report

_NOT_LISTED = ("preview", "subject", "follow_on", "nonfinite")


@cache
def _template() -> Template:
    folder = Path(__file__).parent
    environment = Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters["pretty"] = lambda value: value if isinstance(value, str) else json.dumps(jsonable(value))
    environment.tests["png"] = lambda value: bool(re.fullmatch(r"data:image/png;base64,[\w+/=]+", str(value)))
    style = (folder / "report.css").read_text(encoding="utf-8")
    return environment.from_string((folder / "report.html").read_text(encoding="utf-8"), {"style": style})


def render(report: Report) -> str:
    lines = [
        plots.line_plot(title, [(row[0], row[column]) for row in report.trend], report.findings)
        for column, title in ((1, "Loss"), (2, "Gradient norm"))
    ]
    return _template().render(
        report=report,
        counts=console.counts(report),
        last_states=console.last_states(report),
        plots=[*filter(None, lines), *map(plots.label_plot, report.labels)],
        loader_rows=plots.loader_rows(report.loaders),
        frame=plots,
        not_listed=_NOT_LISTED,
    )


def render_inline(report: Report) -> str:
    """For a notebook: in a frame, so that neither page's style reaches the other."""
    page = html.escape(render(report))
    return f'<iframe sandbox title="DebugKit report" style="width:100%;height:640px;border:0" srcdoc="{page}"></iframe>'
