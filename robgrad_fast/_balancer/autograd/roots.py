"""Where a backward pass starts.

Losses often come as one vector. A pass from one of its entries would build a gradient for each of
the others, and if the vector was stacked, run zeros through every other task's head.
"""

from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, Node, get_gradient_edge

from ..jacobian.separable import shape_of, signed

Seeds = Mapping[int, Tensor | float]  # the tasks that a pass starts from, and each one's factor

#: Whether a pass can start from a node, with no tensor in hand. It cannot in PyTorch 2.4.
STARTS_FROM_EDGES = hasattr(Node, "_input_metadata")


class Start(NamedTuple):
    outputs: list[Any]  # tensors or edges
    factors: list[Tensor]


class Roots:
    def __init__(self, losses: Mapping[int, Tensor]) -> None:
        self._losses = losses
        self._outputs: dict[int, Tensor | GradientEdge] = dict(losses)
        self._entries: dict[int, tuple[GradientEdge, int]] = {}
        stacked: dict[Node, Any] = {}
        for task, loss in losses.items():
            node: Any = loss.grad_fn
            selected = _is(node, "SelectBackward0") and loss.ndim == 0
            if not (STARTS_FROM_EDGES and (selected or _is(node, "UnbindBackward0"))):
                continue
            if watched(loss):
                continue
            vector = GradientEdge(*node.next_functions[0])
            index = signed(node._saved_index) % shape_of(vector)[0] if selected else loss.output_nr
            if _is(vector.node, "StackBackward0") and loss.ndim == 0 and not watched(loss._base):
                if vector.node not in stacked:
                    stacked[vector.node] = vector.node.next_functions
                if (edge := stacked[vector.node][index])[0] is not None:
                    self._outputs[task] = GradientEdge(*edge)
                    continue
            if loss.ndim == 0:
                self._entries[task] = vector, index

    def node(self, task: int) -> Node:
        output = self._outputs[task]
        return (get_gradient_edge(output) if isinstance(output, Tensor) else output).node

    def seeds(self, tasks: Iterable[int], vector: Tensor) -> Seeds:
        """The entries of a p-vector, in a number of kernel launches that does not grow with p."""
        kinds = {task: (self._losses[task].device, self._losses[task].dtype) for task in tasks}
        entries = {kind: vector.to(*kind).unbind() for kind in dict.fromkeys(kinds.values())}
        return {task: entries[kind][task] for task, kind in kinds.items()}

    def one_vector(self, tasks: Collection[int]) -> tuple[GradientEdge, dict[int, int]] | None:
        """The vector of which these tasks are distinct entries, and each one's place in it."""
        if len(tasks) < 2 or not all(task in self._entries for task in tasks):
            return None
        vectors = {self._entries[task][0] for task in tasks}
        places = {task: self._entries[task][1] for task in tasks}
        if len(vectors) > 1 or len(set(places.values())) < len(tasks):
            return None
        return None if watched(self._losses[min(tasks)]._base) else (vectors.pop(), places)

    def start(self, seeds: Seeds) -> Start:
        if len(seeds) == 1 and (task := next(iter(seeds))) in self._entries:
            vector, index = self._entries[task]
            one_hot = self._losses[task].new_zeros(shape_of(vector))
            one_hot[index] = _like(self._losses[task], seeds[task])
            return Start([vector], [one_hot])
        factors = [_like(self._losses[task], factor) for task, factor in seeds.items()]
        return Start([self._outputs[task] for task in seeds], factors)


def _is(node: Node | None, name: str) -> bool:
    return type(node).__name__ == name


def watched(tensor: Tensor | None) -> bool:
    """A pass must not skip a tensor whose gradient the user has asked to see."""
    return tensor is None or bool(tensor._backward_hooks) or tensor.retains_grad


def _like(loss: Tensor, factor: Tensor | float) -> Tensor:
    if not isinstance(factor, Tensor):
        return torch.full_like(loss, factor)
    return factor.to(loss).reshape(loss.shape) if loss.ndim else factor.to(loss)
