"""Losses that are one vector from one linear layer, in which each task has outputs of its own.

A pass for each task would run zeros through all the other tasks' outputs, which is O(p²) in time
and in memory. One pass gives the gradient at all the outputs, and each task's starts from there.
"""

from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, Node, get_gradient_edge
from torch.nn import functional

from ..._backends import Backend
from ..._transfer import upload
from ..autograd.reentrant import is_leaf_node
from ..autograd.roots import Seeds, Start, watched
from .separable import find_layer, operation, shape_of


class Slices(NamedTuple):
    """The tasks' gradients for a leaf of the layer, in the space of one, since none overlap."""

    leaf: Tensor
    transposed: bool
    rows: list[int]  # the row of J for each entry of the vector
    values: Tensor  # (rounds, entries, stride, ...), which flattens to the layer's outputs

    def total(self) -> Tensor:
        values = self.values.flatten(0, 2)
        return values.T if self.transposed else values

    def alone(self, entry: int) -> Tensor:
        values = torch.zeros_like(self.values)
        values[:, entry] = self.values[:, entry]
        return self._replace(values=values).total()

    def scaled(self, weights: Tensor) -> "Slices":
        """Each slice times its row's entry of `weights`."""
        own = _picked(weights, self.rows).view(-1, *[1] * (self.values.ndim - 2))
        own = own.to(torch.promote_types(self.values.dtype, torch.float32))
        own = upload(own, self.values.device)
        return self._replace(values=(self.values * own).to(self.values.dtype))

    def nonfinite(self, like: Tensor) -> Tensor:
        """For each entry of `like`, whether that row's slice holds NaN or infinity."""
        bad = ~self.values.isfinite().transpose(0, 1).flatten(1).all(1)
        rows = _picked(torch.arange(len(like), device=like.device), self.rows)
        return torch.zeros_like(like).index_add_(0, rows, bad.to(like)) > 0


