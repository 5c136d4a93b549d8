"""report.html: one offline file with no script. Everything from the user is escaped by the template engine."""

from __future__ import annotations

import html
import json
import re
from functools import cache
from pathlib import Path
from urllib.parse import quote

from jinja2 import Environment, FileSystemLoader

from lightning_debugkit.findings import Finding, jsonable
from lightning_debugkit.report import console, plots
from lightning_debugkit.report.model import Report


def _pretty(value: object) -> str:
    if isinstance(value, str):
        return value
    return json.dumps(json.loads(json.dumps(jsonable(value)), parse_float=_rounded))


def _rounded(text: str) -> float:
    """Four digits of a float. report.json has them all."""
    value = float(text)
    return round(value) if 1000 <= abs(value) < 1e9 else float(f"{value:.4g}")


@cache
def _environment() -> Environment:
    folder = Path(__file__).parent
    environment = Environment(
        loader=FileSystemLoader(folder), autoescape=True, trim_blocks=True, lstrip_blocks=True, auto_reload=False
    )
    environment.filters["pretty"] = _pretty
    environment.filters["link"] = lambda path: "./" + quote(str(path).replace("\\", "/"), errors="surrogateescape")
    environment.tests["png"] = lambda value: bool(re.fullmatch(r"data:image/png;base64,[\w+/=]+", str(value)))
    environment.globals["style"] = (folder / "report.css").read_text(encoding="utf-8")
    return environment


def fill(template: str, **values: object) -> str:
    return _environment().get_template(template).render(**values)


def render(report: Report) -> str:
    return fill(
        "report.html",
        report=report,
        counts=console.counts(report),
        loss=console.loss_line(report),
        last_states=console.last_states(report),
        replay_command=console.replay_command,
        marks=plots.marks(report),
        line_plot=plots.line_plot,
        x=plots.step_axis(report),
        charts=plots.curves(report),
        layer_columns=plots.layer_columns(report),
        findings_on=plots.findings_on,
    )


def render_inline(report: Report) -> str:
    """For a notebook: in a frame, so that neither page's style reaches the other."""
    page = html.escape(render(report))
    return f'<iframe sandbox title="DebugKit report" style="width:100%;height:640px;border:0" srcdoc="{page}"></iframe>'


def render_finding(finding: Finding) -> str:
    """For a notebook's cell. It has no style sheet, and takes its colours from the notebook's theme."""
    return fill("finding.html", finding=finding)
