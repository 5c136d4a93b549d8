import lightning
import pytest
import torch

from lightning_debugkit import DebugKit
from lightning_debugkit.environment.version_mismatch import built_for_another_torch
from tests.helpers import Model, loader, only, trainer


def test_a_package_built_for_another_torch(tmp_path, monkeypatch):
    for name, wanted in (("stale", "==1.13.1"), ("fitting", f"=={torch.__version__.partition('+')[0]}")):
        (folder := tmp_path / f"{name}-1.0.dist-info").mkdir()
        (folder / "METADATA").write_text(f"Name: {name}\nVersion: 1.0\nRequires-Dist: torch ({wanted})\n")
    monkeypatch.syspath_prepend(tmp_path)
    (finding,) = built_for_another_torch(["stale", "fitting", "absent"])
    assert finding.message.startswith("stale 1.0 was built for torch 1.13.1")


@pytest.mark.skipif(lightning.__version__.startswith("2.4."), reason="Lightning 2.4 refuses the mix itself")
def test_mixed_lightning_packages():
    import pytorch_lightning as legacy

    trainer(kit := DebugKit(), legacy.callbacks.LambdaCallback()).fit(Model(), loader())
    assert "LambdaCallback from pytorch_lightning" in only(kit.report, "version-mismatch").message
