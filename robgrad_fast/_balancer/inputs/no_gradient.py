"""Finds a task that has no gradient where the gradients are compared. Many methods would give it
all the weight, and the other tasks would stop training."""

from collections.abc import Iterator, Sequence

from torch import Tensor, nn
from torch.autograd.graph import Node, get_gradient_edge

from ..autograd.graph import Graph
from ..autograd.topology import is_leaf_node

_CONSTANT = (
    "has a loss that is a constant: pass None for a task that is absent from a batch, and keep "
    "metrics out of the losses"
)
_MISSES_PARAMS = (
    "does not depend on params, so its gradient counts as zero: add its parameters to params, "
    "pass it as extra=, or pass None if it is absent from this batch"
)
_MISSES_FEATURES = (
    "does not depend on features, so its gradient counts as zero: add the tensor that it reads to "
    "features, or pass it as extra="
)


def tasks_without_gradient(
    present: Sequence[int], graph: Graph, features: list[Tensor] | None, compares_gradients: bool
) -> Iterator[tuple[int, str]]:
    """Each such task, with the cause and the remedy. It reads only the graph."""
    targets: set[Node] | None = None
    if compares_gradients and features:
        targets = {get_gradient_edge(feature).node for feature in features}
    elif compares_gradients and not graph.may_hide_params():
        targets = {graph.topology.leaves[p] for p in graph.params if p in graph.topology.leaves}
    for task in present:
        if task not in graph.losses or _is_constant(task, graph):
            yield task, _CONSTANT
        elif targets is not None and not graph.topology.reaches(graph.roots.node(task), targets):
            yield task, _MISSES_FEATURES if features else _MISSES_PARAMS


def _is_constant(task: int, graph: Graph) -> bool:
    """As `torch.tensor(0.0, requires_grad=True)`, or a constant that was stacked with losses."""
    if is_leaf_node(root := graph.roots.node(task)):
        leaf = root.variable  # type: ignore[attr-defined]
        return not isinstance(leaf, nn.Parameter) and all(leaf is not p for p in graph.params)
    return task in graph.roots.constants
