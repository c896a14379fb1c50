"""The arguments of `Balancer` that steps read."""

from typing import NamedTuple

from .. import _backends
from .._methods.base.method import Method

_HEADS = ("auto", "weighted", "unweighted")


class Options(NamedTuple):
    weigh_heads: bool
    batched: bool
    error_if_nonfinite: bool
    backend: str


def check_options(
    method: Method, heads: str, batched: bool, error_if_nonfinite: bool, backend: str
) -> Options:
    if heads not in _HEADS:
        raise ValueError(f"heads must be one of {_HEADS}, got {heads!r}")
    if backend not in _backends.NAMES:
        raise ValueError(f"backend must be one of {_backends.NAMES}, got {backend!r}")
    if not isinstance(batched, bool):
        raise TypeError(f"batched must be a bool, got {batched!r}")
    weigh_heads = heads == "weighted" or (heads == "auto" and not method.signed_weights)
    return Options(weigh_heads, batched, error_if_nonfinite, backend)
