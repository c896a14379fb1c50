"""How kernels are declared and launched."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl

# Triton reads this switch when a kernel is declared, so it holds from the import on.
INTERPRETED: bool = triton.knobs.runtime.interpret
if INTERPRETED:
    from .interpreter import allow_constants_on_the_left, keep_comparisons_boolean

    allow_constants_on_the_left()
    keep_comparisons_boolean()


def kernel(function: Callable[..., None]) -> Any:
    """`triton.jit`, with one binary for all values of the arguments that are not `constexpr`.

    Triton would otherwise compile again for an integer that is 1 or a multiple of 16.
    """
    parameters = inspect.signature(function).parameters.values()
    names = [entry.name for entry in parameters if entry.annotation is not tl.constexpr]
    return triton.jit(function, do_not_specialize=names)


def launch(
    function: Any, programs: int, device: torch.device, *arguments: Any, **options: Any
) -> None:
    """On the current stream of `device`, which need not be the current device."""
    with torch.cuda.device(device.index if device.type == "cuda" else -1):
        function[(programs,)](*arguments, **options)


@functools.cache
def driver_fault() -> str | None:
    """Triton builds its driver at first use, which fails in many ways without a tool chain."""
    try:
        triton.runtime.driver.active.get_current_target()
    except Exception as error:
        return f"Triton, which needs a C compiler and Python's headers, cannot start ({error})"
    return None


@functools.cache
def multiprocessors(device: torch.device) -> int:
    if device.type != "cuda":
        return 2  # so that the interpreter, too, runs several programs
    return torch.cuda.get_device_properties(device).multi_processor_count
