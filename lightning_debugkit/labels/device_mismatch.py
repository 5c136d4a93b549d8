"""Operands on different devices."""

from __future__ import annotations

from torch import Tensor, nn
from torchmetrics import Metric

from lightning_debugkit.codes import Code
from lightning_debugkit.findings import Finding
from lightning_debugkit.probe.call import Call, shape
from lightning_debugkit.probe.registry import rule
from lightning_debugkit.run.inventory import Held
from lightning_debugkit.trees import path_name

DEVICE_MISMATCH = Code(
    "device-mismatch",
    "error",
    detects="An operand on the wrong device, and why: a plain tensor attribute, modules or metrics in a plain list or "
    "dict, a batch or a model that was not moved, a tensor made without `device=`.",
    matters="torch names the two devices, but not the tensor.",
    example="self.scale = torch.ones(8)  # in __init__, in place of register_buffer",
    fix="register the tensor or module, or create it on the device of the tensor that it is used with",
    searches=(
        "Expected all tensors to be on the same device",
        "Input type (torch.cuda.FloatTensor) and weight type (torch.FloatTensor) should be the same",
        "Encountered different devices in metric calculation",
    ),
)

_FACTORIES = {"zeros", "ones", "full", "empty", "tensor", "as_tensor", "arange", "linspace", "eye"}
_FACTORIES |= {"rand", "randn", "randint", "randperm"}


@rule("*", when="failed")
def operands_share_a_device(call: Call) -> Finding | None:
    tensors = [tensor for _, tensor in call.tensors()]
    devices = sorted({str(tensor.device) for tensor in tensors}, key=lambda name: name == "cpu")
    if len(devices) < 2 or not any(word in str(call.error) for word in ("device", "should be the same")):
        return None
    strays = [tensor for tensor in tensors if str(tensor.device) == devices[-1]]
    stray = max(strays, key=lambda tensor: (tensor.ndim > 0, _holder(call, tensor) is not None))
    if held := _holder(call, stray):
        what = f"the {held.kind} {held.name}"
        if call.origin(stray).held is None:
            what = f"a tensor computed from {what}"
        reason, fix = _explain_held(call, stray, held)
    else:
        what, reason, fix = _explain_loose(call, stray)
    return call.finding(
        DEVICE_MISMATCH,
        f"{what} is on {devices[-1]}, but {call.name} got it together with a tensor on {devices[0]}",
        fix,
        module=held and held.layer,
        notes=[reason],
        attribute=held and held.name,
    )


@rule(Metric, when="failed")
def metric_was_moved(call: Call) -> Finding | None:
    device = next((tensor.device for _, tensor in call.tensors()), call.owner.device)
    if device == call.owner.device or "device" not in str(call.error):
        return None
    name = call.context.inventory.name_of(call.owner)
    return call.finding(
        DEVICE_MISMATCH,
        f"metric {name or type(call.owner).__name__} is on {call.owner.device}, but its inputs are on {device}",
        "move it with .to(device), or make it an attribute of the model; hold several in a MetricCollection",
        module=name,
    )


def _holder(call: Call, tensor: Tensor) -> Held | None:
    origin = call.origin(tensor)
    return origin.held or origin.made_of


def _explain_held(call: Call, stray: Tensor, held: Held) -> tuple[str | None, str]:
    """Why a tensor of the module's was not moved, and the fix."""
    if held.container:
        fix = f"make {held.container} an nn.ModuleList, nn.ModuleDict or nn.Module, with its tensors in register_buffer"
        return f".to() does not look inside {held.container}, which is no nn.Module", fix
    if held.kind == "attribute":
        name = held.name.removeprefix(f"{held.layer}.")
        reason = "it is a plain attribute, and .to() moves only parameters and buffers"
        return reason, f"use self.register_buffer({name!r}, ...) in place of the assignment"
    if all(weight.device == stray.device for weight in call.context.inventory.layers[""].parameters()):
        return "so is the whole model", "move the model before you make its optimizer: model.to(device)"
    return None, "create the layer before the model is moved, as in __init__, so that it is moved and optimized with it"


def _explain_loose(call: Call, stray: Tensor) -> tuple[str, str | None, str]:
    """What to call a tensor that the module does not hold, why it was not moved, and the fix."""
    origin = call.origin(stray)
    if origin.carried:
        fix = (
            "move it with .to(device). Lightning moves a batch of your own class only if that has a .to method, or in "
            "transfer_batch_to_device"
        )
        return path_name(next(iter(origin.carried)).path), None, fix
    what = f"a tensor of shape {shape(stray)}"
    if isinstance(stray, nn.Parameter):
        fix = "create the layer in __init__ and assign it to self, so that it is moved and optimized with the model"
        return what, "it is a weight that the module does not hold", fix
    reason = f"it comes from {origin.op} at {origin.location}" if origin.location else None
    how = "create it with device=x.device" if origin.op in _FACTORIES else "move it with .to(x.device)"
    return what, reason, f"{how}, where x is a tensor that is on the right device, such as the input"
