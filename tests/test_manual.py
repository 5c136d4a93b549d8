"""The examples, and the code and links in the manual."""

import re
from functools import partial

import pytest
import torch
import torch.nn.functional as F
import yaml

from lightning_debugkit import DebugKit, codes
from lightning_debugkit.probe import registry
from tests.helpers import ROOT, Model, alarms, fit, loader
from tests.processes import in_new_process, start_file

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLES = {
    "check_first": ["0417.png,bad-sample", "0555.png,label-out-of-range", "run finished", "3 samples could not be"],
    "digits": [
        "no problems found",
        "subtract 1 from the labels",
        "squeeze(1)",
        "dataset index 1234",
        "schedule-mismatch",
        "loader",
        "report.html",
    ],
    "device_assert": ["error[label-out-of-range]", "dataset index 123"],
    "hugging_face": ["Stopped for index-out-of-range, in sample 153"],
    "plain_loop": ["Stopped for label-out-of-range, in sample 417"],
    "transformer_nan": ["the divisor is 0", "pooled = (hidden * mask)", "Stopped on sample [77]"],
}


@pytest.mark.parametrize("path", sorted((ROOT / "examples").glob("*.py")), ids=lambda path: path.stem)
def test_examples(path):
    status, output = start_file(path).wait()
    assert status == 0, output
    assert [words for words in EXAMPLES[path.stem] if words not in output] == [], output


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_code_and_links(page, tmp_path, monkeypatch):
    text = page.read_text()
    (tmp_path / "configs").symlink_to(ROOT / "configs")
    codes.built_in_codes()  # they must not be registered in the copy alone
    monkeypatch.setattr(registry, "_rules", {key: dict(checks) for key, checks in registry._rules.items()})
    model = Model()
    model.forward = model.net.forward
    names = {"__name__": "manual", "model": model, "loader": loader(), "epochs": 1, "criterion": F.cross_entropy}
    names["optimizer"] = model.configure_optimizers()
    for block in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        exec(compile(block, page.name, "exec"), names)
    for block in re.findall(r"```yaml\n(.*?)```", text, re.DOTALL):
        DebugKit(**yaml.safe_load(block))
    links = re.findall(r"\]\((?!https?:)([^)#]+)", text)
    assert [link for link in links if not (page.parent / link).exists()] == []
    for file, anchor in re.findall(r"\]\(([\w/.]*)#([\w-]+)\)", text):
        headings = re.findall(r"^#+ (.+)", (page.parent / file if file else page).read_text(), re.MULTILINE)
        assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def with_the_check_of_the_architecture_page():
    (block,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/architecture.md").read_text(), re.DOTALL)
    module = {"__name__": "lightning_debugkit.learning.zero_rate"}
    exec(block, module)
    for rate, count in ((0, 1), (0.1, 0)):
        report = fit(Model(optimizer=partial(torch.optim.SGD, lr=rate)), max_epochs=16)
        assert alarms(report).count("zero-learning-rate") == count


def test_the_check_of_the_architecture_page_works():
    in_new_process(with_the_check_of_the_architecture_page)
