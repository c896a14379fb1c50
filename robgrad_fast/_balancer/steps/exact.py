"""The exact step: J from one backward pass per task."""

from collections.abc import Callable

from torch import Tensor

from ..._arguments import float64_device
from ..._backends import SimplexProblem
from ..._methods.base.presence import Presence
from ..._types import AutoProblem, AutoSolution, Direction
from ..autograd.rows import Row, add_row
from ..inputs.micro_batch import Totals, times
from ..jacobian.accumulator import Accumulator
from ..jacobian.columns import columns_by_device
from .base import Options, Outcome, StepGradients, symmetric, unreached_params


class PerTaskGradients(StepGradients):
    """It uses up the accumulator."""

    def __init__(self, accumulator: Accumulator, totals: Totals, options: Options) -> None:
        super().__init__(options)
        rows, self._slices = accumulator.rows, accumulator.slices
        self._ranks = options.placement.ranks
        self._present = [task for task, present in enumerate(totals.present()) if present]
        self._tasks = len(totals.held)
        self.micro_batches = len(rows) // self._tasks
        self._factors = totals.factors(self._ranks.size) * self.micro_batches
        self._params = options.placement.columns(rows, self._factors)
        if all(entry is None for row in self._params.rows for entry in row):
            raise unreached_params()
        self._heads = columns_by_device(rows)
        self._stacked_gram: Tensor | None = None
        self._direction: Direction = []

    def stacked_gram(self) -> Tensor:
        if self._stacked_gram is None:
            own = self.backend.gram(self._params.rows)
            self._stacked_gram = self._unscale(self._options.placement.whole_gram(own))
            if self._ranks.size > 1:
                self._stacked_gram = symmetric(self._stacked_gram)
        return self._stacked_gram

    def gram(self) -> Tensor:
        if self.micro_batches == 1:
            return self.stacked_gram()
        blocks = self.stacked_gram().reshape(self.micro_batches, self._tasks, -1, self._tasks)
        return symmetric(blocks.sum((0, 2)))

    def combine_stacked(self, weights: Tensor) -> None:
        out = self._params.destination()
        self.stacked_gram()  # the direction is about to overwrite a row
        self._direction = self.backend.combine(self._params.rows, self._ranks.first(weights), out)

    def combine(self, weights: Tensor) -> None:
        self.combine_stacked(weights.repeat(self.micro_batches))

    def reduce_columns(self, rule: Callable[[Tensor], Tensor]) -> None:
        if self.micro_batches > 1:
            raise ValueError("a rule on the columns of J needs independent_batches = False")
        scale = self._options.scale
        self.stacked_gram()  # the direction is about to overwrite a row

        def scaled_rule(block: Tensor) -> Tensor:
            return rule(block) if scale is None else rule(block / scale) * scale

        self._direction = self._params.reduce(self._present, scaled_rule)

    def robgrad(self, problem: SimplexProblem, presence: Presence) -> Tensor:
        if self._ranks.size > 1 or self.micro_batches > 1:
            return super().robgrad(problem, presence)
        if (scale := self._options.scale) is not None:
            problem = problem._replace(alpha=problem.alpha / scale.square())
        out = self._params.destination()
        rows = [self._params.rows[task] for task in presence.tasks]
        self._direction, weights, gram = self.backend.robgrad(rows, problem, out)
        self._stacked_gram = presence.expand_matrix(self._unscale(gram))
        return weights

    def auto_robgrad(self, problem: AutoProblem, presence: Presence) -> AutoSolution:
        if self._ranks.size > 1 or self.micro_batches > 1:
            return super().auto_robgrad(problem, presence)
        problem = problem._replace(gradient_scale=self._options.scale)
        out = self._params.destination()
        rows = [self._params.rows[task] for task in presence.tasks]
        self._direction, solution, gram = self.backend.auto_robgrad(rows, problem, out)
        self._stacked_gram = presence.expand_matrix(self._unscale(gram))
        return solution

    def finish(self, weights: Tensor) -> Outcome:
        gram = self.gram()
        head_weights = times(self._head_weights(weights).repeat(self.micro_batches), self._factors)
        bad_rows = self._nonfinite_rows(self._heads, head_weights, self._slices)
        bad_heads = bad_rows.view(-1, self._tasks).any(0)
        heads: Row = {}
        for columns in self._heads:
            local_weights = head_weights.to(float64_device(columns.leaves[0].device))
            backend, out = self._backend_for(columns), columns.destination()
            heads |= columns.gradients(backend.combine(columns.rows, local_weights, out))
        for part in self._slices:
            add_row(heads, {part.leaf: part.scaled(head_weights).total()})
        gradients = self._params.gradients(self._direction) | self._options.placement.average(heads)
        return Outcome(gradients, gram, gram.diagonal().isfinite() & ~bad_heads)
