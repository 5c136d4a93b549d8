"""Writes the generated pages of the manual: codes.md, errors.md and the table in patches.md. `make docs` runs this."""

import pkgutil
import re
from importlib import import_module
from pathlib import Path

import lightning_debugkit
from lightning_debugkit import patches
from lightning_debugkit.cli.explain import sections_of
from lightning_debugkit.codes import Code, built_in_codes, file_of

_GENERATED = "<!-- Generated from the rules by `make docs`. Edit the rule, not this page. -->"


def reference_page() -> str:
    blocks = [
        "# Codes",
        _GENERATED,
        "An **error** stops the run. A **warning** is very likely a bug, and the run continues. A **note** appears "
        "only in the report. A NaN or Inf that the run would survive is a warning with the same code. "
        '`debugkit explain no-update` prints one entry, and `DebugKit(ignore=["no-update"])` silences it.',
    ]
    for family, members in built_in_codes().items():
        blocks.append(f"## {family}")
        for code in members:
            sections = sections_of(code) | {"Example": f"`{code.example}`"}
            sections["Source"] = f"[{file_of(code)}](../lightning_debugkit/{file_of(code)})"
            items = [f"- **{title}:** {text}" for title, text in {"Severity": code.severity, **sections}.items()]
            blocks += [f"### {code.name}", "\n".join(items)]
    return "\n\n".join(blocks) + "\n"


def error_index_page() -> str:
    index: dict[str, list[Code]] = {}
    for members in built_in_codes().values():
        for code in members:
            for text in code.searches:
                index.setdefault(text, []).append(code)
    rows = [
        f"| `` {text} `` | {'<br>'.join(f'[{code.name}](codes.md#{code.name}): {_cause(code)}' for code in codes)} |"
        for text, codes in sorted(index.items(), key=lambda item: item[0].lower())
    ]
    lead = "Look up your error message here, or run `debugkit explain 'Too many open files'` with a part of it."
    table = "\n".join(["| Error text | Code and cause |", "|---|---|", *rows])
    return "\n\n".join(["# From the error text to the cause", _GENERATED, lead, table]) + "\n"


PATCH_SECTIONS = {
    "In a training run": "",
    "With some options, devices or loaders": "with|if you|ranks|skipped|DEBUGKIT=1|Iterable",
    "In a loop under `watch`": "^`watch`",
    "After a failure": "rerun|replay|failure$|lost",
    "Under `check`": "check",
}
"""A patch stands in the last section whose pattern its ``during`` matches."""


def patch_section(patch: patches.Patch) -> str:
    return next(title for title, pattern in reversed(PATCH_SECTIONS.items()) if re.search(pattern, patch.during))


def patch_table() -> str:
    for module in pkgutil.walk_packages(lightning_debugkit.__path__, "lightning_debugkit."):
        import_module(module.name)  # a patch may be declared where it is installed
    sections: dict[str, list[str]] = {title: [] for title in PATCH_SECTIONS}
    for patch in sorted(patches.TABLE, key=lambda patch: (patch.during, patch.owner, patch.names)):
        names = ", ".join(f"`{name}`" for name in patch.names.split())
        sections[patch_section(patch)].append(f"| {patch.owner}: {names} | {patch.during} | {patch.reason} |")
    head = ["| Patched | During | Why |", "|---|---|---|"]
    return "\n\n".join("\n".join([f"## {title}\n", *head, *rows]) for title, rows in sections.items())


def write_pages(docs: Path) -> None:
    """Bring the generated parts of the manual up to date."""
    (docs / "codes.md").write_text(reference_page())
    (docs / "errors.md").write_text(error_index_page())
    page = docs / "patches.md"
    introduction = page.read_text().partition("\n## ")[0]
    page.write_text(f"{introduction}\n{patch_table()}\n")


def _cause(code: Code) -> str:
    return code.detects.partition(". ")[0].partition(": ")[0].rstrip(".")


if __name__ == "__main__":
    write_pages(Path(__file__).parent)
