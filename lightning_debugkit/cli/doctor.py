"""``debugkit doctor``."""

from __future__ import annotations

from argparse import Namespace
from contextlib import suppress
from importlib import import_module, metadata
from importlib.util import find_spec

from lightning_debugkit.findings import Severity, first_line


def main(arguments: Namespace) -> int:
    try:
        import torch
    except Exception as error:
        print(f"torch cannot be imported: {first_line(error)}\n  fix: reinstall it in a fresh virtual environment")
        return 1
    from lightning_debugkit.environment import devices, installation, known_errors, version_mismatch

    present = [name for name in (*installation.COMPANIONS, "torchmetrics", "lightning") if find_spec(name)]
    findings = list(version_mismatch.built_for_another_torch(present))
    for name in present:
        try:
            import_module(name)
        except Exception as error:
            if not findings:  # the packages that import a broken one fail as well
                message = f"{name} cannot be imported: {first_line(error)}"
                general = version_mismatch.VERSION_MISMATCH.finding(message, version_mismatch.REINSTALL.format(name))
                findings.append(known_errors.explain_error(error, None) or general)
    usable = torch.cuda.is_available()
    findings += devices.device_findings(on_cpu=not usable)
    if installation.gpu_count() and not usable and not findings:
        message = "this machine has a GPU, but torch.cuda.is_available() is False"
        fix = "check nvidia-smi and CUDA_VISIBLE_DEVICES; in Docker, pass --gpus all"
        findings.append(devices.CUDA_UNAVAILABLE.finding(message, fix))

    facts = installation.facts() | {"cuda_available": usable}
    for name in ("pytorch-lightning", *present):
        with suppress(metadata.PackageNotFoundError):
            facts[name] = metadata.version(name)
    print("\n".join(f"{name:<24}{value}" for name, value in facts.items()))
    print("\n" + ("\n\n".join(map(str, findings)) or "No problems found."))
    return int(any(finding.severity is not Severity.NOTE for finding in findings))
