"""Indices outside the table or tensor that they address."""

from __future__ import annotations

from dataclasses import replace
from types import EllipsisType

import torch
from torch import Tensor

from lightning_debugkit.codes import Code
from lightning_debugkit.conventions import EDGES
from lightning_debugkit.findings import Finding, listed
from lightning_debugkit.labels.label_fixes import LabelUse
from lightning_debugkit.labels.label_out_of_range import explain_labels, may_be_of_nan
from lightning_debugkit.probe.call import Call, is_integral, lies_within, shape
from lightning_debugkit.probe.lineage import Node
from lightning_debugkit.probe.observation import Bounds
from lightning_debugkit.probe.registry import rule
from lightning_debugkit.run.inventory import Held

INDEX_OUT_OF_RANGE = Code(
    "index-out-of-range",
    "error",
    detects="An index outside its bounds in `embedding`, `embedding_bag`, `gather`, `scatter*`, `index_*`, `take`, "
    "`one_hot` or tensor indexing: a token added without resizing, a sequence longer than the position table, -100 "
    "fed as input, an edge to a missing node.",
    matters="On a GPU the kernel asserts, the error surfaces on another line, and the GPU stays unusable.",
    example="nn.Embedding(100, 8)(torch.tensor([100]))",
    fix="enlarge the table, or keep the indices inside it",
    searches=(
        "device-side assert triggered",
        "copy_if failed to synchronize",
        "cuda runtime error (710)",
        "Assertion `srcIndex < srcSelectDimSize` failed",
        "index out of range in self",
        "Class values must be smaller than num_classes",
        "CUBLAS_STATUS_NOT_INITIALIZED",
    ),
)

_WRITES = ("scatter", "setitem", "index_put")
_UNLIMITED = 2**62
_TOKEN_TABLES = ("wte", "shared", "embed_in", "embed_tokens", "word_embeddings", "word_embedding", "tokens_embed")
"""The names that the models of Hugging Face's transformers give to their table of tokens."""


@rule("embedding", "embedding_bag")
def ids_fit_table(call: Call) -> Finding | None:
    table = call.get("weight")
    if not isinstance(table, Tensor) or table.ndim != 2 or not table.is_floating_point():
        return None
    return _check(call, call["input"], table, 0)


@rule("gather", "take_along_dim", "scatter", "scatter_add", "scatter_reduce")
@rule("index_select", "index_add", "index_copy", "index_reduce", "index_fill")
def index_fits_dimension(call: Call) -> Finding | None:
    index = call.get("index", call.get("indices"))
    return _check(call, index, call["input"], call.get("dim"), wraps=call.name == "index_fill")


@rule("take", "put")
def index_fits_elements(call: Call) -> Finding | None:
    return _check(call, call.get("index"), call["input"], None, wraps=True, size=call["input"].numel())


@rule("one_hot")
def classes_fit_one_hot(call: Call) -> Finding | None:
    count = call.get("num_classes", -1)
    return _check(call, call.get("input"), None, None, size=int(count) if count != -1 else _UNLIMITED)


@rule("getitem", "setitem", "index_put")
def subscripts_fit(call: Call) -> Finding | None:
    tensor = call["input"]
    index = call.get("index", call.get("indices"))
    parts = index if isinstance(index, tuple) else (index,)
    if not all(isinstance(part, Tensor | slice | EllipsisType | None) or type(part) is int for part in parts):
        return None  # lists and arrays mean different things in different versions
    dim = 0
    for part in parts:
        if part is Ellipsis:
            dim += tensor.ndim - sum(map(_dimensions, parts))
        elif is_integral(part) and part.dtype != torch.uint8 and (found := _check(call, part, tensor, dim, wraps=True)):
            return found
        dim += _dimensions(part)
    return None


def _dimensions(part: object) -> int:
    """How many dimensions one part of a subscript addresses."""
    if isinstance(part, Tensor) and part.dtype in (torch.bool, torch.uint8):
        return part.ndim
    return 0 if part is None or part is Ellipsis else 1


@rule("*", when="failed")
def slice_outran_table(call: Call) -> Finding | None:
    """A slice beyond a table's end raises nothing itself. It comes out short, and a later operation fails."""
    for _, tensor in call.tensors():
        if clipped := call.origin(tensor).clipped:
            table, size, asked = clipped
            if size in tensor.shape and str(asked) in str(call.error):
                fact = f"is longer than {table.name}, which has {size} positions"
                return _too_long(call, fact, asked, size, table.layer)
    return None


def _check(
    call: Call, index: Tensor, table: Tensor | None, dim: int | None, *, wraps: bool = False, size: int | None = None
) -> Finding | None:
    if not is_integral(index):
        return None
    if size is None:
        sizes = () if table is None else table.shape or (1,)
        if not isinstance(dim, int) or not -len(sizes) <= dim < len(sizes):
            return None
        size = sizes[dim]
        dim %= len(sizes)
    low = -size if wraps else 0
    per_batch = dim == 0 and table is not None and call.origin(table).held is None
    call.context.expect(index, Bounds(low, size - 1, per_batch=per_batch))
    return None if lies_within(index, low, size - 1) else _finding(call, index, table, dim, low, size)


