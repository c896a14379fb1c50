"""The shortest convex combination of the gradients."""

import torch
from torch import Tensor

from .._backends import Backend, SimplexProblem
from .base.method import Method
from .base.state import State


class MGDA(Method):
    """w = argmin wᵀGw over the simplex, so no task's loss rises to first order.

    The direction is 0 wherever some gradients cancel, and so if one is zero.

    Désidéri, "Multiple-Gradient Descent Algorithm", 2012; Sener and Koltun, 2018.

    Examples:
        >>> MGDA()(torch.tensor([[1.0, 0.0], [0.0, 3.0]]), [1.0, 1.0]).round(decimals=6).tolist()
        [0.75, 0.25]
    """

    def weigh(self, gram: Tensor, losses: Tensor, state: State, present: Tensor | slice) -> Tensor:
        return min_norm_weights(self._kernels(gram.device), gram, losses)


def min_norm_weights(backend: Backend, gram: Tensor, losses: Tensor) -> Tensor:
    return backend.simplex_qp(gram, SimplexProblem(torch.zeros_like(losses), None, 1.0, 0.0))
