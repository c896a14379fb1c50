"""How kernels are declared and launched."""

import functools
import inspect
import logging
import threading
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

_drivers, _knobs = triton.runtime.driver, triton.knobs.runtime
_LOGGER = logging.getLogger("robgrad_fast")
_NOTICE = (
    "robgrad_fast: compiling %s for this GPU, dtype and number of tasks. Triton will cache it."
)
_NOTICE_SECONDS = 2.0  # a kernel from Triton's cache loads sooner, and in silence


def kernel(function: Callable[..., None]) -> Any:
    """`triton.jit`, with one binary for all values of the arguments that are not `constexpr`.

    Triton would otherwise compile again for an integer that is 1 or a multiple of 16.
    """
    parameters = inspect.signature(function).parameters.values()
    names = [entry.name for entry in parameters if entry.annotation is not tl.constexpr]
    return triton.jit(function, do_not_specialize=names)


class CompileError(RuntimeError):
    """A kernel could not be compiled or loaded, and has not run."""


class Variant:
    """A kernel with its `constexpr` arguments and options: one binary on each device."""

    def __init__(self, function: Any, *constants: object, **options: object) -> None:
        self.function, self.constants, self.options = function, constants, options
        self.name: str = function.fn.__name__
        self.binaries: dict[int, Any] = {}
        self._failures: dict[int, str] = {}

    def compile(self, *arguments: object) -> Any:
        """For the current device. Of the arguments, only the tensors' dtypes matter."""
        return self.function.run(
            *arguments, *self.constants, grid=(1,), warmup=True, **self.options
        )

    def load(self, device: int, arguments: tuple[object, ...]) -> Any:
        if device in self._failures:
            raise CompileError(self._failures[device])
        notice = threading.Timer(_NOTICE_SECONDS, _LOGGER.warning, (_NOTICE, self.name))
        notice.start()
        try:
            binary = self.compile(*arguments)
            binary[1, 1, 1]  # loads it, which fails if the GPU lacks the resources
        except Exception as error:
            reason = str(error).strip().rpartition("\n")[2]
            self._failures[device] = (
                f"Triton could not compile {self.name} ({type(error).__name__}: {reason})"
            )
            raise CompileError(self._failures[device]) from error
        finally:
            notice.cancel()
        # The last three stand for the launch's metadata and hooks.
        handles = binary.function, binary.packed_metadata, None, None, None
        self.binaries[device] = binary, binary.run, handles
        return self.binaries[device]


def launch(
    variant: Variant, programs: int, device: torch.device, arguments: tuple[object, ...]
) -> None:
    """On the current stream of `device`, which need not be the current device. With no programs,
    it only compiles.

    It goes straight to the binary: Triton's own search for it costs more than the rest of a step.
    """
    if INTERPRETED:
        if programs:
            variant.function[(programs,)](*arguments, *variant.constants, **variant.options)
        return
    driver = _drivers.active
    current = driver.get_current_device()
    if device.index not in (current, None):
        with torch.cuda.device(device):
            return launch(variant, programs, device, arguments)
    binary, run, handles = variant.binaries.get(current) or variant.load(current, arguments)
    if not programs:
        return
    hook = _knobs.launch_enter_hook
    if getattr(hook, "calls", hook):  # a profiler is listening
        binary[programs, 1, 1](*arguments, *variant.constants)
    else:
        head = programs, 1, 1, driver.get_current_stream(current)
        run(*head + handles + arguments + variant.constants)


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
