"""The task gradients of a step's micro-batches."""

from collections.abc import Iterator

import torch

from ..autograd.rows import Row, add_row, take_over
from ..inputs.micro_batch import Batch
from ..steps.base import Options
from .linear_head import Slices
from .vmap import batched_rows


class Accumulator:
    """`rows` has one row per task, or, if the micro-batches are kept apart, that many for each.
    `slices` has the rest of the rows: the gradients of a wide head that is not compared."""

    def __init__(self, apart: bool) -> None:
        self.rows: list[Row] = []
        self.slices: list[Slices] = []
        self._apart = apart

    def add(self, batch: Batch, options: Options) -> None:
        tasks = len(batch.keep)
        for index, row in enumerate(self.rows):
            if (keep := batch.keep[index % tasks]) != 1:
                for gradient in row.values():
                    gradient.mul_(keep)
        if self.slices and any(keep != 1 for keep in batch.keep):
            keeps = torch.tensor(batch.keep, dtype=torch.float64, device="cpu")
            keeps = keeps.repeat(len(self.rows) // tasks)
            self.slices = [part.scaled(keeps) for part in self.slices]
        alone = batch.last and not self.rows
        if self._apart or not self.rows:
            self.rows += [{} for _ in range(tasks)]
        for task, row in self._passes(batch, options):
            if alone:
                self.rows[task] = row
            else:
                take_over(row)
                add_row(self.rows[task - tasks], row)

    def _passes(self, batch: Batch, options: Options) -> Iterator[tuple[int, Row]]:
        graph, seeds = batch.graph, batch.seeds(options.scale)
        compared: list[Slices] = []
        if head := graph.wide_head(seeds):
            head.run(seeds)
            self.slices += head.slices(set(graph.heads), len(self.rows) - len(batch.keep))
            compared += head.slices(set(graph.params))
        rows = batched_rows(graph, seeds, head) if options.batched else None
        if rows and not options.retain_graph:
            graph.free(list(graph.losses))
        passes = rows.items() if rows else graph.task_gradients(seeds, options.retain_graph, head)
        for task, row in passes:
            if head and compared:
                tied = {part.leaf: row.pop(part.leaf) for part in compared if part.leaf in row}
                for part in compared:
                    add_row(row, {part.leaf: part.alone(head.entry(task))})
                add_row(row, tied)
            yield task, row