class WideHead:
    """`entries` gives each task's place in `vector`. `run` comes before the methods below it."""

    def __init__(
        self, vector: GradientEdge, entries: dict[int, int], nodes: list[Node], stride: int
    ) -> None:
        self._vector, self._entries, self._stride = vector, entries, stride
        self._layer: Any = nodes[-1]
        pairs: Any = self._layer.next_functions
        *bias, self._inputs, matrix = (GradientEdge(*pair) for pair in pairs)
        self._bias, self._matrix = (
            list(_casts(bias[0].node if bias else None)),
            [*_casts(matrix.node)],
        )
        #: All that the tasks' passes skip.
        self.nodes = [*nodes, *self._bias, *self._matrix]
        self._slopes = self._weight = torch.empty(0)

    @staticmethod
    def find(vector: GradientEdge, entries: dict[int, int]) -> "WideHead | None":
        head = WideHead(vector, entries, *found) if (found := find_layer(vector)) else None
        return head if head and head._is_plain() else None

    def _is_plain(self) -> bool:
        layer, outputs = self._layer, shape_of(GradientEdge(self._layer, 0))
        if self._inputs.node is None or 0 in (*outputs, *shape_of(self._inputs)):
            return False
        if any(getattr(layer, f"_saved_{factor}", 1) != 1 for factor in ("alpha", "beta")):
            return False
        for chain in filter(None, (self._matrix, self._bias)):
            # A leaf's hook must see each task's gradient.
            if not is_leaf_node(chain[-1]) or (leaf := chain[-1].variable)._backward_hooks:
                return False
            if leaf.layout != torch.strided or (chain is self._bias and leaf.shape != outputs[1:]):
                return False
        return not layer._input_metadata[0].dtype.is_complex

    def run(self, seeds: Seeds) -> None:
        """The pass from the losses to the layer. It keeps the graph."""
        (count,) = shape_of(self._vector)
        factors = {entry: seeds[task] for task, entry in self._entries.items()}
        start = Start([self._vector], [self._seed([factors.get(k, 0.0) for k in range(count)])])
        end: Any = [GradientEdge(self._layer, 0)]
        (slopes,) = torch.autograd.grad(start.outputs, end, start.factors, retain_graph=True)
        slopes = slopes.reshape(len(slopes), -1, count, self._stride)
        if len(factors) < count:  # an absent task's loss may be NaN
            present = torch.tensor([entry in factors for entry in range(count)], device="cpu")
            slopes = slopes.where(upload(present, slopes.device)[:, None], 0)
        weight = self._layer._saved_mat2.detach().unflatten(1, slopes.shape[1:])
        # (entries, a task's outputs, examples) and (entries, a task's outputs, inputs)
        self._slopes, self._weight = (
            part.permute(2, 1, 3, 0).flatten(1, 2).contiguous() for part in (slopes, weight)
        )

    def _seed(self, factors: Sequence[Tensor | float]) -> Tensor:
        like = self._vector.node._input_metadata[self._vector.output_nr]
        if tensors := [factor for factor in factors if isinstance(factor, Tensor)]:
            zero = torch.zeros_like(tensors[0])
            seed = torch.stack([f if isinstance(f, Tensor) else zero for f in factors])
            return seed.to(like.dtype).to(like.device)
        if all(factor == 1 for factor in factors):
            return torch.ones(len(factors), dtype=like.dtype, device=like.device)
        return upload(torch.tensor(factors, dtype=like.dtype, device="cpu"), like.device)

    def start(self, task: int) -> Start:
        entry = self._entries[task]
        return Start([self._inputs], [self._slopes[entry].T @ self._weight[entry]])

    def start_all(self, tasks: list[int]) -> Start:
        """With the tasks along a new first axis."""
        entries = [self._entries[task] for task in tasks]
        slopes, weight = _picked(self._slopes, entries), _picked(self._weight, entries)
        return Start([self._inputs], [slopes.mT @ weight])

    def slices(self, leaves: Collection[Tensor], first_row: int = 0) -> Iterator[Slices]:
        """The gradients of those of the layer's own leaves that are in `leaves`."""
        tasks = {entry: task for task, entry in self._entries.items()}
        rows = [first_row + tasks.get(entry, 0) for entry in range(len(self._slopes))]
        for chain in filter(None, (self._matrix, self._bias)):
            if (leaf := chain[-1].variable) not in leaves:
                continue
            if chain is self._bias:
                values, transposed = self._slopes.sum(2), False
            else:
                name = "_saved_mat1" if operation(self._layer) == "Addmm" else "_saved_self"
                values = self._slopes.flatten(0, 1) @ getattr(self._layer, name).detach()
                values = values.unflatten(0, self._slopes.shape[:2])
                transposed = list(map(operation, chain)).count("T") % 2 == 0
            values = values.unflatten(1, (-1, self._stride)).transpose(0, 1)
            yield Slices(leaf, transposed, rows, values.to(leaf))

    def entry(self, task: int) -> int:
        return self._entries[task]

    def gram_at(self, features: Sequence[Tensor], tasks: int, backend: Backend) -> Tensor | None:
        """If a task has one output, its gradient at the layer's input is an outer product, and the
        Gram matrix is the entrywise product of those of the two factors."""
        edge: Any = self._inputs
        if len(features) > 1 or watched(features[0]) or self._slopes.shape[1] > 1:
            return None
        while edge[:2] != get_gradient_edge(features[0])[:2]:
            if operation(edge.node) not in ("ToCopy", "View"):
                return None
            edge = GradientEdge(*edge.node.next_functions[0])
        if self._slopes.device != features[0].device:
            return None
        gram = backend.gram(self._slopes[:, 0]) * backend.gram(self._weight[:, 0])
        places = [self._entries.get(task, len(gram)) for task in range(tasks)]
        return _picked(_picked(functional.pad(gram, (0, 1, 0, 1)), places).T, places).contiguous()


def _casts(node: Any) -> Iterator[Any]:
    """The nodes from a weight or a bias to what it was cast or transposed from."""
    while node is not None:
        yield node
        node = node.next_functions[0][0] if operation(node) in ("T", "ToCopy") else None


def _picked(tensor: Tensor, rows: list[int]) -> Tensor:
    """Sends nothing to the device if the rows are in order."""
    if rows == list(range(len(rows))):
        return tensor[: len(rows)]
    return tensor[upload(torch.tensor(rows, device="cpu"), tensor.device)]
