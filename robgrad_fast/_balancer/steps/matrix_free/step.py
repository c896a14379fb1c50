"""RobGrad's step from a few products Gv, whatever the number of tasks."""

import math
import warnings
from collections.abc import Callable, Hashable
from dataclasses import dataclass

import torch
from torch import Tensor

from ...._backends import SimplexProblem
from ...._methods.base.hyperparameters import check_integer, check_positive
from ...._methods.base.presence import Presence
from ...autograd.graph import Graph
from ...autograd.roots import STARTS_FROM_EDGES
from ...autograd.rows import Row
from ...inputs.micro_batch import Batch, times
from ..base import Options, Outcome, StepGradients
from ..weighted import SinglePassGradients
from .backoff import Backoff
from .gram_model import GramModel, bound_from_product
from .probe import Probe
from .products import NoProducts, Products, Traits, mismatch, squared_norm


@dataclass(frozen=True)
class MatrixFree:
    """Settings for `Balancer(matrix_free=...)`. `True` stands for the defaults.

    Args:
        tolerance: A step goes on until its weights are certain to lie within this Euclidean
            distance of the exact ones.
        products: A fixed number of products Gv for each step, in place of the tolerance. The step
            then never waits for the device.
    """

    tolerance: float = 1e-3
    products: int | None = None

    def __post_init__(self) -> None:
        check_positive("tolerance", self.tolerance)
        if self.products is not None:
            check_integer("products", self.products)


class Verdicts:
    """What a balancer has learnt about its graphs. It saves work and warnings, and changes no
    result, so it is no part of the `state_dict`."""

    def __init__(self) -> None:
        self.probed: set[Hashable] = set()  # traits and tasks
        self.unfit: dict[frozenset[Hashable], str] = {}
        self._warned = False

    def warn(self, cause: str) -> None:
        if not self._warned:
            self._warned = True
            message = f"matrix_free falls back to one backward pass per task, because {cause}"
            warnings.warn(message, stacklevel=1)


