"""Errors that the installation, a device or the machine is to blame for, by their text."""

from __future__ import annotations

import re
import socket
from typing import NamedTuple

from lightning_debugkit import source
from lightning_debugkit.codes import Code, all_codes
from lightning_debugkit.environment.version_mismatch import REINSTALL, VERSION_MISMATCH
from lightning_debugkit.findings import Finding, Location, first_line, text_of
from lightning_debugkit.run import exceptions
from lightning_debugkit.run.events import Monitor

HARDWARE_FAILURE = Code(
    "hardware-failure",
    "error",
    detects="ECC, NVLink and network errors of the GPU or NCCL.",
    matters="They are the machine's fault. No change to the code fixes them.",
    example="CUDA error: uncorrectable ECC error encountered",
    fix="resume from the last checkpoint on another node, and report this one; see dmesg and nvidia-smi -q",
    searches=("uncorrectable ECC error encountered", "NCCL error: unhandled system error"),
)
UNSUPPORTED_ON_DEVICE = Code(
    "unsupported-on-device",
    "error",
    detects="An operation or a dtype that a Mac's GPU lacks.",
    matters="The same code runs on the CPU and on CUDA.",
    example="torch.from_numpy(array).to('mps')  # float64",
    fix="use float32, and run what is missing on the CPU",
    searches=("MPS framework doesn't support float64", "not currently implemented for the MPS device"),
)
NO_NETWORK_INTERFACE = Code(
    "no-network-interface",
    "error",
    detects="NCCL or gloo finding no network interface to use.",
    matters="It looks like a broken machine, and is nearly always a setting.",
    example="NCCL_SOCKET_IFNAME=eth0  # on a node that calls it ens5",
    fix="set NCCL_SOCKET_IFNAME or GLOO_SOCKET_IFNAME to a name that `ip link` lists on every node, or unset it",
    searches=("no socket interface found", "Unable to find address for"),
)


class _Known(NamedTuple):
    pattern: str
    code: str
    cause: str
    fix: str = ""


