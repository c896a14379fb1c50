"""Reentrant checkpoints. Each recomputes a graph of its own in the backward pass, and runs it."""

import contextlib
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node, get_gradient_edge
from torch.utils._pytree import tree_leaves


def walk(start: Node | None, seen: set[Node]) -> Iterator[Any]:
    """The nodes that `start` leads to and that are not yet in `seen`, to which they are added."""
    pending = [start]
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            yield node
            pending.extend(child for child, _ in node.next_functions)


def is_leaf_node(node: Node) -> bool:
    return isinstance(node, torch._C._functions.AccumulateGrad)  # type: ignore[attr-defined]


@contextlib.contextmanager
def refusing_strangers(functions: Sequence[Any], known: Collection[Tensor]) -> Iterator[None]:
    """Stops a checkpoint before it adds each task's gradient to a parameter that is not `known`.

    PyTorch, DeepSpeed, Megatron and FairScale all keep what they recompute in `run_function`.
    """
    originals = {node: node.run_function for node in functions if hasattr(node, "run_function")}
    try:
        for node, function in originals.items():
            node.run_function = _checked(function, known)
        yield
    finally:
        for node, function in originals.items():
            node.run_function = function


def _checked(function: Callable[..., Any], known: Collection[Tensor]) -> Callable[..., Any]:
    def run(*args: Any, **kwargs: Any) -> Any:
        outputs = function(*args, **kwargs)
        seen: set[Node] = set()
        for output in tree_leaves(outputs):
            if isinstance(output, Tensor) and output.requires_grad:
                for node in walk(get_gradient_edge(output).node, seen):
                    if hasattr(node, "run_function"):
                        node.run_function = _checked(node.run_function, known)
                    elif is_leaf_node(node):
                        _check_known(node.variable, known)
        return outputs

    return run


def _check_known(leaf: Tensor, known: Collection[Tensor]) -> None:
    if isinstance(leaf, torch.nn.Parameter) and leaf not in known:
        raise ValueError(
            f"reentrant checkpointing hides a parameter of shape {tuple(leaf.shape)} from the "
            "balancer: make it part of model, or set use_reentrant=False"
        )
