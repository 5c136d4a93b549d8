"""The parent of ``ddp_spawn``, which sees only the text of a child's error, or that it was killed."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path

from lightning_debugkit import conventions
from lightning_debugkit.adapters.report_handle import Address
from lightning_debugkit.environment.ranks_out_of_step import cause_of_abort
from lightning_debugkit.findings import text_of
from lightning_debugkit.privacy import without_credentials
from lightning_debugkit.report import console, store
from lightning_debugkit.report.model import Report, RunError


def handle_failure_of_children(address: Address, error: BaseException) -> None:
    """Close the reports of the ranks that could not, and add the cause to the exception."""
    folder = Path(address.folder)
    parts = store.read_ranks(folder)
    explained = any(part.error and not part.error.get("follow_on") for part in parts)
    stopped = conventions.is_interruption(error) or (
        not explained and any(part.ranks[0].get("status") == "interrupted" for part in parts)
    )
    summed_up = any(part.error or part.status == "interrupted" for part in parts)
    with suppress(OSError):
        for part in parts:
            if part.ranks[0].get("status") == "running":
                _close_rank(part, None if stopped else error, explained or console.has_note(error))
                store.write_rank(folder, part.ranks[0]["rank"], part)
        if (report := store.read_merged(folder)) and (cause := cause_of_abort(report)):
            parts[0].findings.append(cause)
            store.write_rank(folder, parts[0].ranks[0]["rank"], parts[0])
        store.publish(folder)
    if report := store.read_merged(folder):
        console.add_note(error, report.worst, folder)
        if not summed_up:
            console.log("ERROR", console.summary(report))


def _close_rank(part: Report, error: BaseException | None, explained: bool) -> None:
    part.status = part.ranks[0]["status"] = "interrupted" if error is None else "failed"
    if error is not None and not explained:
        message = without_credentials(text_of(error).strip().rpartition("\n")[2])[:500]
        part.error = RunError(message=message, rank=getattr(error, "error_index", None))
