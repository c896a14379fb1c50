"""`rf.reference` behind the same checks as the fast back ends."""

import torch
from torch import Tensor

from .. import reference
from .._arguments import float64_device
from .._extension import _C
from .._types import AutoProblem, AutoSolution, BarrierResult, Direction, Jacobian, Out
from ..reference._auto import auto_qp
from .backend import Backend, SimplexProblem


class ReferenceBackend(Backend):
    name = "reference"

    def check_device(self, device: torch.device) -> None:
        if device != float64_device(device):
            raise ValueError(f"backend 'reference' needs float64, which device {device} lacks")

    def gram(self, J: Jacobian) -> Tensor:
        _C.Operands(J)
        return reference.gram(J)

    def combine(self, J: Jacobian, weights: Tensor, out: Out) -> Direction:
        return reference.combine(J, weights, out=_C.Operands(J).direction(out))

    def simplex_qp(self, gram: Tensor, problem: SimplexProblem) -> Tensor:
        losses, previous, alpha, beta, scales = problem
        if scales is not None:
            gram, losses = gram / scales / scales[:, None], losses / scales
        return reference.simplex_qp(gram, losses, previous, alpha=alpha, beta=beta)

    def auto_qp(self, gram: Tensor, problem: AutoProblem) -> AutoSolution:
        return auto_qp(gram, problem)

    def barrier_qp(self, gram: Tensor, phi: Tensor) -> BarrierResult:
        return reference.barrier_qp(gram, phi)
