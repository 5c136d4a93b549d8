"""Targets of the wrong shape or dtype.

torch checks shapes and dtypes on the host, on every device. So those rules only explain a call that has failed,
and cannot disagree with the installed version.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from lightning_debugkit.codes import Code
from lightning_debugkit.findings import Finding
from lightning_debugkit.labels.batch_of_one import squeeze_failed
from lightning_debugkit.labels.class_count_mismatch import CLASS_COUNT_MISMATCH
from lightning_debugkit.labels.label_out_of_range import head_of
from lightning_debugkit.labels.regression_on_labels import (
    REGRESSION_LOSSES,
    REGRESSION_ON_LABELS,
    has_class_like_target,
)
from lightning_debugkit.labels.swapped_arguments import swapped_arguments
from lightning_debugkit.probe.call import Call, dtype, is_integral, shape
from lightning_debugkit.probe.registry import rule

TARGET_SHAPE = Code(
    "target-shape",
    "error",
    detects="Targets whose shape does not fit the predictions: `(N, 1)` or `(N, 1, H, W)` labels, one-hot integers, "
    "RGB masks, `(N, T, C)` logits that were not permuted, unequal batch sizes.",
    matters="torch's message does not say where the shapes came from, or how to make them match.",
    example="F.cross_entropy(logits, y[:, None])",
    fix="make the target's shape that of the logits without their class dimension",
    searches=(
        "multi-target not supported",
        "0D or 1D target tensor expected",
        "only batches of spatial targets supported",
        "Expected input batch_size to match target batch_size",
        "Expected target size",
        "Target size must be the same as input size",
    ),
)
TARGET_DTYPE = Code(
    "target-dtype",
    "error",
    detects="Float or int32 class ids, integer targets for a binary loss, and data of another dtype than the weights.",
    matters="The message names C++ scalar types, and often states them the wrong way round.",
    example="F.cross_entropy(logits, y.float())",
    fix="use int64 for class ids, and the model's dtype for everything else",
    searches=(
        "expected scalar type Long but found Float",
        "result type Float can't be cast to the desired output type Long",
        "mat1 and mat2 must have the same dtype",
        "Found dtype Double but expected Float",
    ),
)

_BINARY = ("binary_cross_entropy", "binary_cross_entropy_with_logits")
_ELEMENTWISE = (*_BINARY, *REGRESSION_LOSSES, "kl_div", "soft_margin_loss")
_PRODUCTS = ("linear", "bilinear", "matmul", "mm", "addmm", "multi_head_attention_forward")
_LAYERS = ("lstm", "gru", "rnn_tanh", "rnn_relu", "batch_norm", "layer_norm", "group_norm")
_CONVOLUTIONS = tuple(f"conv{kind}{n}d" for kind in ("", "_transpose") for n in (1, 2, 3))
_CASTS = {torch.float32: "float()", torch.float64: "double()", torch.float16: "half()", torch.bfloat16: "bfloat16()"}


@rule("cross_entropy", "nll_loss", "multi_margin_loss", when="failed")
def class_loss_failed(call: Call) -> Finding | None:
    logits = call["input"]
    target = call["target"]
    if logits.device != target.device or logits.ndim == 0:
        return None
    if cause := swapped_arguments(call) or squeeze_failed(call):
        return cause
    expected = logits.shape[:1] + logits.shape[2:] if logits.ndim > 1 else torch.Size()
    soft = call.name == "cross_entropy" and target.shape == logits.shape and target.is_floating_point()
    if target.shape != expected and not soft:
        reason, fix = _class_shape(logits, target, expected, call.context.batch_size)
        return _shape_finding(call, reason, fix)
    # torch takes uint8 labels for a batch of vectors, but not for images.
    accepted = target.dtype == torch.int64 or (target.dtype == torch.uint8 and "Byte" not in str(call.error))
    if not soft and not accepted:
        message = f"{call.name} needs int64 class ids, but the target is {dtype(target)}"
        return call.finding(TARGET_DTYPE, message, _as_class_ids(target, "target"))
    weight = call.get("weight")
    width = logits.shape[min(1, logits.ndim - 1)]
    if not isinstance(weight, Tensor) or weight.numel() == width:
        return None
    message = f"the head has {width} outputs, but {call.name} got {weight.numel()} class weights"
    fix = f"give the loss {width} weights, one for each class, also for a class that this split does not have"
    return call.finding(CLASS_COUNT_MISMATCH, message, fix, head=head_of(call, logits, width))


def _as_class_ids(values: Tensor, expression: str) -> str:
    """How to make class ids of these values. A bare ``long()`` would turn every fraction into class 0."""
    if values.dtype == torch.int64:
        return f"pass {expression}"
    if not values.is_floating_point() or bool((values == values.round()).all()):
        return f"pass {expression}.long()"
    scaled = values.float() * 255
    if values.max() <= 0.5 and (scaled - scaled.round()).abs().max() < 1e-3:
        return f"pass ({expression} * 255).round().long(): the labels were divided by 255, as ToTensor does"
    return "these are not whole numbers: threshold a mask, stop rescaling or blending labels, or use a regression loss"


def _class_shape(logits: Tensor, target: Tensor, expected: torch.Size, samples: int | None) -> tuple[str, str]:
    for dim in (1, -1):
        if target.ndim > 1 and target.shape[dim] == 1 and target.squeeze(dim).shape == expected:
            fix = _as_class_ids(target, f"target.squeeze({dim})")
            return "the labels have an extra dimension of size 1", fix
    if logits.ndim == target.ndim == 4:
        for dim in (1, -1):
            colours = target.shape[dim] in (3, 4) and target.select(dim, 0).shape == expected
            if colours and (target.shape != logits.shape or target.max() > 1):
                return "the mask has colour channels", "map each colour to a class id, giving a mask of shape (N, H, W)"
    if target.shape == logits.shape and logits.ndim > 1:
        if logits.ndim == 2 and (target.count_nonzero(1) > 1).any():
            return "a sample has several labels", "for yes/no labels, use BCEWithLogitsLoss with target.float()"
        return "the labels look one-hot", "pass target.argmax(1), or target.float() as class probabilities"
    if logits.ndim > 2 and target.shape == logits.shape[:-1]:
        order = ", ".join(map(str, [0, logits.ndim - 1, *range(1, logits.ndim - 1)]))
        return "the classes come last, and torch wants them in the second dimension", f"pass logits.permute({order})"
    if logits.ndim == 1:
        return "the logits have no class dimension", "use one output per class, or BCEWithLogitsLoss for a single one"
    if target.numel() == expected.numel():
        sizes = -1 if len(expected) == 1 else tuple(expected)
        return "the same labels in another layout", f"pass target.reshape({sizes})"
    fewer, more = sorted((target.numel(), expected.numel()))
    is_sequence = len(expected) == target.ndim < 3
    if samples and is_sequence and more - fewer == samples < fewer / 2 and not fewer % samples:
        fix = "for next-token prediction, score logits[:, :-1] against labels[:, 1:]"
        return "the sequences differ by one position, as when only one side is shifted", fix
    if target.shape[:1] != logits.shape[:1]:
        return "the batch sizes differ", _for_other_rows(target, samples)
    if target.ndim == 1:
        fix = "give the head one vector for each sample: take the last time step with [:, -1], or pool or flatten first"
        return "there is one label for each sample, and the logits have further dimensions", fix
    if target.ndim == len(expected) == 3:
        return "the sizes differ", "pass F.interpolate(logits, size=target.shape[-2:])"
    return f"torch expects a target of shape {tuple(expected)}", f"give the target the shape {tuple(expected)}"


def _for_other_rows(target: Tensor, samples: int | None) -> str:
    if target.shape[:1] == (samples,):
        return (
            f"keep the {samples} samples in the predictions' first dimension: correct the operation that changes it. "
            "In place of view(-1, n), use x.flatten(1) and give the next layer that size; give pad_sequence and an RNN "
            "batch_first=True, and take [:, -1] of its output, or [-1] of its h_n"
        )
    return "size the target by this batch and not by a fixed batch size, and flatten and shift both sides alike"


@rule(*_ELEMENTWISE, when="failed")
def elementwise_loss_failed(call: Call) -> Finding | None:
    scores = call["input"]
    target = call["target"]
    if scores.device != target.device:
        return None
    if cause := swapped_arguments(call) or squeeze_failed(call):
        return cause
    if scores.shape != target.shape and "size" in str(call.error).lower():
        cast = "" if target.is_floating_point() else ".float()"
        if scores.numel() == target.numel():
            fix = matching_call(scores, target, cast)
        elif scores.shape[:1] + scores.shape[2:] == target.shape:
            # Hugging Face models choose their loss by the dtype of the labels.
            fix = "for class ids, pass target.long() and use cross_entropy; for yes/no or an amount, use one output"
        elif scores.shape[:1] != target.shape[:1]:
            fix = _for_other_rows(target, call.context.batch_size)
        else:
            fix = f"change the model's last layers to give {shape(target)}, or the target to {shape(scores)}"
        return _shape_finding(call, "this loss compares element by element", fix)
    if scores.dtype != target.dtype and any(word in str(call.error).lower() for word in ("type", "bool")):
        return _target_dtype(call)
    return None


@rule("huber_loss", "mse_loss", "smooth_l1_loss", "soft_margin_loss")
def backward_will_fail_on_dtype(call: Call) -> Finding | None:
    """Some losses accept a target of another dtype, and may fail only in backward."""
    if call["input"].dtype == call["target"].dtype or not call["input"].requires_grad:
        return None
    return _target_dtype(call, backward_error="Found dtype")


def _target_dtype(call: Call, **evidence: Any) -> Finding:
    scores = call["input"]
    target = call["target"]
    fix = f"pass target.{_CASTS.get(scores.dtype, 'float()')}"
    if call.name in REGRESSION_LOSSES and is_integral(target) and has_class_like_target(call):
        fix = f"{REGRESSION_ON_LABELS.fix}; if they are amounts, {fix}"
    return call.finding(
        TARGET_DTYPE,
        f"{call.name} got a target of dtype {dtype(target)} for {dtype(scores)} predictions",
        fix,
        **evidence,
    )


def matching_call(scores: Tensor, target: Tensor, cast: str = "") -> str:
    """The call that gives a target the shape of predictions with as many elements. It also needs the ``cast``."""
    also = f" and target{cast}" if cast else ""
    for dim in (1, -1):
        if target.ndim and target.unsqueeze(dim).shape == scores.shape:
            return f"pass prediction.squeeze({dim}){also}, or target.unsqueeze({dim}){cast}"
        if scores.ndim and scores.unsqueeze(dim).shape == target.shape:
            return f"pass target.squeeze({dim}){cast}"
    return f"pass target.reshape(prediction.shape){cast}"


def _shape_finding(call: Call, reason: str, fix: str) -> Finding:
    scores = call["input"]
    target = call["target"]
    return call.finding(
        TARGET_SHAPE,
        f"{call.name} got a target of shape {shape(target)} for predictions of shape {shape(scores)}",
        fix,
        head=call.origin(scores).layer,
        notes=[reason],
    )


@rule(*_PRODUCTS, *_LAYERS, *_CONVOLUTIONS, when="failed")
def data_dtype_differs(call: Call) -> Finding | None:
    weights = [t for _, t in call.tensors() if (held := call.origin(t).held) and held.kind == "parameter"]
    data = [t for _, t in call.tensors() if not call.origin(t).held]
    if not weights or not data or data[0].dtype == weights[0].dtype or "type" not in str(call.error).lower():
        return None
    # The dtype may be the model's own doing, or a sign that these are labels or ids in the place of features.
    are_features = data[0].is_floating_point() or set(weights[0].shape[:2]) & set(data[0].shape[1:])
    if data[0].device != weights[0].device or call.origin(data[0]).learned or not are_features:
        return None
    scale = " and scale images by 1/255" if data[0].dtype == torch.uint8 else ""
    return call.finding(
        TARGET_DTYPE,
        f"{dtype(data[0])} data reached a layer with {dtype(weights[0])} weights",
        f"convert the data with .{_CASTS.get(weights[0].dtype, 'float()')}{scale}, best in the dataset",
    )


@rule("embedding", "embedding_bag", "one_hot", when="failed")
def ids_are_not_integers(call: Call) -> Finding | None:
    ids = call.get("input")
    if not isinstance(ids, Tensor) or ids.dtype == torch.int64 or (ids.dtype == torch.int32 and call.name != "one_hot"):
        return None
    message = f"{call.name} needs int64 ids, but got {dtype(ids)}"
    fix = "pass ids.long()"
    if ids.is_floating_point() and ids.frac().any():
        fix = "these are not whole numbers, so they are no ids: pass the ids, or use nn.Linear for features"
    return call.finding(TARGET_DTYPE, message, fix)
