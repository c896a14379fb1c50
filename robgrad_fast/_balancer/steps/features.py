"""Task gradients compared at a shared representation, so that the trunk is traversed once."""

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import Node, get_gradient_edge

from ..autograd.graph import Graph
from ..autograd.roots import Seeds, Start
from ..autograd.rows import Row
from ..autograd.topology import name_of, walk
from ..inputs.micro_batch import MicroBatch
from ..inputs.reader import LocalInput
from ..jacobian.accumulator import Accumulator
from ..jacobian.linear_head import LinearHead
from ..parallel.collectives import symmetric
from ..record import StepRecord
from .base import Step, StepKind
from .weighted import WeightedStep


class FeaturesKind(StepKind):
    def check(self, local: LocalInput) -> None:
        if local.features is None:
            return
        if not self._method._takes_features():
            raise ValueError(
                f"{type(self._method).__name__} needs every entry of J, which features= does not "
                "form: call backward() without features="
            )
        if local.earlier_micro_batches:
            raise ValueError(
                "features cannot follow accumulate(), since the earlier micro-batches' features "
                "are gone: leave it out, or call backward() for each micro-batch"
            )
        _refuse_hidden_heads(local.features, local.graph)

    def open(self, batch: MicroBatch, accumulator: Accumulator) -> Step | None:
        return None if batch.features is None else FeaturesStep(batch, accumulator, self._options)


def _refuse_hidden_heads(features: list[Tensor], graph: Graph) -> None:
    """If one function returns the features and the heads' outputs, they are siblings in the graph,
    and the gradients at the features lack what comes through the heads."""
    edges = {(feature.grad_fn, feature.output_nr) for feature in features}
    if not (makers := {node for node, _ in edges if isinstance(node, BackwardCFunction)}):
        return
    used = {(loss.grad_fn, loss.output_nr) for loss in graph.losses.values()}
    seen: set[Node] = set()
    for loss in graph.losses.values():
        used.update(edge for node in walk(loss.grad_fn, seen) for edge in node.next_functions)
    for node, _ in used - edges:
        if node is not None and node in makers:
            raise ValueError(
                f"features is one of several outputs of {name_of(node)}, which hides whether the "
                "others come from it: run the heads outside the compiled or checkpointed part, "
                "and under DistributedDataParallel leave out find_unused_parameters"
            )


class FeaturesStep(WeightedStep):
    """One short pass per task gives G. The weighted sum is then passed in full, so that a path
    which bypasses the features gets its gradient too."""

    kind = "features"
    _gram: Tensor | None = None

    def gram(self) -> Tensor:
        if self._gram is None:
            self._gram = self._all_ranks_gram()
        return self._gram

    def _all_ranks_gram(self) -> Tensor:
        gram, ranks = self._local_gram(self._batch.features or []), self._ranks
        on_any_rank = ranks.any(torch.tensor([gram is not None], device="cpu"))
        if gram is None and not on_any_rank:
            raise ValueError(
                "losses do not depend on features: pass the very tensors that the heads read, and "
                "with torch.compile, compile the trunk and the heads apart"
            )
        if gram is None:
            gram = self._losses.new_zeros(len(self._losses), len(self._losses))
        # Each rank's features are columns of their own, and a task's loss is the ranks' mean.
        gram = self._batch.loss_scale.unscale_gram(ranks.sum(gram))
        return gram if ranks.size == 1 else symmetric(gram) / ranks.size**2

    def _local_gram(self, features: list[Tensor]) -> Tensor | None:
        """None if no loss of this rank depends on the features."""
        batch, multipliers = self._batch, self._batch.loss_multipliers()
        seeds = {task: batch.loss_scale.scale(multipliers[task]) for task in batch.shares}
        head = LinearHead.find(batch.graph, seeds)
        if head and any(get_gradient_edge(feature).node in head.nodes for feature in features):
            head = None
        if head:
            head.run(seeds)
            if (gram := head.gram_at(features, len(batch.tasks), self.backend)) is not None:
                return gram
        return self._gram_from_passes(features, seeds, head)

    def _gram_from_passes(
        self, features: list[Tensor], seeds: Seeds, head: LinearHead | None
    ) -> Tensor | None:
        graph, reached = self._batch.graph, False
        rows: list[list[Tensor | None]] = [[None] * len(features) for _ in self._batch.tasks]
        for task, seed in seeds.items():
            start = head.start(task) if head else graph.roots.start({task: seed})
            found = self._pass_to(features, task, start)
            rows[task] = [found.get(feature) for feature in features]
            reached |= bool(found)
        return self.backend.gram(rows) if reached else None

    def _pass_to(self, features: list[Tensor], task: int, start: Start) -> Row:
        with self._batch.graph.masked_to([task]):
            found = self._batch.graph.gradients_at(start, features)
        return {feature: gradient.to_dense() for feature, gradient in found.items()}

    def finish(self, weights: Tensor) -> tuple[Row, StepRecord]:
        gradients, record = super().finish(weights)
        return gradients, record._replace(gram=self._gram)

    def _task_norms(self, record: StepRecord) -> Tensor | None:
        """Below the features the tasks cannot be told apart, so there they share the blame."""
        norms = super()._task_norms(record)
        if norms is None or not norms.isfinite().all():
            return norms
        return norms + self._unchecked_norm()
