"""Losses that are NaN or Inf because of their targets. They are looked at only once a loss is non-finite."""

from __future__ import annotations

import torch

from lightning_debugkit.codes import Code
from lightning_debugkit.findings import Finding
from lightning_debugkit.probe.call import Call, is_integral
from lightning_debugkit.probe.registry import rule
from lightning_debugkit.run.steps import LabelField

ALL_TARGETS_IGNORED = Code(
    "all-targets-ignored",
    "warning",
    detects="A batch in which every target is `ignore_index`, so that the mean loss is 0/0.",
    matters="The gradients are harmless, but the batch teaches nothing and the logged loss turns NaN.",
    example="F.cross_entropy(logits, torch.full((8,), -100))",
    fix="make sure that every batch has a target: check truncation and masking, or skip such batches",
    searches=("loss is nan",),
    stops_learning=True,
)
CTC_LENGTH = Code(
    "ctc-length",
    "error",
    detects="A CTC target that needs more frames (its length plus its repeats) than the input has.",
    matters="The loss is infinite, and the gradient is NaN.",
    example="F.ctc_loss(log_probs_of_4_frames, target_of_6_labels, [4], [6])",
    fix="drop such samples, downsample less, or pass zero_infinity=True",
    searches=("CTC loss is inf",),
)


@rule("cross_entropy", "nll_loss")
def some_target_counts(call: Call) -> Finding | None:
    labels = call["target"]
    ignored = call.get("ignore_index", -100)
    if not is_integral(labels) or call.get("reduction") != "mean" or not labels.numel():
        return None
    # With these fields known, a later batch that has nothing to score needs no rerun.
    for path, column, offset in call.origin(labels).carried:
        if column is None:
            call.context.step.label_fields += (LabelField(path, ignored - offset, call.location()),)
    if not (everywhere := labels.long() == ignored).all():
        return None
    message = f"every target in the batch is ignore_index ({ignored}), so the mean loss is 0/0 = NaN"
    return call.finding(
        ALL_TARGETS_IGNORED, message, at=(labels, everywhere), nan_in=["nll_loss", "cross_entropy", "div"]
    )


@rule("ctc_loss")
def frames_suffice(call: Call) -> Finding | None:
    if "log_probs" not in call.arguments or call.get("zero_infinity"):
        return None
    frames, lengths = (torch.as_tensor(call[name]).reshape(-1).tolist() for name in ("input_lengths", "target_lengths"))
    labels = call["targets"].cpu()
    if len(frames) != len(lengths) or (labels.ndim == 1 and sum(lengths) > len(labels)):
        return None
    if labels.ndim == 2:
        texts = [row[:length] for row, length in zip(labels, lengths, strict=False)]
    else:
        texts = list(labels[: sum(lengths)].split(lengths))
    needs = [len(text) + int((text[1:] == text[:-1]).sum()) for text in texts]
    short = [row for row, need in enumerate(needs) if need > frames[row]]
    if not short:
        return None
    row = short[0]
    return call.finding(
        CTC_LENGTH,
        f"a target of {lengths[row]} labels with {needs[row] - lengths[row]} repeats needs {needs[row]} frames, "
        f"but its input has {frames[row]}",
        rows=short if len(needs) == call.context.batch_size else None,
        nan_in=["ctc_loss"],
    )
