"""Class ids that do not fit the head."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

import torch
from torch import Tensor, nn

from lightning_debugkit.codes import Code
from lightning_debugkit.findings import Finding, listed
from lightning_debugkit.labels.declared import declared_by_dataset, hidden_folders
from lightning_debugkit.labels.label_fixes import NAN_AS_INTEGER, VOID_VALUES, LabelUse, fix_for
from lightning_debugkit.labels.stored_labels import stored_labels
from lightning_debugkit.probe.call import Call, is_integral, lies_within
from lightning_debugkit.probe.fields import as_counter, tally
from lightning_debugkit.probe.lineage import Node
from lightning_debugkit.probe.observation import Bounds
from lightning_debugkit.probe.registry import rule
from lightning_debugkit.run.inventory import output_width
from lightning_debugkit.trees import path_name

LABEL_OUT_OF_RANGE = Code(
    "label-out-of-range",
    "error",
    detects="A class id outside the head, in cross entropy, NLL, CTC or a margin loss. The fix is chosen from how "
    "often each value occurs: classes under other numbers, a void value, a mask's grey levels, a rare stray, or more "
    "classes than outputs.",
    matters="On a GPU the kernel asserts, the error surfaces on another line, and the GPU stays unusable.",
    example="F.cross_entropy(logits_with_10_columns, torch.tensor([10]))",
    fix="map the labels to 0..C-1, widen the head, or pass the void value as ignore_index",
    searches=(
        "device-side assert triggered",
        "cuda runtime error (710)",
        "cuda runtime error (59)",
        "Assertion `t >= 0 && t < n_classes` failed",
        "Assertion `cur_target >= 0 && cur_target < n_classes` failed",
        "Target 10 is out of bounds",
        "CUBLAS_STATUS_EXECUTION_FAILED",
        "CUDNN_STATUS_EXECUTION_FAILED",
    ),
)


@rule("cross_entropy", "nll_loss", "multi_margin_loss")
def class_labels_fit(call: Call) -> Finding | None:
    logits = call["input"]
    labels = call["target"]
    if not is_integral(labels) or logits.ndim == 0:
        return None
    if logits.ndim > 1 and labels.shape != logits.shape[:1] + logits.shape[2:]:
        return None
    width = logits.shape[min(1, logits.ndim - 1)]
    return _check(call, labels, width, head_of(call, logits, width), call.get("ignore_index"))


@rule("linear_cross_entropy")
def fused_labels_fit(call: Call) -> Finding | None:
    if not is_integral(labels := call["target"]):
        return None
    weight = call["linear_weight"]
    ignored = call.get("ignore_index")
    return _check(call, labels, len(weight), call.origin(weight).layer, -100 if ignored is None else ignored)


@rule("ctc_loss")
def transcripts_fit(call: Call) -> Finding | None:
    if "log_probs" not in call.arguments or not is_integral(labels := call["targets"]):
        return None
    lengths = torch.as_tensor(call["target_lengths"]).to(labels.device).reshape(-1, 1)
    positions = torch.arange(labels.shape[-1], device=labels.device)
    if labels.ndim == 2 and len(lengths) != len(labels):
        return None
    used = positions < (lengths if labels.ndim == 2 else lengths.sum())
    width = call["log_probs"].shape[-1]
    return _check(call, labels, width, head_of(call, call["log_probs"], width), None, used)


def _check(
    call: Call, labels: Tensor, width: int, head: str | None, ignored: int | None, used: Tensor | None = None
) -> Finding | None:
    vocabulary = _is_vocabulary(call, labels, width)
    call.context.expect(labels, Bounds(0, width - 1, head=head or "", ignored=ignored, vocabulary=vocabulary))
    if lies_within(labels, 0, width - 1):
        return None
    bad = outside(labels, width, ignored)
    if used is not None:
        bad &= used
    if not bad.any():
        return None
    values = labels[bad].unique().tolist()
    taken = (call.get("blank") or 0) if call.name == "ctc_loss" else ignored
    use = LabelUse(width, ignored=taken, are_tokens=_has_table_of(call, width))
    if "ignore_index" in call.arguments:  # the loss may be inside a model that does not pass the option on
        use = replace(use, ignore=f"pass ignore_index={{0}} to the loss, or replace {{0}} with {ignored}")
    notes, fix = explain_labels(call, labels, values, use, used)
    outputs = "1 output" if width == 1 else f"{width} outputs"
    subject = f"label {values[0]} does" if len(values) == 1 else f"labels {listed(values, 5)} do"
    finding = call.finding(
        LABEL_OUT_OF_RANGE,
        f"{subject} not fit a head with {outputs} (valid: 0..{width - 1})",
        fix,
        at=(labels, bad),
        head=head,
        notes=notes,
        values=values[:32],
        num_outputs=width,
    )
    return replace(finding, may_be_of_nan=may_be_of_nan(call.origin(labels), values))


def _is_vocabulary(call: Call, labels: Tensor, width: int) -> bool:
    """Whether the labels come as sequences, or are of the kind that the model reads."""
    for carried in call.origin(labels).carried:
        field = call.context.batch_field(carried)
        is_sequence = field is not None and field.ndim == 2 and field.shape[1] > 1
        if is_sequence or carried.path in call.origin(call[0]).fields:
            return True
    inputs = (bounds for node, bounds in call.context.uses if node.fields & call.origin(call[0]).fields)
    if any(bounds.high == width - 1 for bounds in inputs):
        return True
    return call.name == "ctc_loss" or _has_table_of(call, width)


def _has_table_of(call: Call, width: int) -> bool:
    layers = call.context.inventory.layers.values()
    return any(isinstance(layer, nn.Embedding) and layer.num_embeddings == width for layer in layers)


def head_of(call: Call, logits: Tensor, width: int) -> str | None:
    if layer := call.origin(logits).layer:
        return layer
    # Logits out of compiled code have no known past, but often only one layer has their width.
    fitting = [name for name, layer in call.context.inventory.layers.items() if output_width(layer) == width]
    return fitting[0] if len(fitting) == 1 else None


def outside(labels: Tensor, size: int, ignored: int | None) -> Tensor:
    """Which labels are neither in ``0..size-1`` nor ignored."""
    wide = labels.long()
    bad = (wide < 0) | (wide >= size)
    return bad if ignored is None else bad & (wide != ignored)


def may_be_of_nan(origin: Node, values: list[int]) -> bool:
    """Whether the step may have computed these integers from floats."""
    return values[0] in NAN_AS_INTEGER or (not origin.carried and bool(origin.learned or origin.fields))


def explain_labels(
    call: Call, labels: Tensor, values: list[int], use: LabelUse, used: Tensor | None = None
) -> tuple[list[str], str]:
    """The notes and the fix for labels of which these ``values`` do not fit. Only those that are ``used`` count."""
    context = call.context
    origin = call.origin(labels)
    notes, fix = _earlier_value(call, origin, values[0], use.size)
    if fix:
        return notes, fix
    trained = context.stage != "train" and labels_seen(call, labels, "train")
    dataset = next((part.loader.dataset for part in context.step.sources if part.loader is not None), None)
    own = declared_by_dataset(dataset)
    classes = max([own.classes if own else 0, *context.declared_classes.values()])
    use = replace(
        use,
        shift=min((carried.offset for carried in origin.carried), default=0),
        picked=len(origin.fields) > 1,
        earlier_batches=0 if labels_seen(call, labels) else context.step.number,
        classes=0 if use.is_table else classes,
        hidden_folders=hidden_folders(dataset),
        are_new=bool(trained and not trained[values[0]]),
    )
    reason, fix = fix_for(_counts(call, labels if used is None else labels[used], labels), use)
    return [*notes, reason], fix


def labels_seen(call: Call, labels: Tensor, stage: str | None = None) -> Counter[int]:
    """The counts of the field behind the labels, as far as known: in a given stage, or else in the step's dataset."""
    context = call.context
    origin = call.origin(labels)
    if len(origin.carried) != 1 or origin.edited:
        return Counter()
    (carried,) = origin.carried
    if stage is None and (stored := stored_labels(context, carried)):
        return stored
    return context.label_counts(carried, stage) if context.label_counts else Counter()


