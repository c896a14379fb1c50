"""The autograd graph behind one batch's losses."""

import contextlib
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import Node
from torch.nn.parallel import DistributedDataParallel

from ..jacobian.linear_head import WideHead
from .reentrant import is_leaf_node, refusing_strangers, walk
from .roots import Roots, Seeds, Start
from .rows import Row, add_row, take_over
from .saved_tensors import free_saved_tensors, repeatable

_NEEDS_MODEL = (
    "reentrant checkpointing hides parameters from the graph: pass model= to the balancer, or set "
    "use_reentrant=False"
)


class Graph:
    """Finds the leaves that the losses reach, and runs backward passes to them.

    `params` are the compared parameters that may be among those leaves, and `heads` are the others.
    `named` lists a model's parameters, if there is one. No pass leaves a trace in `.grad`.
    """

    _gathers = False  # whether the graph's leaves are copies of the parameters

    def __init__(
        self,
        losses: Sequence[Tensor | None],
        params: Sequence[Tensor],
        named: Sequence[Tensor] | None,
        wrappers: Sequence[DistributedDataParallel] = (),
    ) -> None:
        self.losses = {
            task: loss
            for task, loss in enumerate(losses)
            if loss is not None and loss.requires_grad
        }
        self.roots = Roots(self.losses)
        self._named, self._wrappers = named, wrappers
        self._seen: set[Node] = set()
        self._leaves: dict[Tensor, None] = {}
        self._functions: list[Any] = []
        # A node belongs to the last task that needs it, and can be freed after that task's pass.
        self._nodes = {task: self._walk(self.roots.node(task)) for task in reversed(self.losses)}
        kinds = {node._forward_cls for node in self._functions}
        #: A custom function may run a backward pass of its own, to leaves that the graph lacks.
        self.opaque = self._gathers or bool(kinds)
        #: These work only under `backward`, and never under `torch.autograd.grad`.
        self.reentrant = self._gathers or any("Checkpoint" in kind.__name__ for kind in kinds)
        self.compiled = any(kind.__name__ == "CompiledFunction" for kind in kinds)
        #: The ranks must then make the same passes.
        self.communicates = any(map(_communicates, kinds))
        self.params = [param for param in params if self.opaque or param in self._leaves]
        others = self._leaves | dict.fromkeys(named or () if self.opaque else ())
        compared = set(params)
        self.heads = [leaf for leaf in others if leaf not in compared]
        self._check()

    def _walk(self, root: Node) -> list[Node]:
        nodes: list[Node] = []
        for node in walk(root, self._seen):
            if is_leaf_node(node):
                if node.variable.requires_grad:
                    self._leaves[node.variable] = None
                continue
            nodes.append(node)
            if isinstance(node, BackwardCFunction):
                self._functions.append(node)
        return nodes

    def nodes(self) -> list[Node]:
        """All but the leaves'."""
        return [node for nodes in self._nodes.values() for node in nodes]

    def _check(self) -> None:
        if self.reentrant and self._named is None:
            raise ValueError(_NEEDS_MODEL)
        for node in self._functions:
            if hasattr(node, "ddp_weakref") and node.ddp_weakref().static_graph:
                raise ValueError(
                    "DistributedDataParallel(static_graph=True) averages and writes .grad on its "
                    "own: set static_graph=False"
                )
        for leaf in self.params + self.heads:
            if leaf._post_accumulate_grad_hooks or hasattr(leaf, "_in_backward_optimizers"):
                raise ValueError(
                    f"a parameter of shape {tuple(leaf.shape)} has a post-accumulate-grad hook, "
                    "which the balancer would never run: remove it, and call optimizer.step() "
                    "after backward()"
                )
            if hasattr(leaf, "_is_flat_param") or hasattr(leaf, "_fsdp_flattened"):
                raise ValueError("FullyShardedDataParallel is not supported: use fully_shard")

    def wide_head(self, tasks: Collection[int]) -> WideHead | None:
        """The linear layer in which each of these tasks has outputs of its own, if there is one."""
        found = None if self.reentrant else self.roots.one_vector(tasks)
        return found and WideHead.find(*found)

    def task_gradients(
        self, seeds: Seeds, retain_graph: bool, head: WideHead | None = None
    ) -> Iterator[tuple[int, Row]]:
        """One pass for each task in `seeds`. With `head`, which has been run, the passes start
        below it, and the rows lack its own leaves' gradients."""
        leaves, last = self.params + self.heads, max(seeds, default=None)
        for task in self.losses:
            if task in seeds:
                again, own = retain_graph or task != last, () if retain_graph else self._nodes[task]
                start = head.start(task) if head else self.roots.start({task: seeds[task]})
                yield task, self._gradients(start, leaves, again, False, own)
            if not retain_graph and task != last:
                free_saved_tensors(self._nodes[task])
        if head and not retain_graph:
            free_saved_tensors(head.nodes)

    def gradients(
        self, seeds: Seeds, leaves: Sequence[Tensor], retain_graph: bool, create_graph: bool = False
    ) -> Row:
        """One pass for the sum of the losses in `seeds`, each times its factor."""
        if not seeds:
            return {}
        return self._gradients(self.roots.start(seeds), leaves, retain_graph, create_graph, ())

    def _gradients(
        self,
        start: Start,
        leaves: Sequence[Tensor],
        retain_graph: bool,
        create_graph: bool,
        done: Sequence[Node],
    ) -> Row:
        """No later pass needs the nodes in `done`."""
        if not leaves:
            return {}
        if not self.opaque:
            return _grad(start, leaves, retain_graph, create_graph)
        known = self.params + self.heads
        with (
            _grads_set_aside(known),
            repeatable(self._functions if retain_graph else (), set(done)),
        ):
            if self.reentrant:
                with _unhooked(self._wrappers), self._guard(known), _explained():
                    torch.autograd.backward(*start, retain_graph)
                row = {}
            else:
                # All of them, or autograd might skip a function that hides one of `leaves`.
                row = _grad(start, known, retain_graph, create_graph)
            hidden = self._harvest(known)
        if hidden and self._named is None:
            raise ValueError(_NEEDS_MODEL)
        if hidden and create_graph:
            raise RuntimeError("a custom function runs a backward pass of its own")
        if not create_graph:
            take_over(row)  # a custom function may hand out the same buffer in every pass
        take_over(hidden)
        add_row(row, hidden)
        return {leaf: row[leaf] for leaf in leaves if leaf in row}

    def gradients_at(self, start: Start, tensors: Sequence[Tensor]) -> Row:
        """One pass that ends at `tensors`, which need not be leaves. It keeps the graph."""
        if not self.opaque:
            return _grad(start, tensors, retain_graph=True)
        with _grads_set_aside(self.params + self.heads), repeatable(self._functions):
            row = _grad(start, tensors, retain_graph=True)
        take_over(row)
        return row

    def _guard(self, known: Sequence[Tensor]) -> contextlib.AbstractContextManager[None]:
        return refusing_strangers(self._functions, set(known))

    def _harvest(self, leaves: Sequence[Tensor]) -> Row:
        return {leaf: leaf.grad for leaf in leaves if leaf.grad is not None}

    def free(self, tasks: Sequence[int]) -> None:
        """Frees what the passes so far have left of these tasks' nodes."""
        for task in tasks:
            free_saved_tensors(self._nodes[task])


