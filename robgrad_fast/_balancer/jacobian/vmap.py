"""J from all the tasks' backward passes at once, under `torch.vmap`.

It wins where a pass is too small to keep the hardware busy. It is never chosen unasked: a hook
would be handed a batched gradient, and the graph does not show whether there are hooks.
"""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from ..._torch_private import output_type
from ..._warnings import warn
from ..autograd.graph import Graph
from ..autograd.roots import Seeds
from ..autograd.rows import Row
from ..inputs.micro_batch import MicroBatch
from .loop import LoopRows
from .row_source import RowSource, TaskRows

# Under `vmap` these give wrong gradients, and no error.
_WRONG_UNDER_VMAP = {"CdistBackward0"}


class VmapRows(RowSource):
    """It defers all heads, since even a task's own would get p gradients."""

    _warned: frozenset[str] = frozenset()  # of these causes; release 0.2 pickled none

    def __init__(self) -> None:
        #: For each set of operations seen so far, whether `vmap` agreed with a plain pass.
        self._agreed: dict[frozenset[str], bool | None] = {}

    def rows(self, batch: MicroBatch, may_defer: bool) -> TaskRows:
        graph = batch.graph
        deferred = graph.heads if may_defer else []
        rows = self._try_rows(batch, graph.params if may_defer else graph.params + graph.heads)
        if rows is None:
            return LoopRows().rows(batch, may_defer)
        if not (deferred or batch.retain_graph):
            graph.free(graph.losses)
        return TaskRows(rows.items(), deferred)

    def compared_rows(self, batch: MicroBatch) -> Iterable[tuple[int, Row]]:
        rows = self._try_rows(batch, batch.graph.params)
        return LoopRows().compared_rows(batch) if rows is None else rows.items()

    def _try_rows(self, batch: MicroBatch, leaves: list[Tensor]) -> dict[int, Row] | None:
        """Each task's row, or None to leave them to the loop. It keeps the graph."""
        graph, seeds = batch.graph, batch.task_seeds()
        if len(seeds) < 2 or not leaves or batch.retained:  # `.grad` cannot hold a batched tensor
            return None
        cause = "the graph has a custom function, a compiled part or a reentrant checkpoint"
        if batch.lockstep_cause:
            cause = f"vmap cannot pass through {batch.lockstep_cause}"
        try:
            if not (graph.opaque or graph.functions.untrusted):
                if (rows := self._checked_rows(graph, seeds, leaves)) is not None:
                    return rows
                cause = "vmap gives wrong gradients for an operation or a hook in this graph"
        except torch.cuda.OutOfMemoryError:
            raise
        except RuntimeError as error:  # whatever else is wrong, the loop will raise it again
            cause = f"vmap failed ({str(error).strip().splitlines()[0].partition('. ')[0]})"
        self._warn_once(cause)
        return None

    def _warn_once(self, cause: str) -> None:
        if cause not in self._warned:
            self._warned |= {cause}
            warn(f"batched=True falls back to one pass per task, because {cause}")

    def _checked_rows(
        self, graph: Graph, seeds: Seeds, leaves: list[Tensor]
    ) -> dict[int, Row] | None:
        operations = frozenset(kind.__name__ for kind in set(map(type, graph.topology.nodes())))
        if operations & _WRONG_UNDER_VMAP or self._agreed.get(operations) is False:
            return None
        rows = _batched_pass(graph, seeds, leaves)
        if self._agreed.get(operations) is None:
            self._agreed[operations] = _agrees_with_a_plain_pass(graph, seeds, leaves, rows)
        return None if self._agreed[operations] is False else rows


def _agrees_with_a_plain_pass(
    graph: Graph, seeds: Seeds, leaves: list[Tensor], rows: dict[int, Row]
) -> bool | None:
    """None if a gradient is not finite, which proves nothing. A host–device synchronisation."""
    weights = {task: 1 / (1 + place) for place, task in enumerate(seeds)}  # equal ones hide a swap
    plain = graph.run_pass({task: weights[task] * seeds[task] for task in seeds}, leaves, True)
    dtypes = {output_type(node)[0] for node in graph.topology.nodes()}
    rounding = max((torch.finfo(x).eps for x in dtypes if x.is_floating_point), default=0.0)
    error = size = 0.0
    for leaf, expected in plain.items():
        terms = [weights[task] * row[leaf] for task, row in rows.items() if leaf in row]
        error += float((sum(terms, -expected.to_dense())).abs().float().sum())
        size += sum(float(term.abs().float().sum()) for term in terms)
    # Generous, since TF32 may stand in for float32: a wrong rule is off by far more.
    return error <= max(8 * rounding, 1e-2) * size if math.isfinite(error + size) else None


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
