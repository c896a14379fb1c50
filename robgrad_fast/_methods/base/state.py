"""A method's state: changed all at once or not at all, and stored with a format version."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._transfer import upload

State = dict[str, Tensor]

FORMAT = 1


class Memory(NamedTuple):
    tasks: int
    device: torch.device
    tensors: State

    def copy(self) -> "Memory":
        return self._replace(tensors={name: value.clone() for name, value in self.tensors.items()})

    def overwrite_if(self, good: Tensor, other: "Memory") -> None:
        """Decides on the device, and in place, so that a CUDA graph can replay it."""
        for name, value in self.tensors.items():
            torch.where(good.to(value.device), other.tensors[name], value, out=value)


def check_format(state: object, keys: set[str], owner: str) -> Mapping[str, Any]:
    if not isinstance(state, Mapping):
        raise TypeError(f"state must be a dict from state_dict(), got {type(state).__name__}")
    version = state.get("format")
    if isinstance(version, int) and version > FORMAT:
        raise ValueError(
            f"state has format {version}, but this release reads up to {FORMAT}: "
            "upgrade robgrad_fast"
        )
    if version != FORMAT or set(state) != {"format", *keys}:
        raise ValueError(f"state is not {owner}'s state_dict: it has the keys {list(state)}")
    return state


def restore(saved: Mapping[str, Any], fresh: State) -> State:
    """Copies `saved` into `fresh`, whose names, shapes and dtypes it must have."""
    if _layout(saved) != _layout(fresh):
        raise ValueError(
            f"state holds {_layout(saved)}, but the method as it is set up needs {_layout(fresh)}"
        )
    return {name: x.copy_(upload(saved[name].detach(), x.device)) for name, x in fresh.items()}


def _layout(state: object) -> object:
    if isinstance(state, Mapping):
        return {name: _layout(value) for name, value in state.items()}
    return (tuple(state.shape), state.dtype) if isinstance(state, Tensor) else type(state).__name__
