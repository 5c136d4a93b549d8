"""Why ranks wait for each other in vain, from what each has left in the report's folder.

``debugkit report`` uses this for a job that was aborted, so it does not import torch.
"""

from __future__ import annotations

import math
import os
import re
from collections import Counter
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import astuple, replace
from itertools import dropwhile, product, takewhile
from pathlib import Path

from lightning_debugkit import source
from lightning_debugkit.codes import Code
from lightning_debugkit.findings import Finding, Location, Severity, listed
from lightning_debugkit.report import store
from lightning_debugkit.report.merge import merge
from lightning_debugkit.report.model import Collective, Line, RankState, Report
from lightning_debugkit.severity import Effect, graded

ON_ALL_RANKS = "call every collective (sync_dist=True, all_gather, barrier, a metric's compute) on all ranks"
FIND_THE_CALL = "with TORCH_DISTRIBUTED_DEBUG=DETAIL, a call that does not match raises on its own line"

RANKS_OUT_OF_STEP = Code(
    "ranks-out-of-step",
    detects="Ranks that call different collectives, with the line; a rank that runs out of data before the others; a "
    "rank whose loss does not depend on any parameter. It is an error when it has ended the run.",
    matters="The job hangs or is aborted, on a rank and a line that did not cause it.",
    example='if self.global_rank == 0: self.log("x", x, sync_dist=True)',
    fix=f"{ON_ALL_RANKS}, and give every rank the same number of batches",
    searches=("Watchdog caught collective operation timeout", "Received data size doesn't match expected size"),
)
RANK_LOST = Code(
    "rank-lost",
    "error",
    detects="A collective that failed because another rank has exited without leaving a finding, or timed out.",
    matters="The rank that prints the connection error is not the one that failed.",
    example="the kernel kills one rank for lack of memory",
    fix="look at that rank's output, at dmesg and at the scheduler's log; without a shared folder, merge the nodes' "
    "reports with `debugkit report DIR...`",
    searches=("Connection closed by peer", "Connection reset by peer"),
)

Ranks = Mapping[int, RankState]

_OWN_FOLDER = str(Path(__file__).parent.parent)
_PLUMBING = ("distributed_c10d.py", "c10d_logger.py", os.path.join("torch", "overrides.py"))
_DDP = os.path.join("torch", "nn", "parallel")
ENTRY_POINTS = ("fit", "validate", "test", "predict")
_SAME_SIZES = ("all_reduce", "all_gather", "broadcast")
_FRAME = re.compile(r'File "(.*)", line (\d+) in (.*)')


def describe_call(number: int, name: str, sizes: object, stack: Iterable[Location]) -> Collective:
    """A collective, from its stack with the innermost frame first."""
    frames = [frame for frame in stack if not frame.file.startswith(_OWN_FOLDER)]
    frames = list(dropwhile(lambda frame: frame.file.endswith(_PLUMBING), frames))
    frames = list(takewhile(lambda frame: _is_users(frame) or frame.function not in ENTRY_POINTS, frames))
    in_backward = any(frame.function == "backward" and not _is_users(frame) for frame in frames)
    line = next(filter(_is_users, frames), None)
    return Collective(
        number=number,
        name=name,
        sizes=str(sizes) if name in _SAME_SIZES and sizes else "",
        caller=" ".join(f"{Path(frame.file).name}:{frame.line}" for frame in frames[:6]),
        line=astuple(line) if line and not in_backward else None,
        in_backward=in_backward,
    )


def find_cause(ranks: Sequence[RankState], folder: Path) -> Finding | None:
    """For ranks that hang or have lost one another. ``None`` unless they are seen to be out of step."""
    states = {state["rank"]: state for state in ranks}
    aborted = {rank: call for rank in states if (call := _aborted_in(folder, rank))}
    if not aborted and not all_have_told(ranks, folder):
        return None
    calls = _first_difference(states, aborted)
    finding = _ran_out_of_data(states, aborted)
    if finding is None and (calls or aborted):
        finding = _logged_by_some(states) or (_different_calls(calls, states) if calls else _only_aborted(aborted))
    return finding or _stopped_early(ranks)


def all_have_told(ranks: Sequence[RankState], folder: Path) -> bool:
    """Whether each rank has finished, has written its last collectives, or has left the stack of a crash."""
    return all(
        state.get("status") == "finished" or state.get("collectives") is not None or _crash(folder, state["rank"])
        for state in ranks
    )


