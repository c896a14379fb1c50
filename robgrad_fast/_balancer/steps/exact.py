"""The exact step: J is held in full, one row per task."""

from collections.abc import Mapping

from torch import Tensor

from ..._arguments import check_task_count
from ..._backends import SimplexProblem
from ..._methods.base.gradients import WholeJacobian
from ..._methods.base.large_state import LargeStateMethod
from ..._methods.base.presence import Presence
from ..._types import AutoProblem, AutoSolution, Direction
from ..autograd.graph import unreached_params
from ..autograd.rows import Row, add_row
from ..inputs.micro_batch import MicroBatch, multiply
from ..inputs.reader import LocalInput
from ..jacobian.accumulator import Accumulator
from ..jacobian.weighted_sum import combine_rows, deferred_pass, head_weights, retained_pass
from ..jacobian.whole import direction_columns, whole_jacobian
from ..options import Options
from ..parallel.collectives import symmetric
from ..record import StepRecord
from ..scaling import ColumnRule
from .base import Step, StepKind


class ExactKind(StepKind):
    def check(self, local: LocalInput) -> None:
        if self._method.needs_gram and local.features is None:
            local.placement.check_gram()
        if self._method._needs_jacobian and isinstance(self._method, LargeStateMethod):
            local.placement.check_whole_jacobian()
        if local.earlier_micro_batches and self._method._independent_batches:
            micro_batches = local.earlier_micro_batches + (1 if local.last else 2)
            check_task_count("the micro-batches together", micro_batches * len(local.losses))

    def open(self, batch: MicroBatch, accumulator: Accumulator) -> Step:
        return ExactStep(batch, accumulator, self._options)


class ExactStep(Step):
    """Runs the per-task passes at once. It takes the accumulator's rows, and may overwrite them."""

    kind = "exact"

    def __init__(self, batch: MicroBatch, accumulator: Accumulator, options: Options) -> None:
        super().__init__(batch, accumulator, options)
        self._can_fuse = self._ranks.size == 1
        self._deferred = self._run_passes()
        self.micro_batches = len(accumulator.rows) // len(batch.tasks)
        # The list is repeated, so that it has an entry for each row.
        self._corrections = batch.totals.rank_corrections(self._ranks.size) * self.micro_batches
        # This takes the compared parameters out of the rows, and leaves the heads in them.
        self._jacobian = batch.placement.columns(
            accumulator.rows, self._corrections, batch.totals.reach
        )
        if self._jacobian.is_empty():
            raise unreached_params()
        self._can_fuse &= self.micro_batches == 1
        self._stacked_gram: Tensor | None = None
        self._direction: Direction = []
        self._head_norms: Tensor | float = 0.0

    def _run_passes(self) -> list[Tensor]:
        """Fills the accumulator's rows, and returns the heads that they leave out."""
        batch = self._batch._replace(retain_graph=True) if self._batch.retained else self._batch
        return self._accumulator.add_rows(batch)

    def gram(self) -> Tensor:
        if self.micro_batches == 1:
            return self.stacked_gram()
        tasks = len(self._batch.tasks)
        return symmetric(
            self.stacked_gram().reshape(self.micro_batches, tasks, -1, tasks).sum((0, 2))
        )

    def stacked_gram(self) -> Tensor:
        if self._stacked_gram is None:
            gram = self._batch.placement.whole_gram(self.backend.gram(self._jacobian.rows))
            self._stacked_gram = self._batch.loss_scale.unscale_gram(gram)
        return self._stacked_gram

    def combine(self, weights: Tensor) -> None:
        self.combine_stacked(self._for_each_row(weights))

    def combine_stacked(self, weights: Tensor) -> None:
        self.stacked_gram()  # the direction is about to overwrite a row
        weights, out = self._ranks.first(weights), self._jacobian.destination()
        self._direction = self.backend.combine(self._jacobian.rows, weights, out)

    def reduce_columns(self, rule: ColumnRule) -> None:
        if self.micro_batches > 1:
            raise ValueError("a rule on the columns of J needs independent_batches = False")
        self.stacked_gram()  # the direction is about to overwrite a row
        rule = self._batch.loss_scale.column_rule(rule)
        self._direction = self._jacobian.reduce(self._presence.tasks, rule)

    def whole_jacobian(self) -> WholeJacobian:
        return whole_jacobian(self._jacobian, self._batch)

    def set_direction(self, direction: Mapping[str, Tensor]) -> None:
        self.stacked_gram()  # J is about to be dropped
        self._jacobian = direction_columns(direction, self._batch.placement)
        (self._direction,) = self._jacobian.rows

    def robgrad(self, problem: SimplexProblem, presence: Presence) -> Tensor:
        if not self._can_fuse:
            return super().robgrad(problem, presence)
        problem, out = self._batch.loss_scale.simplex_problem(problem), self._jacobian.destination()
        rows = [self._jacobian.rows[task] for task in presence.tasks]
        self._direction, weights, gram = self.backend.robgrad(rows, problem, out)
        self._stacked_gram = presence.expand_matrix(self._batch.loss_scale.unscale_gram(gram))
        return weights

    def auto_robgrad(self, problem: AutoProblem, presence: Presence) -> AutoSolution:
        if not self._can_fuse:
            return super().auto_robgrad(problem, presence)
        problem, out = self._batch.loss_scale.auto_problem(problem), self._jacobian.destination()
        rows = [self._jacobian.rows[task] for task in presence.tasks]
        self._direction, solution, gram = self.backend.auto_robgrad(rows, problem, out)
        self._stacked_gram = presence.expand_matrix(self._batch.loss_scale.unscale_gram(gram))
        return solution

    def finish(self, weights: Tensor) -> tuple[Row, StepRecord]:
        record = self._record(weights, self.gram())
        direction = self._jacobian.gradients(self._direction)
        self._jacobian.rows = []  # before the last pass needs memory
        heads = self._head_gradients(head_weights(weights, self._options.weigh_heads))
        if self._batch.retained:
            heads |= retained_pass(self._batch, weights)
        self._accumulator.move_extra_to(heads)
        placement, reach = self._batch.placement, self._batch.totals.reach
        heads = placement.average(heads, reach and reach.without(placement.params))
        return self._added_to(direction, heads), record

    def _added_to(self, direction: Row, others: Row) -> Row:
        """`others` has a compared parameter only if an `extra` term reaches it."""
        for leaf in direction.keys() & others.keys():
            add_row(others, {leaf: direction.pop(leaf)})
        self._unchecked = others
        return direction | others

    def _head_gradients(self, weights: Tensor) -> Row:
        rows, placement = self._accumulator.rows, self._batch.placement
        if self._options.error_if_nonfinite:
            self._head_norms = self._squared_norms(rows).view(self.micro_batches, -1).sum(0)
        row_weights = multiply(self._for_each_row(weights), self._corrections)
        heads = combine_rows(rows, row_weights, self.backend, placement.device)
        if self._deferred:
            add_row(heads, deferred_pass(self._batch, weights, self._deferred))
        return heads

    def _for_each_row(self, weights: Tensor) -> Tensor:
        return weights if self.micro_batches == 1 else weights.repeat(self.micro_batches)

    def _task_norms(self, record: StepRecord) -> Tensor | None:
        return self.gram().diagonal() + self._head_norms
