"""A backward that follows the loop over the batches, and so trains on its last batch alone."""

from contextlib import ExitStack

from torch import Tensor

from lightning_debugkit.codes import Code
from lightning_debugkit.compat import never_compiled, newest_node_number, node_number
from lightning_debugkit.learning.base import LearningMonitor, parameters_of
from lightning_debugkit.run.graphs import nodes_behind
from lightning_debugkit.run.steps import Step

LAST_BATCH_ONLY = Code(
    "last-batch-only",
    detects="In a hand-written loop, a backward after the loop over the batches that reaches only the last batch.",
    matters="Each epoch runs the forward pass on every batch, and trains on one.",
    example="losses = [criterion(model(x), y) for x, y in loader]; losses[-1].backward()",
    fix="indent loss.backward() and optimizer.step() into the loop over the batches",
)


class LastBatchMonitor(LearningMonitor):
    """Autograd numbers its nodes in order, which tells the batches that a loss comes from."""

    title = "training on the last batch only"

    def on_start(self) -> None:
        self._on = not self.run.automatic
        self._batches: list[range] = []  # the node numbers of each batch of this epoch
        self._hooks = ExitStack()
        self._odds = 1  # against a loop that picks its hardest batch having picked the last one each time

    def on_batch_start(self, step: Step) -> None:
        self._start = newest_node_number() + 1

    def on_batch_end(self, step: Step) -> None:
        nodes = range(self._start, newest_node_number() + 1)
        # Not `step.training`: after the first epoch, a pass without a backward is taken for validation.
        has_graph = bool(nodes and step.sources and self.run.optimizers)
        if not self._on or (has_graph and step.batch_idx == 0):
            self.on_end()
        if self._on and has_graph:
            if not self._batches:  # no event tells of torch.autograd.grad, with which meta-learning uses a batch
                turn_off = never_compiled(lambda _: setattr(self, "_on", False))
                for weight in filter(lambda item: item.requires_grad, parameters_of(self.run.optimizers)):
                    self._hooks.enter_context(weight.register_hook(turn_off))
            self._batches.append(nodes)
        self.run.sample_next |= self._on and (has_graph or self._odds > 1)

    def on_loss(self, step: Step, loss: Tensor) -> None:
        if self._on and step is self.run.current_step:  # earlier steps without a backward hear of it too
            self.checked("at the first backward")
            count = len(self._batches)
            self._on = count > 1 and self._is_of_last_batch(loss)
            self._odds *= min(count, 100)  # one epoch is never enough: another backward may follow this one
            self.on_end()
            if self._on and self._odds >= 1000:
                self._on = False
                message = f"the epoch computes the loss of {count} batches, but backward() gets only the last one"
                self.reporter.emit(LAST_BATCH_ONLY.finding(message, location=self.users_line()), step)

    def on_end(self) -> None:
        self._batches = []
        self._hooks.close()

    def _is_of_last_batch(self, loss: Tensor) -> bool:
        previous, last = self._batches[-2:]
        nodes = set(nodes_behind([loss]))
        leaves = {node for node in nodes if hasattr(node, "variable")}
        trains_model = not self.optimized.isdisjoint(id(leaf.variable) for leaf in leaves)
        each_has_loss = len(previous) >= len(last)  # batches that only warm up a hidden state have none
        return trains_model and each_has_loss and all(node_number(node) in last for node in nodes - leaves)