class MatrixFreeGradients(SinglePassGradients):
    """`exact` collects J, for a step that is cheaper that way or cannot be taken in this one."""

    def __init__(
        self,
        batch: Batch,
        options: Options,
        settings: MatrixFree,
        verdicts: Verdicts,
        backoff: Backoff,
        exact: Callable[[], StepGradients],
        cause: str | None,
    ) -> None:
        super().__init__(batch, options)
        self._settings, self._verdicts, self._collect_exact = settings, verdicts, exact
        self._backoff = backoff if settings.products is None else None
        self._exact: StepGradients | None = None
        self._cause = cause  # why the step must be exact, if it must
        self._kinds: frozenset[Hashable] | None = None
        self._products: Products | None = None
        self._trusted = True
        self._row: Row = {}
        self._bound = torch.empty(0)

    def robgrad(self, problem: SimplexProblem, presence: Presence) -> Tensor:
        weights = None
        if self._backoff and self._backoff.pause:
            self._backoff = self._backoff.after_pause()
        elif not self._cause and self._can_pay(problem, len(presence.tasks)):
            weights = self._iterate(problem, presence)
            if self._backoff and weights is not None:
                self._backoff = Backoff()
        self._products = None
        if weights is not None:
            return weights
        self._row = {}
        self._exact = self._collect_exact()
        # Only now is it known that the fault was the double backward's, and not the graph's.
        if self._cause:
            if self._kinds is not None:
                self._verdicts.unfit[self._kinds] = self._cause
            self._verdicts.warn(self._cause)
        return self._exact.robgrad(problem, presence)

    def _can_pay(self, problem: SimplexProblem, tasks: int) -> bool:
        """A product is two passes. Most steps need two, and a fixed budget ends with a pass."""
        products = self._settings.products
        if tasks <= (4 if products is None else 2 * products + 1):
            return False
        return isinstance(problem.beta, Tensor) or problem.beta > 0

    def _iterate(self, scaled: SimplexProblem, presence: Presence) -> Tensor | None:
        """The weights, with their direction left in `_row`, or None to take the exact step."""
        problem = scaled._replace(losses=scaled.applied(scaled.losses.double()), scales=None)
        tolerance, budget = self._settings.tolerance, self._settings.products
        traits = self._traits()
        model = GramModel(problem.losses, self._ranks.largest(traits.rounding if traits else 0.0))
        sound = problem.losses.new_ones((), dtype=torch.bool)
        bounds: list[float] = []
        for products in range(len(presence.tasks)):
            weights = self.backend.simplex_qp(model.matrix, problem)
            applied = presence.expand(scaled.applied(weights))
            if products == 0 and not self._first_pass(traits, applied):
                return None
            if products > 0:
                self._row = {}
                self._row = self._pass(applied, self._leaves(), retain_graph=True)
            self._row = self._averaged(self._row)
            raw_square = squared_norm(self._row, self._options.placement.params, self.backend)
            square = self._unscale(raw_square)
            self._bound = model.bound_from_norm(problem, weights, square).where(sound, math.inf)
            # Reading a value costs nothing on a CPU, and a probe or a collective has waited anyway.
            watch = budget is None or square.is_cpu or self._ranks.size > 1 or not self._trusted
            if watch and not self._agree(square.isfinite()):
                return self._failed(weights)
            enough = tolerance if budget is None else 0.0
            if products == budget or (watch and self._agree(self._bound <= enough)):
                return weights.where(square.isfinite(), math.nan)
            product = scaled.applied(presence.select(self._product(raw_square)))
            # Where the gradients cancel, rounding alone breaks the identity, but moves no weight.
            error = mismatch(weights, product, square, model.rounding)
            sound = sound & (problem.alpha * error <= 1e-3 * tolerance * problem.beta)
            if (watch and not self._agree(sound)) or self._cause:  # every rank must reach `_agree`
                if self._trusted and not self._cause and error.isfinite():
                    self._verdicts.warn(
                        "a product failed its check: has a hook a nonlinear effect?"
                    )
                return None
            if budget is not None:
                model.add(weights, product)
                continue
            self._bound = self._ranks.first(bound_from_product(problem, weights, product))
            bounds.append(float(self._bound))
            if bounds[-1] <= tolerance:
                return weights
            useful = self._agree(model.add(weights, product))
            if not useful and model.rounding > 1e-4:
                self._verdicts.warn(
                    f"16-bit or TF32 arithmetic kept the bound at {min(bounds):.1e} in one step: "
                    "if that is common, raise the tolerance with rf.MatrixFree(tolerance=...)"
                )
            if not (useful and _worth_going_on(bounds, tolerance, len(presence.tasks))):
                self._backoff = self._backoff and self._backoff.after_failure()
                return None
        return None

    def _failed(self, weights: Tensor) -> Tensor | None:
        """Only the exact step can tell which task is not finite."""
        self._row = {}
        return None if self._options.error_if_nonfinite else torch.full_like(weights, math.nan)

    def _agree(self, flag: Tensor) -> bool:
        """The ranks must take the same turn, even where their arithmetic differs."""
        return bool(self._ranks.first(flag.double()))

    def _traits(self) -> Traits | None:
        self._cause = _known_obstacle(self._batch.graph, self._options)
        if self._cause:
            return None
        traits = Traits(self._batch.graph, self._device)
        self._cause = self._verdicts.unfit.get(traits.kinds)
        return None if self._cause else traits

    def _leaves(self) -> list[Tensor]:
        graph = self._batch.graph
        return graph.params + graph.heads if self._options.weigh_heads else graph.params

    def _first_pass(self, traits: Traits | None, weights: Tensor) -> bool:
        """Whether every rank can form products."""
        graph, tasks = self._batch.graph, list(self._batch.passes)
        if traits and tasks:
            try:
                self._probe(traits, {*traits.kinds, *tasks}, weights)
                seeds = self._local_seeds(weights)
                self._products = Products(graph, traits, tasks, seeds, self._leaves())
                self._probe(traits, self._products.detached, weights)
                self._row, self._products.row = self._products.row, {}
            except NoProducts as obstacle:
                self._cause, self._kinds = str(obstacle), traits.kinds
        if self._ranks.any(torch.tensor([bool(self._cause)], device="cpu")):
            self._cause = self._cause or "another rank's graph has no double backward"
        return not self._cause

    def _probe(self, traits: Traits, features: set[Hashable], like: Tensor) -> None:
        graph, scale = self._batch.graph, self._options.scale
        if features <= self._verdicts.probed or not graph.params or not self._trusted:
            return
        scales = torch.ones_like(like) * (1 if scale is None else scale)
        probe = Probe(graph, traits, list(self._batch.passes), scales, self.backend)
        self._trusted = probe.conclusive
        if probe.conclusive and not probe.untested:
            self._verdicts.probed |= features | probe.detached

    def _product(self, square: Tensor) -> Tensor:
        """Gw for all p tasks, from the direction in `_row`. NaN if a rank cannot vouch for it."""
        product = square.new_full((len(self._factors),), 0.0 if self._trusted else math.nan)
        if self._products and self._trusted:
            try:
                product = times(self._products.times(self._row, square), self._factors)
            except NoProducts as obstacle:
                self._cause, product = str(obstacle), product + math.nan
        product = self._ranks.sum(product) / self._ranks.size
        return product if self._options.scale is None else product / self._options.scale

    def finish(self, weights: Tensor) -> Outcome:
        return self._finish(weights)._replace(backoff=self._backoff)

    def _finish(self, weights: Tensor) -> Outcome:
        if self._exact:
            outcome = self._exact.finish(weights)
            return outcome._replace(error_bound=weights.sum() * 0)
        graph, row, bound = self._batch.graph, self._row, self._bound + weights.sum() * 0
        if not row:  # the weights are NaN, and a pass takes that to every leaf
            return super().finish(weights)._replace(error_bound=bound)
        if not self._options.weigh_heads:
            row |= self._averaged(self._pass(self._head_weights(weights), graph.heads, True))
        if not self._options.retain_graph:
            graph.free(list(graph.losses))
        return self._outcome(row, weights)._replace(error_bound=bound)


def _worth_going_on(bounds: list[float], tolerance: float, tasks: int) -> bool:
    """A product costs a little over two of the exact step's passes."""
    if len(bounds) >= max(3, tasks // 3):
        return False
    if len(bounds) < 4:
        return True
    rate = math.log(bounds[0] / min(bounds)) / (len(bounds) - 1)
    return math.log(min(bounds) / tolerance) < rate * tasks / 2


def _known_obstacle(graph: Graph, options: Options) -> str | None:
    if not STARTS_FROM_EDGES:
        return f"products need a later PyTorch than {torch.__version__}"
    if options.placement.lockstep or graph.communicates:
        return f"{options.placement.lockstep or 'a collective in the model'} has no double backward"
    if graph.reentrant:
        return "reentrant checkpointing has no double backward: set use_reentrant=False"
    if graph.compiled:
        return "a graph from torch.compile has no double backward"
    return None