_HALF_ON_CPU = _Known(
    r"not implemented for '(Half|BFloat16)'|MKL FFT doesn't support tensors? of type: Half|Unsupported dtype Half",
    "cuda-unavailable",
    "an operation has no half-precision kernel on the CPU",
    "call .float() on its input, or train in float32 on the CPU",
)
_KNOWN = (
    _Known(
        r"Attempting to deserialize object on (a )?CUDA device",
        "cuda-unavailable",
        "a checkpoint saved on a GPU was loaded without map_location, and that GPU is not available",
        'pass map_location="cpu" to torch.load or load_from_checkpoint',
    ),
    _Known(
        r"Torch not compiled with CUDA enabled",
        "cuda-unavailable",
        "CUDA was asked for, but torch is a CPU build",
        "install a CUDA build of torch, or use the model's own device (self.device in Lightning) instead of 'cuda'",
    ),
    _Known(
        r"Found no NVIDIA driver|driver on your system is too old|No supported gpu backend|No CUDA GPUs are available"
        r"|CUDAAccelerator` can not run",
        "cuda-unavailable",
        "CUDA was asked for, but torch finds no usable GPU",
        'check the driver with nvidia-smi and `debugkit doctor`, or pass accelerator="auto"',
    ),
    _Known(
        r"no kernel image is available|invalid device function",
        "cuda-unavailable",
        "this torch build has no kernels for this GPU's architecture",
        "install a torch build whose torch.cuda.get_arch_list() includes this GPU",
    ),
    _Known(
        r"(is/are|devices are) busy or unavailable",
        "cuda-unavailable",
        "the GPU is busy and does not accept another process",
        "use nvidia-smi to find the process that holds it in exclusive mode, or choose another GPU",
    ),
    _Known(
        r"invalid device ordinal", "visible-devices-ignored", "the code asks for a GPU that this process cannot see"
    ),
    _Known(
        r"MPS Tensor to float64|MPS framework doesn't support float64",
        UNSUPPORTED_ON_DEVICE.name,
        "a Mac's GPU has no float64, which is NumPy's default",
        "make the tensor float32 before it goes to the device, with .float() or .astype('float32')",
    ),
    _Known(
        r"not currently implemented for the MPS device",
        UNSUPPORTED_ON_DEVICE.name,
        "this operation has no kernel for a Mac's GPU",
        "set PYTORCH_ENABLE_MPS_FALLBACK=1 before Python starts, which runs it on the CPU",
    ),
    _Known(
        r"no socket interface found|Unable to find address for",
        NO_NETWORK_INTERFACE.name,
        "the ranks have no network interface to talk over",
    ),
    _Known(r"/dev/shm/nccl-|shared file mapping.*<1455>", "shared-memory-low", "there is no shared memory left"),
    _Known(
        r"launch timed out and was terminated",
        HARDWARE_FAILURE.name,
        "the display driver ended a kernel that ran too long",
        "use a GPU that drives no display, raise the driver's limit (TdrDelay on Windows), or use smaller batches",
    ),
    _Known(
        r"CUDNN_STATUS_(SUBLIBRARY_)?VERSION_MISMATCH|cuDNN version incompatibility",
        VERSION_MISMATCH.name,
        "parts of two versions of cuDNN are loaded",
        "remove the other cuDNN from LD_LIBRARY_PATH (PATH on Windows), so that torch loads the one it came with",
    ),
    _Known(
        r"operator torch(vision|audio)::\w+ does not exist|Couldn't load custom C\+\+ ops"
        r"|compiled with different CUDA (major )?versions"
        r"|undefined symbol: _ZN?K?\d*(c10|at|torch)|Could not load this library: \S*torch",
        VERSION_MISMATCH.name,
        "torchvision, torchaudio or another compiled extension was built for another torch",
        REINSTALL.format("or rebuild it"),
    ),
    _Known(
        r"mixed imports which is not supported",
        VERSION_MISMATCH.name,
        "lightning.pytorch and pytorch_lightning are mixed",
        "import everything from one of the two",
    ),
)
_REMOVED = {
    "torch.utils.ffi": "port the extension to torch.utils.cpp_extension",
    "torch._six": "use the standard library: str, math.inf, collections.abc",
    "torchvision.transforms.functional_tensor": "import torchvision.transforms.functional",
    "torchvision.models.utils": "import load_state_dict_from_url from torch.hub",
    "pytorch_lightning.metrics": "import torchmetrics",
}


class KnownErrorMonitor(Monitor):
    """Explains an error that no change to the step would mend. It does nothing until the run has failed."""

    title = "errors of the environment"
    section = "environment"
    order = 56

    def explain(self, error: Exception) -> Finding | None:
        run = self.run
        cause = run.health.cause(error)
        if exceptions.is_out_of_memory(cause):
            return None
        location = source.user_line(source.frames_of(error))
        if finding := explain_error(cause, location, on_cpu=not run.on_accelerator):
            return self.reporter.record(finding, run.current_step)
        if exceptions.is_hardware(cause):
            first = [link for link in exceptions.chain(cause) if exceptions.is_hardware(link)][-1]
            message = f"the machine failed, not your code ({socket.gethostname()}, {run.device}): {first_line(first)}"
            return self.reporter.record(HARDWARE_FAILURE.finding(message))
        return None


def explain_error(error: BaseException, location: Location | None, *, on_cpu: bool = False) -> Finding | None:
    """The finding for an exception that the installation or the devices are to blame for."""
    table = (*_KNOWN, _HALF_ON_CPU) if on_cpu else _KNOWN
    for link in exceptions.chain(error):
        text = text_of(link)
        for known in table:
            if re.search(known.pattern, text):
                message = f"{known.cause}: {first_line(link)[:200]}"
                return all_codes()[known.code].finding(message, known.fix, severity="error", location=location)
        for name, fix in _REMOVED.items():
            if isinstance(link, ImportError) and name in text:
                message = f"{name} was removed, and this code was written for an older version"
                fix += ", or upgrade the package that imports it"
                return VERSION_MISMATCH.finding(message, fix, severity="error", location=location)
    return None