def _grad(
    start: Start, leaves: Sequence[Tensor], retain_graph: bool, create_graph: bool = False
) -> Row:
    with _explained():
        found = torch.autograd.grad(
            start.outputs, leaves, start.factors, retain_graph, create_graph, allow_unused=True
        )
    return {leaf: entry for leaf, entry in zip(leaves, found, strict=True) if entry is not None}


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if "selective activation checkpoint" not in str(error):
            raise
        raise RuntimeError(
            "selective activation checkpointing allows one backward pass, but the balancer needs "
            "one per task: remove context_fn from checkpoint()"
        ) from error


def _communicates(function: type) -> bool:
    name = function.__name__
    collective = function.__module__.startswith("torch.distributed") or "Gather" in name
    return collective or name == "SyncBatchNorm"


@contextlib.contextmanager
def _grads_set_aside(leaves: Sequence[Tensor]) -> Iterator[None]:
    grads = [leaf.grad for leaf in leaves]
    try:
        for leaf in leaves:
            leaf.grad = None
        yield
    finally:
        for leaf, grad in zip(leaves, grads, strict=True):
            leaf.grad = grad


@contextlib.contextmanager
def _unhooked(wrappers: Sequence[DistributedDataParallel]) -> Iterator[None]:
    """As if the forward pass had run under `no_sync`. A later `loss.backward()` still averages."""
    for wrapper in wrappers:
        wrapper.reducer._reset_state()
    yield
    for wrapper in wrappers:
        if wrapper.require_forward_param_sync:
            wrapper.reducer.prepare_for_backward([])
