"""A loop that computes the loss of many batches for each backward, and trains on the last of them alone."""

from __future__ import annotations

from contextlib import ExitStack

from torch import Tensor
from torch.utils.hooks import unserializable_hook

from lightning_debugkit.codes import Code
from lightning_debugkit.compat import never_compiled, newest_node_number, node_number
from lightning_debugkit.learning.base import LearningMonitor, parameters_of
from lightning_debugkit.run.graphs import nodes_behind
from lightning_debugkit.run.run import Run
from lightning_debugkit.run.steps import Step

LAST_BATCH_ONLY = Code(
    "last-batch-only",
    detects="In a plain loop, a backward that again and again reaches only the last of the batches since the one "
    "before: it is indented outside the loop over the batches, or under the condition for accumulating gradients.",
    matters="The forward pass runs on all batches, and the model trains on a few.",
    example="if (i + 1) % 4 == 0: loss.backward(); optimizer.step()",
    fix="call loss.backward() and optimizer.step() for each batch, inside the loop over the batches; to accumulate "
    "gradients, put only step() and zero_grad() under the condition",
    stops_learning=True,
)

_SCALING = ("MulBackward", "DivBackward")
_MAX_GROUP_SIZES = 3
_ENOUGH_ODDS = 1000
"""Against a loop that picks its hardest batch having picked the last one each time."""
_MAX_ODDS_OF_ONE = 100


class LastBatchOnlyMonitor(LearningMonitor):
    """Autograd numbers its nodes in order, which tells the batches that a loss comes from.

    An ordinary loop turns it off with its second backward.
    """

    title = "training on the last batch only"

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._on = not run.automatic
        self._first_node = 0
        self._had_backward = False
        self._graph_sizes: list[int] = []
        """The number of nodes of each batch that has had no backward."""
        self._counts: list[int] = []
        """The number of batches that each backward has come after."""
        self._hooks = ExitStack()

    def on_batch_start(self, step: Step) -> None:
        self._first_node = newest_node_number() + 1
        self._had_backward = False
        if not (self._on and step.batch_idx):
            self._forget_batches()

    def on_loss(self, step: Step, loss: Tensor) -> None:
        if not self._on or step is not self.run.current_step:
            return
        self.checked("in the first updates")
        count = len(self._graph_sizes) + 1
        self._counts.append(count)
        # An epoch's start and end may cut a group short. More variety is a loop that picks its batches.
        is_regular = self._counts[-2:] != [1, 1] and len(set(self._counts)) <= _MAX_GROUP_SIZES
        self._on = is_regular and bool(step.sources) and (count == 1 or self._is_of_this_batch_alone(loss))
        odds_against_chance = min(count, _MAX_ODDS_OF_ONE) ** self._counts.count(count)
        self._had_backward = True
        self._forget_batches()
        if self._on and odds_against_chance >= _ENOUGH_ODDS:
            self._on = False
            message = f"the loop computes the loss of {count} batches, but backward() gets only the last one"
            self.reporter.emit(LAST_BATCH_ONLY.finding(message, location=self.users_line()), step)

    def on_batch_end(self, step: Step) -> None:
        size = newest_node_number() + 1 - self._first_node
        if not (self._on and size and step.training and step.sources and self.run.optimizers):
            return
        self.run.sample_next = True
        if self._had_backward:
            return
        if not self._graph_sizes:
            self._watch_gradients()
        self._graph_sizes.append(size)

    def on_end(self) -> None:
        self._forget_batches()

    def _forget_batches(self) -> None:
        self._graph_sizes = []
        self._hooks.close()

    def _watch_gradients(self) -> None:
        """No event tells of ``torch.autograd.grad``, with which meta-learning uses a batch."""
        turn_off = unserializable_hook(never_compiled(lambda _: setattr(self, "_on", False)))
        for weight in parameters_of(self.run.optimizers):
            if weight.requires_grad:
                self._hooks.enter_context(weight.register_hook(turn_off))

    def _is_of_this_batch_alone(self, loss: Tensor) -> bool:
        nodes = set(nodes_behind([loss]))
        leaves = {node for node in nodes if hasattr(node, "variable")}
        trains_model = not self.optimized.isdisjoint(id(leaf.variable) for leaf in leaves)
        operations = nodes - leaves
        if not trains_model or any(node_number(node) < self._first_node for node in operations):
            return False
        # A batch that only warms up a hidden state has no loss, and so a smaller graph than the loss needs.
        unscaled = [node_number(node) for node in operations if not node.name().startswith(_SCALING)]
        return max(unscaled, default=0) - self._first_node < self._graph_sizes[-1]
