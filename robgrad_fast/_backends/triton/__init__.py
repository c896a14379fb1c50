"""The Triton back end. A step is two launches, and for p ≤ 64 the host never waits for them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from ..._arguments import FLOAT_DTYPES, check_gram, tasks_and_device
from ..._types import (
    AVERAGES,
    AutoProblem,
    AutoResult,
    AutoSolution,
    BarrierResult,
    Direction,
    Jacobian,
    Out,
    RobGradResult,
)
from ..backend import Backend, SimplexProblem
from ..portable import PortableBackend
from . import auto, combine, solve, tree
from .launch import INTERPRETED, driver_fault, launch, multiprocessors
from .parts import MOST_PROGRAMS, Part, Parts
from .shapes import MOST_TASKS, padded, shape_for, solver_warps
from .small import NO_PROBLEM, SmallOperands

_DTYPES = dict(zip(FLOAT_DTYPES, (tl.float32, tl.float64, tl.bfloat16, tl.float16), strict=True))
_COMBINE_PROGRAMS = 32  # per multiprocessor: more than fit, so that early finishers find work


class TritonBackend(Backend):
    name = "triton"

    def __init__(self, *, fused: bool = True) -> None:
        """Without `fused` the QP gets a launch of its own, to measure what fusion gains."""
        self._fused = fused
        self._general = PortableBackend()

    def check_device(self, device: torch.device) -> None:
        if reason := _refusal(device):
            raise ValueError(f"backend 'triton' cannot run on tensors on device {device}: {reason}")

    def gram(self, J: Jacobian) -> Tensor:
        tasks, device = tasks_and_device(J)
        if tasks > MOST_TASKS or device is None:
            return self._general.gram(J)
        operands = Parts(J, device, reads=True, writes=False)
        return _gram(operands.parts, tasks, None)

    def combine(self, J: Jacobian, weights: Tensor, out: Out) -> Direction:
        tasks, device = tasks_and_device(J)
        if device is None:
            return self._general.combine(J, weights, out)
        weights = SmallOperands(device).as_float64("weights", weights, (tasks,))
        operands = Parts(J, device, out, reads=False, writes=True)
        _combine(operands.parts, weights, skips_zeros=False)
        return operands.direction

    def simplex_qp(self, gram: Tensor, problem: SimplexProblem) -> Tensor:
        if len(gram) > MOST_TASKS:
            return self._general.simplex_qp(gram, problem)
        return _simplex_qp(gram, problem)[0]

    def barrier_qp(self, gram: Tensor, phi: Tensor) -> BarrierResult:
        tasks, device = len(gram), gram.device
        if tasks > MOST_TASKS:
            return self._general.barrier_qp(gram, phi)
        small = SmallOperands(device)
        result = BarrierResult(_empty(device, tasks - 1), gram.new_empty((), dtype=torch.bool))
        _solve(solve.barrier_kernel, gram, *result, tasks, *small.of("phi", phi, (tasks - 1,)))
        return result

    def robgrad(self, J: Jacobian, problem: SimplexProblem, out: Out) -> RobGradResult:
        tasks, device = tasks_and_device(J)
        if device is None:
            zeros = problem.losses.new_zeros(tasks, tasks, dtype=torch.float64)
            weights = self.simplex_qp(zeros, problem)
            return RobGradResult(self.combine(J, weights, out), weights, zeros)
        if tasks > MOST_TASKS:
            return super().robgrad(J, problem, out)
        operands = Parts(J, device, out, reads=True, writes=True)
        if self._fused:
            small = SmallOperands(device)
            weights, applied = _empty(device, tasks), _empty(device, tasks)
            arguments = weights, applied, 1, *small.of_problem(problem, tasks)
            matrix = _gram(operands.parts, tasks, _Solver(solve.gram_kernel, arguments))
        else:
            matrix = _gram(operands.parts, tasks, None)
            weights, applied = _simplex_qp(matrix, problem)
        # Any zero among the weights came from a finite G, and so from a finite J.
        _combine(operands.parts, applied, skips_zeros=True)
        return RobGradResult(operands.direction, weights, matrix)

    def auto_qp(self, gram: Tensor, problem: AutoProblem) -> AutoSolution:
        tasks, device = len(gram), gram.device
        if tasks > MOST_TASKS:
            return self._general.auto_qp(gram, problem)
        small, solution = SmallOperands(device), _empty_solution(device, tasks)
        _solve(auto.auto_kernel, gram, tasks, *solution, *small.of_auto_problem(problem, tasks))
        return solution

    def auto_robgrad(self, J: Jacobian, problem: AutoProblem, out: Out) -> AutoResult:
        tasks, device = tasks_and_device(J)
        if device is None or tasks > MOST_TASKS or not self._fused:
            return super().auto_robgrad(J, problem, out)
        operands = Parts(J, device, out, reads=True, writes=True)
        small, solution = SmallOperands(device), _empty_solution(device, tasks)
        arguments = *solution, *small.of_auto_problem(problem, tasks)
        matrix = _gram(operands.parts, tasks, _Solver(auto.auto_gram_kernel, arguments))
        _combine(operands.parts, solution.weights, skips_zeros=True)
        return AutoResult(operands.direction, solution, matrix)


def _refusal(device: torch.device) -> str | None:
    if INTERPRETED:
        return None if device.type == "cpu" else "with TRITON_INTERPRET=1 it serves the CPU only"
    if device.type != "cuda":
        return "it needs a CUDA device, or TRITON_INTERPRET=1 for the CPU"
    if torch.version.hip or torch.cuda.get_device_capability(device) < (8, 0):
        return "it needs an NVIDIA GPU of compute capability 8.0 or later"
    return driver_fault()


class _Solver(NamedTuple):
    """A kernel that forms G, and the arguments of the QP that it then solves."""

    kernel: Any
    arguments: tuple[Any, ...]


def _gram(parts: Sequence[Part], tasks: int, solver: _Solver | None) -> Tensor:
    """G, in one launch for each dtype. The last launch also runs the solver."""
    device = parts[0].table.device
    matrix = _empty(device, tasks, tasks)
    no_solver = _Solver(solve.gram_kernel, (matrix, matrix, 0, *NO_PROBLEM))
    earlier = matrix  # not read by the first launch
    for index, part in enumerate(parts):
        shape = shape_for(tasks, part.dtype)
        most = min(MOST_PROGRAMS, shape.resident * multiprocessors(device))
        programs, span = _split(part, shape.width, most)
        # Each level of the tree is FAN_IN times smaller than the one before.
        partials = _empty(device, programs + 2 * -(-programs // tree.FAN_IN.value), shape.rows**2)
        if index:
            earlier, matrix = matrix, _empty(device, tasks, tasks)
        kernel, arguments = solver if solver and index == len(parts) - 1 else no_solver
        launch(
            kernel,
            programs,
            device,
            *(part.table, part.tickets, partials, earlier, matrix),
            *(index, part.blocks, tasks, span, *part.dense, part.read_layout),
            *arguments,
            *(_DTYPES[part.dtype], shape.rows, shape.width, shape.narrow, shape.dots),
            num_warps=shape.warps,
            maxnreg=shape.registers,
            enable_fp_fusion=False,
        )
    return matrix


def _empty_solution(device: torch.device, tasks: int) -> AutoSolution:
    return AutoSolution(_empty(device, tasks), _empty(device, AVERAGES, tasks), _empty(device, 2))


def _simplex_qp(gram: Tensor, problem: SimplexProblem) -> tuple[Tensor, Tensor]:
    tasks, device = len(gram), gram.device
    weights, applied = _empty(device, tasks), _empty(device, tasks)
    small = SmallOperands(device)
    _solve(solve.simplex_kernel, gram, weights, applied, tasks, *small.of_problem(problem, tasks))
    return weights, applied


def _solve(function: Any, gram: Tensor, *arguments: Any) -> None:
    matrix = SmallOperands(gram.device).as_float64("gram", check_gram(gram), gram.shape)
    rows = padded(len(gram))
    options = {"num_warps": solver_warps(rows), "enable_fp_fusion": False}
    launch(function, 1, gram.device, matrix, *arguments, rows, **options)


def _combine(parts: Sequence[Part], weights: Tensor, *, skips_zeros: bool) -> None:
    most = _COMBINE_PROGRAMS * multiprocessors(weights.device)
    for part in parts:
        programs, span = _split(part, combine.WIDTH.value, most)
        launch(
            combine.combine_kernel,
            programs,
            weights.device,
            *(part.table, weights, int(skips_zeros), part.blocks, len(weights), span),
            *(*part.dense, part.write_layout, *part.out, _DTYPES[part.dtype]),
            num_warps=combine.WARPS,
            maxnreg=combine.REGISTERS[part.dtype.itemsize],
            enable_fp_fusion=True,
        )


def _split(part: Part, tile: int, most: int) -> tuple[int, int]:
    """The number of programs, and the columns that each one takes: whole tiles."""
    tiles = max(1, -(-part.columns // tile))
    each = -(-tiles // most)
    return -(-tiles // each), each * tile


def _empty(device: torch.device, *shape: int) -> Tensor:
    """Torch's allocator keeps streams and graphs apart, so no workspace is shared."""
    return torch.empty(shape, dtype=torch.float64, device=device)
