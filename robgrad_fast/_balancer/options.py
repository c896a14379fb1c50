"""The arguments of `Balancer` that steps read."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from torch.autograd import Function

from .. import _backends
from .._methods.base.hyperparameters import check_integer
from .._methods.base.method import Method
from .autograd.functions import Trusted

_HEADS = ("auto", "weighted", "unweighted")


class Options(NamedTuple):
    weigh_heads: bool
    batched: bool
    error_if_nonfinite: bool
    backend: str
    trusted_functions: Trusted = False
    check_groups_every: int = 32


def check_options(
    method: Method,
    heads: str,
    batched: bool,
    error_if_nonfinite: bool,
    backend: str,
    trusted_functions: bool | Iterable[type],
    check_groups_every: int,
) -> Options:
    if heads not in _HEADS:
        raise ValueError(f"heads must be one of {_HEADS}, got {heads!r}")
    if backend not in _backends.NAMES:
        raise ValueError(f"backend must be one of {_backends.NAMES}, got {backend!r}")
    if not isinstance(batched, bool):
        raise TypeError(f"batched must be a bool, got {batched!r}")
    weigh_heads = heads == "weighted" or (heads == "auto" and not method.signed_weights)
    trusted, interval = (
        _trusted(trusted_functions),
        check_integer("check_groups_every", check_groups_every),
    )
    return Options(weigh_heads, batched, error_if_nonfinite, backend, trusted, interval)


def _trusted(functions: object) -> Trusted:
    if isinstance(functions, bool):
        return functions
    listed: list[Any] = list(functions) if isinstance(functions, Iterable) else [None]
    if not all(isinstance(entry, type) and issubclass(entry, Function) for entry in listed):
        raise TypeError(
            "trusted_functions must be a bool or a list of torch.autograd.Function classes, "
            f"got {functions!r}"
        )
    return frozenset(listed)
