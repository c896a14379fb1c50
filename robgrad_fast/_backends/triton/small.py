"""The operands with one value per task, or one in all, as the kernels' arguments."""

import torch
from torch import Tensor

from ..._arguments import FLOAT_DTYPES
from ..._types import AVERAGES, AutoProblem, Coefficient
from ..backend import SimplexProblem

NO_PROBLEM = (0,) * 10 + (0.0, 0.0)


class SmallOperands:
    """Keeps alive the tensors whose addresses it gives out, so it must outlive the launch.

    It also checks them: the operators come here unchecked, and a kernel would read what it is told.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._kept: list[Tensor] = []

    def as_float64(self, name: str, value: Tensor, shape: tuple[int, ...]) -> Tensor:
        return self._checked(name, value, shape).double().contiguous()

    def of(self, name: str, value: Coefficient | None, shape: tuple[int, ...]) -> tuple[int, int]:
        """The address and the form that `values.read` takes."""
        if not isinstance(value, Tensor):
            return 0, 0
        value = self._checked(name, value, shape)
        self._kept.append(value := value if value.dtype in FLOAT_DTYPES else value.double())
        stride = value.stride(0) if shape else 0
        return value.data_ptr(), 4 * stride + FLOAT_DTYPES.index(value.dtype)

    def of_problem(self, problem: SimplexProblem, tasks: int) -> tuple[float, ...]:
        losses, previous, alpha, beta, scales = problem
        return (
            *self.of("losses", losses, (tasks,)),
            *self.of("previous", previous, (tasks,)),
            *self.of("scales", scales, (tasks,)),
            *self.of("alpha", alpha, ()),
            *self.of("beta", beta, ()),
            *(0.0 if isinstance(value, Tensor) else float(value) for value in (alpha, beta)),
        )

    def of_auto_problem(self, problem: AutoProblem, tasks: int) -> tuple[Tensor | int, ...]:
        return (
            self.as_float64("averages", problem.averages, (AVERAGES, tasks)),
            self.as_float64("length", problem.length, (2,)),
            *self.of("losses", problem.losses, (tasks,)),
            *self.of("priority", problem.priority, (tasks,)),
            *self.of("gradient_scale", problem.gradient_scale, ()),
        )

    def _checked(self, name: str, value: Tensor, shape: tuple[int, ...]) -> Tensor:
        if value.shape != shape:
            raise ValueError(f"{name} has shape {tuple(value.shape)}, but must be {tuple(shape)}")
        if value.device != self._device:
            raise ValueError(f"{name} is on device {value.device}, but must be on {self._device}")
        if value.layout != torch.strided:
            raise TypeError(f"{name} has layout {value.layout}: call .to_dense()")
        # A view of freed or absent storage has its offset for an address.
        if value.numel() and value.data_ptr() in (0, value.storage_offset() * value.itemsize):
            raise ValueError(f"{name} has no memory of its own to read: it is fake, or was freed")
        return value.resolve_neg()
