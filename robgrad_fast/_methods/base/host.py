"""The base class of methods that compute on the CPU, wherever the gradients are."""

import torch
from torch import Tensor

from ..._arguments import CPU
from ..._types import Array
from .hyperparameters import Hyperparameter, check_integer
from .method import Method
from .state import State

Arrays = dict[str, Array]
Index = Array | slice


class HostMethod(Method):
    """For maths that loops or branches on values, and so would wait for a device anyway. It is
    written in NumPy, whose operations on p values take a fraction of the time of torch's."""

    _on_host = True

    def weigh(self, gram: Tensor, losses: Tensor, state: State, present: Tensor | slice) -> Tensor:
        inputs = gram if gram.shape[0] else losses
        return torch.from_numpy(self._weigh(inputs.numpy(), *as_arrays(state, present)))

    def _weigh(self, inputs: Array, state: Arrays, present: Index, /) -> Array:
        """As `weigh`, from G if the method needs it and from f if not. `state` changes in place."""
        raise NotImplementedError


class RandomMethod(HostMethod):
    """Draws from a stream of its own, which is part of the state. Equal seeds give equal draws,
    whatever torch's seed is, so all ranks agree."""

    seed = Hyperparameter()

    def __init__(self, *, seed: int = 0) -> None:
        self._seed = check_integer("seed", seed, -(2**63), 2**64 - 1)

    def initial_state(self, tasks: int, device: torch.device) -> State:
        signed = (self._seed + 2**63) % 2**64 - 2**63
        return {"random": torch.tensor([signed], dtype=torch.int64, device=CPU)}


def as_arrays(state: State, present: Tensor | slice) -> tuple[Arrays, Index]:
    """Views, so that a write changes `state`."""
    arrays = {name: value.numpy() for name, value in state.items()}
    return arrays, present if isinstance(present, slice) else present.numpy()


def zeros(*shape: int) -> Tensor:
    return torch.zeros(shape, dtype=torch.float64, device=CPU)