def cause_of_abort(report: Report) -> Finding | None:
    """For a job that was aborted before any rank could say why."""
    explained = any(item.severity is Severity.ERROR and not item.follow_on for item in report.findings)
    folder = report.directory
    if explained or folder is None or report.outcome in ("finished", "running"):
        return None
    aborted = any(_aborted_in(folder, state["rank"]) for state in report.ranks)
    if not aborted or (finding := find_cause(report.ranks, folder)) is None:
        return None
    return replace(graded(finding, Effect.FATAL), excerpt=finding.location.excerpt() if finding.location else {})


def with_cause_of_abort(report: Report) -> Report:
    finding = cause_of_abort(report)
    return merge([replace(report, findings=[finding, *report.findings])]) if finding else report


def batch_counts_differ(counts: Mapping[int, int]) -> Finding:
    facts = ", ".join(f"rank {rank} has {count}" for rank, count in sorted(counts.items()))
    return RANKS_OUT_OF_STEP.finding(
        f"the ranks have different numbers of training batches: {facts}",
        f"shard the data evenly (DistributedSampler pads it), or set limit_train_batches={min(counts.values())}",
        subject="batch counts",
    )


def rank_lost(error: str) -> Finding:
    if re.search("timed out|timeout", error, re.IGNORECASE):
        fix = f"see whether a rank is slow or gone, or skips a collective that the others call: {FIND_THE_CALL}"
        return RANK_LOST.finding(f"another rank did not answer in time: {error}", fix, follow_on=True)
    return RANK_LOST.finding(f"another rank has exited: {error}", follow_on=True)


def _is_users(frame: Location) -> bool:
    return source.is_user_file(None, frame.file)


def _crash(folder: Path, rank: int) -> str:
    try:
        return store.crash_file(folder, rank).read_text(errors="replace")
    except OSError:
        return ""


def _aborted_in(folder: Path, rank: int) -> Collective | None:
    """The collective or the backward pass that a rank was waiting in when a thread of the backend aborted it."""
    text = _crash(folder, rank)
    aborted_by_python_thread = "Current thread 0x" in text
    if "Fatal Python error: Aborted" not in text or aborted_by_python_thread:
        return None
    main_thread = text.rpartition("\nThread ")[2]
    stack = [Location(file, int(line), function) for file, line, function in _FRAME.findall(main_thread)]
    if not stack:
        return None
    in_collective = stack[0].file.endswith(_PLUMBING)
    call = describe_call(-1, str(stack[0].function) if in_collective else "a collective", None, stack)
    return call if in_collective or _DDP in stack[0].file or call["in_backward"] else None


def _ran_out_of_data(states: Ranks, aborted: Container[int]) -> Finding | None:
    """The first pass over a training loader that one rank has ended while another had more batches."""
    for loader in {name for state in states.values() for name in state.get("passes", {})}:
        passes = {rank: state.get("passes", {}).get(loader, []) for rank, state in states.items()}
        for number in range(max(map(len, passes.values()))):
            ends = {rank: ended[number] for rank, ended in passes.items() if len(ended) > number}
            short = min(sorted(ends), key=lambda rank: ends[rank][1])
            batches, total = ends[short]
            for rank, state in states.items():
                # An aborted rank has not written how far it got, but it would have written the end of its pass.
                so_far = math.inf if rank in aborted else state.get("fetched", {}).get(loader, 0)
                if (ends[rank][1] if rank in ends else so_far) > total:
                    return _blame(
                        short,
                        f"ran out of data after {batches} batches, in pass {number + 1} over the {loader} loader, "
                        f"while rank {rank} had more",
                        "give every rank the same number of batches: shard the data evenly, or end each epoch after "
                        f"{batches} on all ranks (limit_train_batches={batches} in Lightning)",
                        subject="batch counts",
                    )
    return None


def _stopped_early(ranks: Sequence[RankState]) -> Finding | None:
    """A rank that has finished without an error, while another has begun a further training step."""
    in_step = [state for state in ranks if state.get("stage") == "train" and state.get("batch_idx") is not None]
    for done, other in product(ranks, in_step):
        if done.get("status") == "finished" != other.get("status") and done["step"] <= other["step"]:
            fact = f"ended its training at step {done['step']}, while rank {other['rank']} went on"
            return _blame(
                done["rank"], fact, "decide to stop on all ranks at once: all_reduce the decision or its metric"
            )
    return None


