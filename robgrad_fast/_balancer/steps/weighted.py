"""The step of a method that needs no Gram matrix: one backward pass of the weighted sum."""

from collections.abc import Sequence

from torch import Tensor

from ..autograd.rows import Row, take_over
from ..inputs.micro_batch import Batch, times
from ..jacobian.columns import columns_by_device
from .base import Options, Outcome, StepGradients, unreached_params


class SinglePassGradients(StepGradients):
    def __init__(self, batch: Batch, options: Options) -> None:
        super().__init__(options)
        self._batch = batch
        self._ranks = options.placement.ranks
        self._factors = batch.factors(self._ranks.size)

    def gram(self) -> Tensor:
        raise RuntimeError("a method that asks for the Gram matrix must set needs_gram = True")

    def combine(self, weights: Tensor) -> None:
        """The pass is left to `finish`, which also needs it for the heads."""

    def _local_seeds(self, weights: Tensor) -> Tensor:
        seeds, scale = times(weights, self._factors), self._options.scale
        return seeds if scale is None else seeds * scale

    def _pass(self, weights: Tensor, leaves: Sequence[Tensor], retain_graph: bool) -> Row:
        """This rank's part of the weighted gradient."""
        graph = self._batch.graph
        seeds = graph.roots.seeds(self._batch.passes, self._local_seeds(weights))
        return graph.gradients(seeds, leaves, retain_graph)

    def _averaged(self, row: Row) -> Row:
        take_over(row)
        return self._options.placement.average(row)

    def finish(self, weights: Tensor) -> Outcome:
        graph, retain_graph = self._batch.graph, self._options.retain_graph
        if self._options.weigh_heads or not graph.heads:
            row = self._pass(weights, graph.params + graph.heads, retain_graph)
            left = [task for task in graph.losses if task not in self._batch.passes]
        else:
            # This pass ends at the heads, so the trunk is still traversed once.
            row = self._pass(self._head_weights(weights), graph.heads, True)
            row |= self._pass(weights, graph.params, retain_graph)
            left = list(graph.losses)
        if not retain_graph:
            graph.free(left)
        return self._outcome(self._averaged(row), weights)

    def _outcome(self, row: Row, weights: Tensor) -> Outcome:
        if row.keys().isdisjoint(self._options.placement.params):
            raise unreached_params()
        bad = self._nonfinite_rows(columns_by_device([dict(row)]), weights[:1])
        return Outcome(row, None, ~bad[0])
