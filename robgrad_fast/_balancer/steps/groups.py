"""`groups=` in a step of one micro-batch on one rank, where G can be summed layer by layer.

J then need not be held. With several micro-batches or ranks the tasks' gradients must be added up
first, so those go to the exact step, with its rows from the same one pass.
"""

from functools import partial

from torch import Tensor

from ..._torch_private import gradient_dtype
from ..autograd.rows import Row
from ..inputs.micro_batch import MicroBatch
from ..jacobian.accumulator import Accumulator
from ..jacobian.by_example.blocks import Blocks
from ..jacobian.by_example.ghost import Ghost
from ..jacobian.weighted_sum import head_weights
from ..options import Options
from ..parallel.collectives import symmetric
from ..record import StepRecord
from .base import Step, StepKind
from .weighted import WeightedStep

# J is held if it is no larger than this many entries, or than this many copies of the parameters.
# Otherwise a second, weighted pass takes its place.
_SMALL_JACOBIAN = 1 << 26
_FEW_COPIES = 8


class GroupsKind(StepKind):
    def open(self, batch: MicroBatch, accumulator: Accumulator) -> Step | None:
        is_alone = batch.placement.ranks.size == 1 and not accumulator.micro_batches
        if batch.groups is None or not is_alone or self._method._needs_jacobian:
            return None
        collect = partial(_collect, batch, accumulator, self._options)
        return accumulator.sources.by_example.with_blocks(batch, collect)


def _collect(
    batch: MicroBatch, accumulator: Accumulator, options: Options, blocks: Blocks
) -> Step | None:
    graph, step = batch.graph, GroupsStep(batch, accumulator, options)
    leaves = graph.params + graph.heads
    held = len(batch.shares) * sum(leaf.numel() for leaf in leaves if leaf not in blocks.ghosts)
    limit = max(_SMALL_JACOBIAN, _FEW_COPIES * sum(leaf.numel() for leaf in leaves))
    if held > limit or batch.ends_with_weighted_pass:
        done = blocks.collect(step.add_to_gram, set(graph.params), ghosts=True, retain_graph=True)
    else:
        accumulator.add_extra(batch)
        done = blocks.collect(step.keep, set(leaves), ghosts=True, retain_graph=batch.retain_graph)
    if not done:
        accumulator.extra = {}  # whatever takes over adds it again
    return step if done else None


class GroupsStep(WeightedStep):
    kind = "groups"

    def __init__(self, batch: MicroBatch, accumulator: Accumulator, options: Options) -> None:
        super().__init__(batch, accumulator, options)
        self._compared = set(batch.graph.params)
        self._scaled_gram = self._losses.new_zeros(len(batch.shares), len(batch.shares))
        self._gram: Tensor | None = None
        self._blocks: dict[Tensor, Tensor | Ghost] = {}

    def add_to_gram(self, leaf: Tensor, block: Tensor | Ghost) -> None:
        if leaf in self._compared and leaf.numel():
            is_ghost = isinstance(block, Ghost)
            self._scaled_gram += block.gram() if is_ghost else self.backend.gram(_as_matrix(block))  # type: ignore[union-attr, arg-type]

    def keep(self, leaf: Tensor, block: Tensor | Ghost) -> None:
        self._blocks[leaf] = block = block if isinstance(block, Ghost) else block.contiguous()
        self.add_to_gram(leaf, block)

    def gram(self) -> Tensor:
        if self._gram is None:
            gram = self._batch.loss_scale.unscale_gram(symmetric(self._scaled_gram))
            self._gram = self._presence.expand_matrix(gram)
        return self._gram

    def finish(self, weights: Tensor) -> tuple[Row, StepRecord]:
        if not self._blocks:
            return super().finish(weights)[0], self._record(weights, self.gram())
        present = self._presence.select(weights)
        for_heads, row = head_weights(present, self._options.weigh_heads), {}
        while self._blocks:
            leaf, block = self._blocks.popitem()
            own = present if leaf in self._compared else for_heads
            if isinstance(block, Ghost):
                row[leaf] = block.combine(own).to(gradient_dtype(leaf))
            else:
                direction = self.backend.combine(_as_matrix(block), own, None)
                row[leaf] = direction.view(leaf.shape)  # type: ignore[union-attr]
        self._accumulator.move_extra_to(row)
        return self._checked(row), self._record(weights, self.gram())


def _as_matrix(block: Tensor) -> Tensor:
    return block.reshape(len(block), block.numel() // len(block))
