"""Mends Triton's interpreter, which `TRITON_INTERPRET=1` runs the kernels in."""

from collections.abc import Callable
from typing import Any

import triton.language as tl
from triton.runtime.interpreter import InterpreterBuilder

_OPERATORS = "add sub mul truediv floordiv mod and or xor lshift rshift lt le gt ge eq ne"


def keep_comparisons_boolean() -> None:
    """It labels a comparison with its operands' type. Once broadcast, that makes a mask of
    integers, which the loads of Triton 3.9 refuse."""
    binary_op = InterpreterBuilder.binary_op

    def labelled(*arguments: Any) -> Any:
        result = binary_op(*arguments)
        if result.data.dtype == bool:
            result.dtype = tl.int1
        return result

    InterpreterBuilder.binary_op = labelled


def allow_constants_on_the_left() -> None:
    """It wraps the result of `constexpr * tensor` in a `constexpr`, which Triton 3.8 cannot unwrap.
    The compiler gives a tensor."""

    def unwrapping(operator: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
        def apply(constant: Any, other: Any) -> Any:
            result = operator(constant, other)
            is_wrapped = isinstance(other, tl.tensor) and isinstance(result, tl.constexpr)
            return result.value if is_wrapped else result

        return apply

    for name in (f"__{word}__" for word in _OPERATORS.split()):
        setattr(tl.constexpr, name, unwrapping(getattr(tl.constexpr, name)))
