"""All the tasks' backward passes as one, under `torch.vmap`.

It wins where a pass is too small to keep the hardware busy. It is never chosen unasked: a hook
would be handed a batched gradient, and the graph does not show whether there are hooks.
"""

import warnings

import torch
from torch import Tensor

from ..autograd.graph import Graph
from ..autograd.roots import Seeds, Start
from ..autograd.rows import Row
from .linear_head import WideHead


def batched_rows(graph: Graph, seeds: Seeds, head: WideHead | None) -> dict[int, Row] | None:
    """Each task's row, or None after a warning. It keeps the graph."""
    leaves = graph.params + graph.heads
    if len(seeds) < 2 or not leaves:
        return None
    if graph.opaque:
        _warn("the graph has a custom function, a compiled part or a reentrant checkpoint")
        return None
    start = head.start_all(list(seeds)) if head else _start_all(graph, seeds)

    def one_pass(factors: list[Tensor]) -> dict[int, Tensor]:
        found = torch.autograd.grad(start.outputs, leaves, factors, True, allow_unused=True)
        return {place: gradient for place, gradient in enumerate(found) if gradient is not None}

    try:
        found = torch.vmap(one_pass)(start.factors)
    except torch.cuda.OutOfMemoryError:
        raise
    except RuntimeError as error:  # whatever else is wrong, the loop will raise it again
        _warn(f"vmap failed ({str(error).strip().splitlines()[0].partition('. ')[0]})")
        return None
    columns = {leaves[place]: gradients.unbind() for place, gradients in found.items()}
    return {
        task: {leaf: column[index] for leaf, column in columns.items()}
        for index, task in enumerate(seeds)
    }


def _start_all(graph: Graph, seeds: Seeds) -> Start:
    """Along a new first axis, each task has its own factor and zero for the others."""
    outputs, factors = graph.roots.start(seeds)
    eyes = {
        kind: torch.eye(len(seeds), dtype=kind[0], device=kind[1])
        for kind in {(factor.dtype, factor.device) for factor in factors}
    }
    return Start(
        outputs,
        [
            eyes[factor.dtype, factor.device][index].view(-1, *factor.shape) * factor
            for index, factor in enumerate(factors)
        ],
    )


def _warn(cause: str) -> None:
    warnings.warn(f"batched=True falls back to one pass per task, because {cause}", stacklevel=1)
