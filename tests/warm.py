"""What the test processes do once, before they fork."""

import gc
from functools import cache

import torch._dynamo  # noqa: F401
from lightning.fabric.utilities import registry

from lightning_debugkit import check, cli, watch  # noqa: F401
from lightning_debugkit.adapters import check_loop, check_script  # noqa: F401
from lightning_debugkit.report import html
from lightning_debugkit.run import monitors
from tests import helpers  # noqa: F401

monitors.built_in()
html._environment().get_template("report.html")
registry.entry_points = cache(registry.entry_points)  # each Trainer would read the metadata of all installed packages
gc.freeze()  # or each full collection, and each search for an optimizer, would go through all of torch's objects