def _finding(call: Call, index: Tensor, table: Tensor | None, dim: int | None, low: int, size: int) -> Finding:
    bad = (index.long() < low) | (index.long() >= size)
    values = index[bad].unique().tolist()
    origin = call.origin(index)
    source = Node() if table is None else call.origin(table)
    held = source.held
    is_scores = source.learned and held is None and bool(dim)
    layer = source.layer if is_scores else held and held.layer
    subject = f"index {values[0]} is" if len(values) == 1 else f"indices {listed(values, 5)} are"
    valid = f"{low}..{size - 1}" if size < _UNLIMITED else "0 and above"
    message = f"{subject} out of range for {_describe(table, held, dim, size)} (valid: {valid})"

    is_embedding = call.name.startswith("embedding")
    if (held or is_embedding) and (length := _sequence_length(origin, index, size)):
        limit = length - (values[-1] + 1 - size)
        return _too_long(call, f"is too long: {message}", length, limit, layer)
    # Writing into the columns of a new tensor is how a one-hot target is made by hand.
    is_one_hot = table is None or (call.name in _WRITES and bool(dim) and not source.fields and held is None)
    notes: list[str] = []
    fix = f"keep the indices in {valid}"
    if origin.learned:
        notes = ["the indices depend on the model's own output"]
    elif is_embedding:
        notes, fix = _explain_ids(call, index, values, size, layer or "")
    elif is_one_hot or (origin.carried and (is_scores or held)):  # what is held may be the weights of the classes
        grow = "give the table {} entries" if held else "make room for {} classes, here and in the head"
        notes, fix = explain_labels(call, index, values, LabelUse(size, grow))
    elif any(EDGES in path for path in origin.fields):
        fix = "number the nodes of each graph from 0: an edge points to a node that does not exist"
    if layer:
        notes.insert(0, f"on {call.context.inventory.describe(layer)}")
    rows = call.context.rows(index, bad)
    if rows is None and table is not None and source.carried:  # it may be one sample's own tensor that is too short
        owners = call.context.rows(table, torch.ones_like(table, dtype=torch.bool))
        if owners and len(owners) == 1:
            rows = owners
            fix = "the indexed tensor is part of this sample: check that its fields have matching lengths"
    finding = call.finding(
        INDEX_OUT_OF_RANGE, message, fix, rows=rows, notes=notes, module=layer, values=values[:32], size=size
    )
    return replace(finding, may_be_of_nan=may_be_of_nan(origin, values), depends_on_weights=origin.learned)


def _describe(table: Tensor | None, held: Held | None, dim: int | None, size: int) -> str:
    if table is None:
        return f"one_hot with {size} classes" if size < _UNLIMITED else "one_hot"
    if held:
        return f"{held.name.removesuffix('.weight')}, which has {size} {'rows' if dim == 0 else 'entries'}"
    whole = f"a tensor of shape {shape(table)}"
    return whole if dim is None else f"dimension {dim} of {whole}"


def _sequence_length(origin: Node, index: Tensor, size: int) -> int | None:
    """The length of the sequence, if these indices count its positions and run on beyond ``size``."""
    if index.ndim == 0 or origin.learned:
        return None
    rows = index.reshape(-1, index.shape[-1]).long()
    if origin.carried and (len(rows) < 2 or not (rows[:, :4] == rows[0, :4]).all()):
        return None  # ids can count up too, but not alike in every sample
    row = rows[rows.amax(1).argmax()]
    row = row[: int(row.argmax()) + 1]
    breaks = (row.diff() != 1).nonzero()
    run = row[int(breaks[-1]) + 1 :] if len(breaks) else row
    # Positions that are made from a padding mask start just above the padding id.
    counted = not origin.fields or (index.ndim > 1 and run[0] <= 2 and len(run) > 6)
    return len(run) if counted and run[0] < size <= run[-1] else None


def _too_long(call: Call, fact: str, length: int, limit: int, layer: str | None) -> Finding:
    fix = f"truncate sequences to {limit} (max_length={limit}), or build the model with more positions"
    rows = call.context.sample_map.rows_longer_than(limit, length)
    return call.finding(INDEX_OUT_OF_RANGE, f"a sequence of length {length} {fact}", fix, rows=rows, module=layer)


def _explain_ids(call: Call, ids: Tensor, values: list[int], size: int, layer: str) -> tuple[list[str], str]:
    """The notes and the fix for ids that a table has no row for."""
    if values[0] == -100:
        fix = "replace -100 with the padding id first, and clone input_ids before masking the labels"
        return ["-100 marks ignored labels, so labels are being fed as input"], fix
    holder, _, name = layer.rpartition(".")
    kinds = type(call.context.inventory.layers.get(holder)).__mro__
    if values[0] < 0 or not any(kind.__module__.startswith("transformers") for kind in kinds):
        ignore = "replace {0} with an id that has a row of its own, such as the table's padding_idx"
        use = LabelUse(size, "give the table {} rows", ignore, call.get("padding_idx"), is_table=True)
        return explain_labels(call, ids, values, use)
    if name in _TOKEN_TABLES:
        fix = "after adding tokens, call model.resize_token_embeddings(len(tokenizer)); else use the model's tokenizer"
        return ["the ids come from a larger vocabulary than the table's"], fix
    return [], f"keep these ids below {size}: use the model's own tokenizer, and its limit on a sequence's length"
