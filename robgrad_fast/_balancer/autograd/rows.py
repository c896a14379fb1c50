"""One pass's gradients, and how they are added up."""

import torch
from torch import Tensor

Row = dict[Tensor, Tensor]  # the gradient of each leaf that the pass reached


def take_over(row: Row) -> None:
    """Copies each gradient that something else can see, so that all may be kept and changed."""
    for leaf in row:
        # Dropping the original leaves this alias as the one user, unless there are others.
        row[leaf] = row[leaf].detach()
        if not is_sole_user_of_storage(row[leaf]):
            row[leaf] = row[leaf].clone()


def is_sole_user_of_storage(tensor: Tensor) -> bool:
    """Autograd may hand out one tensor twice, a view, or a tensor that a hook has kept."""
    # The CPU builds of torch 2.4 cannot count a storage's users.
    if tensor.is_sparse or not hasattr(torch._C, "_storage_Use_Count"):
        return False
    storage = tensor.untyped_storage()
    return (
        torch._C._storage_Use_Count(storage._cdata) == 2  # the tensor, and `storage` itself
        and storage.resizable()  # not borrowed, as from NumPy
        and storage.nbytes() == tensor.nbytes
    )


def add_row(total: Row, row: Row) -> None:
    """Moves `row` into `total`. Both have been taken over."""
    while row:
        leaf, gradient = row.popitem()
        total[leaf] = _sum(total[leaf], gradient) if leaf in total else gradient


def _sum(total: Tensor, gradient: Tensor) -> Tensor:
    return gradient + total if total.is_sparse and not gradient.is_sparse else total.add_(gradient)


def add_to_grad(leaf: Tensor, gradient: Tensor) -> None:
    """As autograd would. `gradient` becomes the leaf's own, and may be changed from then on."""
    if leaf.grad is not None:
        gradient = _sum(leaf.grad, gradient)
        if gradient is leaf.grad:
            return
    # Fused optimisers take for granted that a gradient has its parameter's strides.
    if not gradient.is_sparse and gradient.stride() != leaf.stride():
        gradient = torch.empty_like(leaf, dtype=gradient.dtype).copy_(gradient)
    leaf.grad = gradient
