"""`features=` for a method with a rule on the columns of J, as GradDrop has.

The rule forms the features' gradient. What it changes in the weighted sum's gradient is added by a
hook in the one pass through the trunk, so a path that bypasses the features keeps its own.
"""

import contextlib
from functools import partial

from torch import Tensor
from torch.autograd.graph import Node, get_gradient_edge

from ..autograd.rows import Row
from ..autograd.topology import walk
from ..inputs.micro_batch import MicroBatch
from ..inputs.reader import LocalInput
from ..jacobian.accumulator import Accumulator
from ..jacobian.columns import Columns
from ..options import Options
from ..record import StepRecord
from ..scaling import ColumnRule
from .base import Step, StepKind
from .features import FeaturesStep


class FeatureColumnsKind(StepKind):
    def check(self, local: LocalInput) -> None:
        if self._method._reduces_features and local.features and _are_nested(local.features):
            raise ValueError(
                f"one of features is computed from another, so {type(self._method).__name__} would "
                "change its gradient twice: pass only one of them"
            )

    def open(self, batch: MicroBatch, accumulator: Accumulator) -> Step | None:
        if batch.features is None or not self._method._reduces_features:
            return None
        return FeatureColumnsStep(batch, accumulator, self._options)


def _are_nested(features: list[Tensor]) -> bool:
    if len(features) == 1:
        return False
    edges = {(edge.node, edge.output_nr) for edge in map(get_gradient_edge, features)}
    seen: set[Node] = set()
    below = (node for x in features if x.grad_fn is not None for node in walk(x.grad_fn, seen))
    return any(edge in edges for node in below for edge in node.next_functions)


class FeatureColumnsStep(FeaturesStep):
    """The method's weights must be ones, since the rule is compared with the rows' plain sum."""

    def __init__(self, batch: MicroBatch, accumulator: Accumulator, options: Options) -> None:
        super().__init__(batch, accumulator, options)
        self._columns = Columns([], [])
        self._changes: Row = {}

    def _local_gram(self, features: list[Tensor]) -> Tensor | None:
        batch, multipliers = self._batch, self._batch.loss_multipliers()
        rows: list[Row] = [{} for _ in batch.tasks]
        for task in batch.shares:
            seed = batch.loss_scale.scale(multipliers[task])
            rows[task] = self._pass_to(features, task, batch.graph.roots.start({task: seed}))
        self._columns = Columns(features, rows)
        return None if self._columns.is_empty() else self.backend.gram(self._columns.rows)

    def reduce_columns(self, rule: ColumnRule) -> None:
        self.gram()
        change = self._batch.loss_scale.column_rule(lambda block: rule(block) - block.sum(0))
        self._changes = self._columns.gradients(self._columns.reduce(self._presence.tasks, change))

    def finish(self, weights: Tensor) -> tuple[Row, StepRecord]:
        self._columns.rows = []  # before the last pass needs memory
        with contextlib.ExitStack() as stack:
            for feature, change in self._changes.items():
                stack.enter_context(feature.register_hook(partial(_changed, change)))
            return super().finish(weights)


def _changed(change: Tensor, gradient: Tensor | None) -> Tensor | None:
    return None if gradient is None else change + gradient
