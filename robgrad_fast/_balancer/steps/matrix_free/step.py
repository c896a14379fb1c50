"""RobGrad's step from a few products Gv, with the exact step to fall back on."""

from torch import Tensor

from ...._backends import SimplexProblem
from ...._finite import Flag
from ...._methods.base.presence import Presence
from ...autograd.rows import Row, make_exclusive
from ...inputs.micro_batch import MicroBatch
from ...jacobian.accumulator import Accumulator
from ...jacobian.weighted_sum import head_weights
from ...options import Options
from ...record import StepRecord
from ..exact import ExactStep
from ..final_pass import FinalPassStep
from ..weighted import WeightedStep
from .backoff import Backoff
from .gram_operator import GramOperator, ProbeCache
from .settings import MatrixFree
from .solver import Fallback, NotConverged, Solution, Solver


class MatrixFreeStep(WeightedStep):
    kind = "matrix-free"

    def __init__(
        self,
        batch: MicroBatch,
        accumulator: Accumulator,
        options: Options,
        settings: MatrixFree,
        cache: ProbeCache,
        backoff: Backoff | None,
    ) -> None:
        super().__init__(batch, accumulator, options)
        self._settings, self._cache = settings, cache
        #: For the next step, if this one is finite. None with a fixed number of products.
        self.backoff = backoff
        self._result: Solution | ExactStep
        self._fallback: str | None = None

    def robgrad(self, problem: SimplexProblem, presence: Presence) -> Tensor:
        operator = GramOperator(self._batch, self._options, self._cache, self.backend)
        if self._accumulator.micro_batches:
            operator.obstacle = "accumulate() has already formed J"
        try:
            self._result = self._solve(operator, problem, presence)
        except Fallback as cause:
            self._fallback = operator.obstacle or str(cause)
        else:
            return self._result.weights
        operator.release()
        exact = FinalPassStep if self._batch.ends_with_weighted_pass else ExactStep
        self._result = exact(self._batch, self._accumulator, self._options)
        # Only now is it known that the fault was the double backward's, and not the graph's.
        operator.report_obstacle()
        return self._result.robgrad(problem, presence)

    def _solve(
        self, operator: GramOperator, problem: SimplexProblem, presence: Presence
    ) -> Solution:
        if self.backoff and self.backoff.pause:
            self.backoff = self.backoff.after_pause()
            raise Fallback("recent steps did not reach the tolerance")
        if operator.obstacle or not self._can_pay(problem, len(presence.tasks)):
            raise Fallback("the exact step is cheaper")
        try:
            solution = Solver(operator, problem, presence, self._settings, self.backend).solve()
        except NotConverged:
            self.backoff = self.backoff and self.backoff.after_failure()
            raise
        if not solution.direction and self._options.error_if_nonfinite:
            raise Fallback("only the exact step can tell which task is not finite")
        self.backoff = self.backoff and Backoff()
        return solution

    def _can_pay(self, problem: SimplexProblem, tasks: int) -> bool:
        """A product is two passes. Most steps need two, and a fixed budget ends with a pass."""
        products = self._settings.products
        if tasks <= (4 if products is None else 2 * products + 1):
            return False
        return isinstance(problem.beta, Tensor) or problem.beta > 0

    def finish(self, weights: Tensor) -> tuple[Row, StepRecord]:
        zero = weights.sum() * 0  # or NaN, with the weights
        if isinstance(self._result, ExactStep):
            gradients, record = self._result.finish(weights)
            return gradients, record._replace(error_bound=zero, fallback=self._fallback)
        if self._result.direction and not (
            self._batch.ends_with_weighted_pass or self._batch.has_extra
        ):
            gradients = self._checked(self._result.direction | self._finish_heads(weights))
        else:  # without a direction the weights are NaN, and a pass takes that to every leaf
            gradients, _ = super().finish(weights)
        return gradients, self._record(weights)._replace(error_bound=self._result.bound + zero)

    def _finish_heads(self, weights: Tensor) -> Row:
        """Weighted heads are part of the direction already."""
        batch, heads = self._batch, {}
        if not self._options.weigh_heads:
            seeds = batch.weighted_seeds(head_weights(weights, weigh_heads=False))
            heads = batch.graph.gradients(seeds, batch.graph.heads, retain_graph=True)
            make_exclusive(heads)
            heads = batch.placement.average(heads)
        if not batch.retain_graph:
            batch.graph.free(batch.graph.losses)
        return heads

    def check_finite(self, record: StepRecord, has_state: bool) -> Flag:
        if isinstance(self._result, ExactStep):
            return self._result.check_finite(record, has_state)
        return super().check_finite(record, has_state)
