"""What the values on a failing line show to be wrong."""

from __future__ import annotations

import ast
import re
from collections.abc import Mapping
from dataclasses import replace
from operator import itemgetter

import numpy as np
import torch
from torch import Tensor, nn

from lightning_debugkit.errors import advice, shapes, syntax
from lightning_debugkit.errors.assignments import assignments
from lightning_debugkit.errors.line import Cause, FailingLine, Operand
from lightning_debugkit.errors.trail import Edit
from lightning_debugkit.errors.values import UNKNOWN, members
from lightning_debugkit.trees import is_a

_RETURN_PAIRS = (nn.RNNBase, nn.MultiheadAttention)
_ARGUMENT_COUNTS = {nn.MSELoss.__module__: 2, nn.ReLU.__module__: 1}
"""The tensors that torch's losses and activations are applied to."""
_NEEDS_TENSOR = re.compile(r"Tensor|invalid combination of arguments|indices must be .* not tuple")
_MAIN_OUTPUTS = ("logits", "out", "last_hidden_state")


def find(line: FailingLine) -> Cause | None:
    by_value = (_class_called, _unpacked_mapping, _missing_key)
    by_shape = (shapes.of_layer, shapes.of_token_ids, shapes.of_reshape, shapes.of_two_operands)
    for finder in (*by_value, *by_shape, advice.for_message, _not_a_tensor, _missing_attribute):
        if cause := finder(line):
            return cause
    return None


def _class_called(line: FailingLine) -> Cause | None:
    for call in map(line.maker, filter(None, [line.failing, *line.operands])):
        if not is_a(call.callee, type) or call.callee.__module__ not in _ARGUMENT_COUNTS:
            continue
        given = [item.value for item in call.operands()[1:] if not isinstance(item.code.parent, ast.keyword)]
        are_tensors = all(is_a(item, (Tensor, call.callee)) or item is UNKNOWN for item in given)
        if are_tensors and len(given) == _ARGUMENT_COUNTS[call.callee.__module__]:
            fix = syntax.changed([call.code], str(call.code).replace("(", "()(", 1))
            return Cause(fix, f"{call} builds a layer, and does not apply one", call.code.location, is_certain=True)
    return None


def _unpacked_mapping(line: FailingLine) -> Cause | None:
    for operand in line.operands:
        whole = line.maker(operand)
        if type(operand.value) is str and is_a(whole.value, Mapping) and operand.value in members(whole.value):
            return Cause(f"take the values of {whole} by key", "unpacking it gives its keys", whole.code.location)
    return None


def _missing_key(line: FailingLine) -> Cause | None:
    if not (isinstance(line.error, KeyError) and isinstance(line.node, ast.Subscript)):
        return None
    return Cause(
        "add this key where the table is made, or use one that is there, in its spelling and type: a tensor needs "
        ".item(), a line of a file needs .strip(), and keys from JSON are strings"
    )


def _not_a_tensor(line: FailingLine) -> Cause | None:
    """A container or an array where a tensor is needed. The error names its type."""
    lacks_method = isinstance(line.error, AttributeError) and hasattr(Tensor, line.error.name or "")
    if not (lacks_method or (isinstance(line.error, TypeError) and _NEEDS_TENSOR.search(line.text))):
        return None
    named = re.findall(r"\w+", line.text.partition(" indices must be")[0])
    for operand in line.operands:
        value = operand.value
        kind = type(value).__name__
        if kind in named and kind != "Size" and (is_a(value, np.ndarray) or members(value)):
            return replace(_to_tensor(line, operand), because=f"{operand} is of type {kind}, and no tensor")
    if any(type(given) is tuple for _, given in line.layers):
        fix = "take the layer that gives it out of any nn.Sequential, and call it in forward: `output, _ = layer(x)`"
        return Cause(fix, "a layer has got a tuple, as an LSTM, a GRU or an attention layer gives")
    return None


def _to_tensor(line: FailingLine, operand: Operand) -> Cause:
    code = operand.code
    held = members(operand.value)
    tensors = [key for key, item in held.items() if is_a(item, Tensor)]
    meant = [key for key in _MAIN_OUTPUTS if key in tensors][:1] or tensors
    call = line.failing.code if line.failing and line.is_own else code
    if is_a(operand.value, np.ndarray):
        edit = Edit(call, [code], f"torch.as_tensor({code})", torch.as_tensor)
    elif len(meant) == 1 or (meant and is_a(line.maker(operand).callee, _RETURN_PAIRS)):
        edit = Edit(call, [code], code.followed_by(f"[{meant[0]!r}]"), itemgetter(meant[0]))
    elif all(type(item) is str for item in held.values()):
        return Cause("a DataLoader leaves strings as they are: return class ids or token ids from the dataset")
    else:
        return Cause(
            f"take from {operand} the member that is meant (of a max: .values or .indices), or join them with "
            "torch.stack; if each sample has a Python list there, return torch.tensor(values) from the dataset"
        )
    return Cause(f"use `{edit.text}` in place of {operand}", edit=edit)


def _missing_attribute(line: FailingLine) -> Cause | None:
    if not (isinstance(line.error, AttributeError) and isinstance(line.node, ast.Attribute) and line.operands):
        return None
    owner = line.operands[0]
    name = line.node.attr
    if name not in line.text or owner.value is UNKNOWN:
        return None
    for place, _ in assignments(owner.value, name):
        fix = f"see that line {place.line} runs first, or set {name} in __init__"
        if line.in_lightning and place.function == "setup":
            fix += "; the stage that setup gets is 'fit', 'validate', 'test' or 'predict'"
        return Cause(fix, f"{place}, which sets it, has not run")
    if str(owner.code) == "self":
        return Cause(f"correct the name, or assign self.{name} in __init__")
    return Cause(f"correct the name, or make {owner} an object that has {name}")