def _counts(call: Call, values: Tensor, labels: Tensor) -> Counter[int]:
    """The counts of all labels that are known, and otherwise those of this call's ``values``."""
    here = as_counter(*tally(values.long().cpu()))
    known = labels_seen(call, labels)
    if not known.keys() >= here.keys():
        return here
    field = call.context.batch_field(next(iter(call.origin(labels).carried)))
    if field is not None and values.numel() < field.numel():  # the step may be leaving the void labels out
        known = Counter({label: n for label, n in known.items() if label >= 0 and label not in VOID_VALUES})
    known |= here
    return known


def _earlier_value(call: Call, origin: Node, label: int, size: int) -> tuple[list[str], str | None]:
    """What a label was in the batch, if the step has changed it; and the fix, if it was no whole number."""
    for carried in origin.carried:
        field = call.context.batch_field(carried)
        offset = carried.offset
        if field is None or not (offset or field.is_floating_point()):
            continue
        cast_first = field.long() + offset
        cast_last = (field + offset).long()
        earlier = field[(cast_first == label) | (cast_last == label)].unique().tolist()
        earlier = [value for value in earlier if value != label and abs(value) < 2**31]
        if not earlier:
            continue
        value = max(earlier, key=lambda value: abs(value - round(value)))
        changes = [f"{'added' if offset > 0 else 'subtracted'} {abs(offset)}"] if offset else []
        if field.is_floating_point():
            changes.append("cast it to an integer")
        note = f"{label} was {value:.7g} in {path_name(carried.path)}, before the step {' and '.join(changes)}"
        fraction = abs(value - round(value))
        if fraction >= 1e-3 and field.max() < 200:  # the counts tell more about a mask that reaches 255
            return [note], "these are not whole numbers: use a regression loss, or stop rescaling and blending them"
        # Where the step edits some labels by a comparison, the rounded value would have gone the other way.
        if 0 < fraction < 1e-3 and (origin.edited or 0 <= round(value) + offset < size):
            return [note], "round the labels before the step compares, shifts or casts them: y.round().long()"
        return [note], None
    return [], None
