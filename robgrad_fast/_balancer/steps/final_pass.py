"""The exact step for a graph whose backward pass may have side effects.

The per-task passes give only G. Every gradient then comes from one pass of the weighted sum, so a
penalty that a custom function injects counts once, and an optimiser inside one takes one step.
"""

from torch import Tensor

from ..autograd.rows import Row
from ..autograd.topology import name_of
from ..inputs.micro_batch import MicroBatch
from ..inputs.reader import LocalInput
from ..jacobian.accumulator import Accumulator
from ..jacobian.weighted_sum import weighted_pass
from ..record import StepRecord
from .base import Step, StepKind
from .exact import ExactStep


class FinalPassKind(StepKind):
    def check(self, local: LocalInput) -> None:
        """Refuses to run a fused optimiser in any pass but the one weighted pass."""
        graph = local.graph
        has_other_passes = self._method.needs_gram or not self._options.weigh_heads
        for node in graph.functions.placeholders.values():
            inputs = [child for child, _ in node.next_functions if child is not None]
            if not local.is_only_micro_batch:
                remedy = "call backward() for each micro-batch, in place of accumulate()"
            elif has_other_passes and (graph.reentrant or len(inputs) > 1):
                remedy = "use a method that needs only the losses, with weighted heads"
            else:
                continue
            raise ValueError(
                f"{name_of(node)} seems to run an optimiser in its backward, which here would take "
                f"a step for each task: {remedy}"
            )

    def open(self, batch: MicroBatch, accumulator: Accumulator) -> Step | None:
        if not batch.ends_with_weighted_pass:
            return None
        return FinalPassStep(batch, accumulator, self._options)


class FinalPassStep(ExactStep):
    def _run_passes(self) -> list[Tensor]:
        self._can_fuse = False
        self._accumulator.add_compared_rows(self._batch)
        return []

    def combine_stacked(self, weights: Tensor) -> None:
        """The pass is left to `finish`."""

    def finish(self, weights: Tensor) -> tuple[Row, StepRecord]:
        record = self._record(weights, self.gram())
        # There is one only if the method's direction is not Jᵀw.
        direction = self._jacobian.gradients(self._direction) if self._direction else {}
        self._jacobian.rows = []  # before the last pass needs memory
        if direction:  # it replaces the pass's gradients, and the extra term's part with them
            self._accumulator.add_extra(self._batch)
        row = weighted_pass(self._batch, weights, self._options.weigh_heads)
        row = {leaf: gradient for leaf, gradient in row.items() if leaf not in direction}
        row |= {leaf: extra for leaf, extra in self._accumulator.extra.items() if leaf in direction}
        reach = self._batch.totals.reach
        row = self._batch.placement.average(row, reach and reach.without(direction))
        return self._added_to(direction, row), record
