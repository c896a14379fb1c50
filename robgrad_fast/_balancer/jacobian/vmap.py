"""J from all the tasks' backward passes at once, under `torch.vmap`.

It wins where a pass is too small to keep the hardware busy. It is never chosen unasked: a hook
would be handed a batched gradient, and the graph does not show whether there are hooks.
"""

import torch
from torch import Tensor

from ..._warnings import warn
from ..autograd.graph import Graph
from ..autograd.roots import Seeds
from ..autograd.rows import Row
from ..inputs.micro_batch import MicroBatch
from .loop import LoopRows
from .row_source import RowSource, TaskRows


class VmapRows(RowSource):
    """It defers all heads, since even a task's own would get p gradients."""

    def rows(self, batch: MicroBatch, may_defer: bool) -> TaskRows:
        graph, seeds = batch.graph, batch.task_seeds()
        deferred = graph.heads if may_defer else []
        leaves = graph.params if may_defer else graph.params + graph.heads
        rows = _try_batched_pass(graph, seeds, leaves) if len(seeds) > 1 and leaves else None
        if rows is None:
            return LoopRows().rows(batch, may_defer)
        if not (deferred or batch.retain_graph):
            graph.free(graph.losses)
        return TaskRows(rows.items(), deferred)


def _try_batched_pass(graph: Graph, seeds: Seeds, leaves: list[Tensor]) -> dict[int, Row] | None:
    """Each task's row, or None after a warning. It keeps the graph."""
    cause = "the graph has a custom function, a compiled part or a reentrant checkpoint"
    try:
        if not graph.opaque:
            return _batched_pass(graph, seeds, leaves)
    except torch.cuda.OutOfMemoryError:
        raise
    except RuntimeError as error:  # whatever else is wrong, the loop will raise it again
        cause = f"vmap failed ({str(error).strip().splitlines()[0].partition('. ')[0]})"
    warn(f"batched=True falls back to one pass per task, because {cause}")
    return None


def _batched_pass(graph: Graph, seeds: Seeds, leaves: list[Tensor]) -> dict[int, Row]:
    outputs, grad_outputs = graph.roots.start(seeds)

    def one_pass(grad_outputs: list[Tensor]) -> dict[int, Tensor]:
        found = torch.autograd.grad(outputs, leaves, grad_outputs, True, allow_unused=True)
        return {place: gradient for place, gradient in enumerate(found) if gradient is not None}

    with graph.masked_to(seeds):
        found = torch.vmap(one_pass)(_one_hot(grad_outputs))
    columns = {leaves[place]: gradients.unbind() for place, gradients in found.items()}
    return {
        task: {leaf: column[index] for leaf, column in columns.items()}
        for index, task in enumerate(seeds)
    }


def _one_hot(grad_outputs: list[Tensor]) -> list[Tensor]:
    """Along a new first axis, each task has its own `grad_output` and zero for the others."""
    types = {(seed.dtype, seed.device) for seed in grad_outputs}
    eyes = {key: torch.eye(len(grad_outputs), dtype=key[0], device=key[1]) for key in types}
    return [
        eyes[seed.dtype, seed.device][index].view(-1, *seed.shape) * seed
        for index, seed in enumerate(grad_outputs)
    ]
