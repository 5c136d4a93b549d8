"""No finding of a call rule depends on what the user calls things."""

from contextlib import suppress

import pytest
import torch

from lightning_debugkit import BatchCheck, DebugKitError
from tests.helpers import data, loader
from tests.labels import faults, test_silent_broadcast, test_swapped_arguments, test_wrong_activation
from tests.labels.cases import fit, model
from tests.renaming import renamed


def findings_of(model, train):
    with suppress(DebugKitError):
        fit(model, train, kit=(kit := BatchCheck()))
    return sorted((finding.code, finding.severity, finding.fix) for finding in kit.report.findings)


def test_programs_with_other_names_get_the_same_codes_severities_and_fixes(tmp_path):
    seed = 0
    copy = renamed(faults, seed, tmp_path)
    assert not hasattr(copy.pretrained_head()[0], "fc")
    for build, code in faults.EXPECTED.items():
        torch.manual_seed(seed)
        expected = findings_of(*build())
        assert code in [found[0] for found in expected]
        torch.manual_seed(seed)
        assert findings_of(*getattr(copy, build.__name__)()) == expected


@pytest.mark.filterwarnings("ignore:Using a target size")
@pytest.mark.parametrize("cases", [test_silent_broadcast, test_swapped_arguments, test_wrong_activation])
def test_losses_with_other_names_get_the_same_warnings(cases, tmp_path):
    for code, faulty, _ in renamed(cases, 0, tmp_path).WARNINGS.values():
        assert (code, "warning") in [found[:2] for found in findings_of(model(faulty), loader(*data(8)))]