def _first_difference(states: Ranks, aborted: Mapping[int, Collective]) -> dict[int, Collective]:
    """What each rank has called at the point from which on they disagree."""
    history = {rank: calls for rank, state in states.items() if (calls := state.get("collectives"))}
    if aborted:
        last = {rank: calls[-1] for rank, calls in history.items()} | dict(aborted)
        return last if _differ(last, "caller") else {}
    by_number = {rank: {call["number"]: call for call in calls} for rank, calls in history.items()}
    if len(by_number) < 2:
        return {}
    rows = []
    common = sorted(set.intersection(*map(set, by_number.values())))
    for number in reversed(common):
        row = {rank: calls[number] for rank, calls in by_number.items()}
        if not _differ(row, "caller", "name", "sizes"):
            break
        rows.append(row)
    # Two lines may well make one collective, as when the first rank broadcasts from a branch of its own.
    if any(_differ(row, "name", "sizes") for row in rows):
        return rows[-1]
    # NCCL's calls return at once, so all ranks wait at one later place, and some have made a call more.
    stacks = [str(stall["stack"]) for state in states.values() if (stall := state.get("stall"))]
    if common and len(stacks) == len(states) and len(set(stacks)) == 1:
        return {rank: calls[common[-1] + 1] for rank, calls in by_number.items() if common[-1] + 1 in calls}
    return {}


def _differ(calls: Mapping[int, Mapping[str, object]], *keys: str) -> bool:
    return len({tuple(call[key] for key in keys) for call in calls.values()}) > 1


def _logged_by_some(states: Ranks) -> Finding | None:
    """A logged value is synchronised later, on a stack that has none of the user's lines."""
    logs = {rank: state.get("synced_logs", {}) for rank, state in states.items()}
    for rank, own in logs.items():
        for key, line in reversed(own.items()):
            others = [other for other, theirs in logs.items() if key not in theirs and line not in theirs.values()]
            if others:
                message = f"logs {key!r} with a sync across all ranks, and rank {listed(others, 4)} does not"
                fix = "log it on all ranks; or, for a value of one rank alone, log a number with rank_zero_only=True"
                return _blame(rank, message, fix, line)
    return None


def _different_calls(calls: Mapping[int, Collective], states: Ranks) -> Finding:
    """The rank that strays is at a line of the user's, which the others have not called, and it is in the minority."""
    frequency = Counter(call["caller"] for call in calls.values())

    def usualness(rank: int) -> tuple[bool, bool, int]:
        caller = calls[rank]["caller"]
        of_others = (call for other in states if other != rank for call in states[other].get("collectives") or ())
        return calls[rank]["line"] is None, any(call["caller"] == caller for call in of_others), frequency[caller]

    odd = min(sorted(calls), key=usualness)
    call = calls[odd]
    message = f"called {call['name']} {_where(call)}"
    for rank, other in sorted(calls.items()):
        if other["caller"] != call["caller"]:
            message += f", and rank {rank} {other['name']} {_where(other)}"
            return _blame(odd, message, ON_ALL_RANKS, call["line"])
    if _differ(calls, "sizes"):
        sizes = listed((f"{item['sizes']} on rank {rank}" for rank, item in sorted(calls.items())), 4)
        fix = "pad the tensor to one shape on all ranks, or use all_gather_object"
        return _blame(odd, f"{message}, with shapes that differ: {sizes}", fix, call["line"])
    return _blame(odd, f"{message}, and not all other ranks did", ON_ALL_RANKS, call["line"])


def _only_aborted(aborted: Mapping[int, Collective]) -> Finding | None:
    """No other rank is known to have called anything else. In backward, an abort has other causes too."""
    rank, call = min(aborted.items())
    message = f"was aborted in {call['name']}, which the backend does when the ranks' collectives do not match"
    fix = f"{ON_ALL_RANKS}, with tensors of one shape"
    return None if call["in_backward"] else _blame(rank, message, fix, call["line"])


def _blame(rank: int, what: str, fix: str, line: Line | None = None, subject: str = "collectives") -> Finding:
    location = Location(*line) if line else None
    return replace(RANKS_OUT_OF_STEP.finding(f"rank {rank} {what}", fix, location=location, subject=subject), rank=rank)


def _where(call: Collective) -> str:
    if call["line"]:
        return f"at {Location(*call['line'])}"
    return "in backward" if call["in_backward"] else f"in the framework ({call['caller'].partition(' ')[0]})"
