"""The "torch" back end, for devices without kernels: torch's own operators, and the CPU solver.

J is copied a piece at a time, so the memory needed does not grow with n. Each solve waits for the
device.
"""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from .._arguments import CPU, float64_device
from .._extension import _C
from .._types import AutoProblem, AutoSolution, BarrierResult, Direction, Jacobian, JacobianRow, Out
from .backend import Backend, SimplexProblem
from .cpu import CpuBackend

_PIECE = 1 << 22  # elements of J copied at a time
# A matrix product's rounding grows with its inner length, so it takes this many columns at most.
_RUN = {torch.float32: 64, torch.float64: 1024}
_FLOAT32_SUMS = 32  # products added up on a device without float64, before they leave it


class PortableBackend(Backend):
    name = "torch"

    def check_device(self, device: torch.device) -> None:
        if device.type == "meta":
            raise ValueError(f"backend 'torch' cannot run on tensors on device {device}")

    @torch.no_grad()
    def gram(self, J: Jacobian) -> Tensor:
        _C.Operands(J)
        blocks = [block for block in map(_filled, _blocks(J)) if block]
        device = blocks[0][0].device if blocks else CPU
        home = float64_device(device)
        # float64 where there is one: neither autocast nor the TF32 switches can touch it.
        dtype = torch.float64 if home == device else torch.float32
        total = torch.zeros(len(J), len(J), dtype=torch.float64, device=home)
        for block in blocks:
            # With many tasks the products outgrow the columns that they come from.
            per_column = len(J) * math.ceil(len(J) / _RUN[dtype])
            for rows in _pieces(block, _PIECE // per_column):
                total += _products(_matrix(rows, dtype)).to(home).double().sum(dim=0)
        return total.triu() + total.triu(1).T

    @torch.no_grad()
    def combine(self, J: Jacobian, weights: Tensor, out: Out) -> Direction:
        direction = _C.Operands(J).direction(out)
        targets = [direction] if isinstance(direction, Tensor) else direction
        factors: dict[torch.dtype, Tensor] = {}
        for block, target in zip(map(_filled, _blocks(J)), targets, strict=True):
            if target is None:
                continue
            if not block:
                target.zero_()
                continue
            dtype = torch.promote_types(target.dtype, torch.float32)
            if dtype not in factors:
                factors[dtype] = weights.to(dtype).to(target.device)[:, None]
            for part, *rows in _pieces([target, *block], _PIECE // len(J)):
                # Not a matrix product, which may run in TF32.
                part.copy_(_matrix(rows, dtype).mul_(factors[dtype]).sum(dim=0).view(part.shape))
        return direction

    def simplex_qp(self, gram: Tensor, problem: SimplexProblem) -> Tensor:
        home = float64_device(gram.device)
        alpha, beta = float(problem.alpha), float(problem.beta)
        if not (0 <= alpha < math.inf and 0 <= beta < math.inf):
            return torch.full((len(gram),), math.nan, dtype=torch.float64, device=home)
        previous, scales = (x if x is None else x.cpu() for x in (problem.previous, problem.scales))
        on_host = SimplexProblem(problem.losses.cpu(), previous, alpha, beta, scales)
        return CpuBackend().simplex_qp(gram.cpu(), on_host).to(home)

    def auto_qp(self, gram: Tensor, problem: AutoProblem) -> AutoSolution:
        on_host = AutoProblem._make(x if x is None else x.cpu() for x in problem)
        solution = CpuBackend().auto_qp(gram.cpu(), on_host)
        return AutoSolution._make(x.to(float64_device(gram.device)) for x in solution)

    def barrier_qp(self, gram: Tensor, phi: Tensor) -> BarrierResult:
        home = float64_device(gram.device)
        multipliers, feasible = CpuBackend().barrier_qp(gram.cpu(), phi.cpu())
        return BarrierResult(multipliers.to(home), feasible.to(home))


def _blocks(J: Jacobian) -> list[JacobianRow]:
    """The p gradients of each parameter."""
    return [J.unbind()] if isinstance(J, Tensor) else list(zip(*J, strict=True))


def _filled(block: JacobianRow) -> list[Tensor]:
    """With zeros that take no memory in place of None. Empty if no task has this gradient."""
    given = [entry for entry in block if entry is not None]
    if len(given) in (0, len(block)):
        return given
    zero = given[0].new_zeros(()).expand(given[0].shape)
    return [zero if entry is None else entry for entry in block]


def _pieces(tensors: Sequence[Tensor], limit: int) -> Iterator[Sequence[Tensor]]:
    """Cuts tensors of one shape alike, into views of at most `limit` elements."""
    size, shape = tensors[0].numel(), tensors[0].shape
    if size <= limit:
        yield tensors
        return
    dim = next(dim for dim, length in enumerate(shape) if length > 1)
    length = max(1, limit // (size // shape[dim]))
    for start in range(0, shape[dim], length):
        kept = min(length, shape[dim] - start)
        yield from _pieces([tensor.narrow(dim, start, kept) for tensor in tensors], limit)


def _matrix(rows: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
    """A fresh (p, columns) copy."""
    stacked = rows[0].new_empty(len(rows), *rows[0].shape)
    return torch.stack(tuple(rows), out=stacked).view(len(rows), -1).to(dtype)


def _products(matrix: Tensor) -> Tensor:
    """Matrices that add up to the Gram matrix, each with a bounded rounding error."""
    tasks, columns = matrix.shape
    run = max(1, min(_RUN[matrix.dtype], columns))
    sums = 1 if matrix.dtype == torch.float64 else max(1, min(_FLOAT32_SUMS, columns // run))
    if padding := -columns % (run * sums):
        matrix = torch.nn.functional.pad(matrix, (0, padding))
    runs = matrix.view(tasks, -1, run).transpose(0, 1)
    # Autocast leaves an operator with `out` alone.
    products = torch.bmm(runs, runs.mT, out=runs.new_empty(len(runs), tasks, tasks))
    return products if sums == 1 else products.view(-1, sums, tasks, tasks).sum(dim=1)
