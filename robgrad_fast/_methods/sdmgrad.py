"""Stochastic direction-oriented multi-objective gradient descent."""

import torch
from torch import Tensor

from .._extension import _C
from .base.hyperparameters import Hyperparameter, check_integer, check_number
from .base.shares import redivide, shares_among
from .base.state import State
from .base.stochastic import StochasticMethod


class SDMGrad(StochasticMethod):
    """MGDA drawn towards the mean gradient. With u = 1/p, and A = G over the square of the mean
    gradient norm, v starts at u and each step repeats `iterations` times, from m = 0,

        m = momentum·m + A(v + λu),    v = projection onto the simplex of v − lr·m

    Then w = (v + λu) / (1 + λ). With `independent_batches`, three micro-batches give J₁J₂ᵀ in
    place of G and the direction J₃ᵀw.

    Xiao, Ban and Ji, "Direction-Oriented Multi-Objective Learning", 2023.

    Examples:
        >>> SDMGrad()(torch.eye(2), [1.0, 1.0]).tolist()
        [0.5, 0.5]
    """

    _batches = 3

    lr = Hyperparameter(lambda self: self._descent[0])
    momentum = Hyperparameter(lambda self: self._descent[1])
    iterations = Hyperparameter(lambda self: self._descent[2])
    lambda_ = Hyperparameter(lambda self: self._lambda)
    independent_batches = Hyperparameter()

    def __init__(
        self,
        *,
        lr: float = 10.0,
        momentum: float = 0.5,
        iterations: int = 20,
        lambda_: float = 0.3,
        independent_batches: bool = False,
    ) -> None:
        self._descent = (
            check_number("lr", lr),
            check_number("momentum", momentum, 0, 1),
            check_integer("iterations", iterations, 1, 100_000),
        )
        self._lambda = check_number("lambda_", lambda_)
        self._independent_batches = bool(independent_batches)

    def weigh(self, gram: Tensor, losses: Tensor, state: State, present: Tensor | slice) -> Tensor:
        start, shift = shares_among(state["weights"], present).numpy(), self._lambda / len(losses)
        point = _C.sdmgrad(gram.numpy(), start, shift, *self._descent)
        redivide(state["weights"], present, torch.from_numpy(point))
        return torch.from_numpy((point + shift) / (1 + self._lambda))
