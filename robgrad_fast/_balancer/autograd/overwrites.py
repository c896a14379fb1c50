"""Lets a custom function be passed several times, even if it overwrites its saved tensors.

A backward may treat its saved tensors as scratch space, unseen by autograd's version counter. Fused
kernels do, and so does compiled code. PyTorch refuses a second pass where it knows of that, but it
does not know if `donated_buffer` was turned off late, or if the code came from the cache of a run
that had it on. So each function is watched the first time that it runs, and one that overwrites
them has its saved tensors put back after every pass.
"""

import contextlib
import weakref
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, TypeGuard

import torch
from torch import Tensor
from torch.autograd.graph import Node

from ... import _torch_private as private
from ..._warnings import warn

Gradients = Sequence[Tensor | None]

_DONATION = (
    "torch.compile built this backward pass to overwrite its saved tensors, so each task's pass "
    "copies them: set torch._functorch.config.donated_buffer = False before the model's first "
    "forward pass, and if it is set already, empty the compiler's cache (TORCHINDUCTOR_CACHE_DIR)"
)

# For each custom function seen so far, whether its backward overwrites its saved tensors.
_overwrites: "weakref.WeakKeyDictionary[type, bool]" = weakref.WeakKeyDictionary()
# Undecided ones that left them alone for gradients of 1, as a fused loss that scales them does.
_harmless_at_one: "weakref.WeakSet[type]" = weakref.WeakSet()


@contextlib.contextmanager
def protecting_saved_tensors(nodes: Sequence[Any], exempt: Collection[Node] = ()) -> Iterator[None]:
    """`nodes` are those of custom functions. No later pass needs the ones in `exempt`."""
    with contextlib.ExitStack() as stack:
        for node in nodes:
            function = private.function_of(node)
            if private.donates_buffers(function):
                _mark_overwriting(function)
                stack.enter_context(private.donation_check_off(function))
            if _overwrites.get(function, True) and node not in exempt:
                backup = _Backup(node)
                type(node).saved_tensors, node._backup = property(_unpack_and_copy), backup
                stack.callback(delattr, node, "_backup")
                stack.enter_context(node.register_prehook(backup.begin))
                stack.enter_context(node.register_hook(backup.restore))
        yield


def _unpack_and_copy(node: Any) -> Any:
    """Stands in for `ctx.saved_tensors`. Under a checkpoint or a hook, only unpacking shows what
    memory a saved tensor is in, and a checkpoint allows that once per pass."""
    tensors = super(type(node), node).saved_tensors
    if backup := getattr(node, "_backup", None):
        backup.copy(tensors)
    return tensors


def _mark_overwriting(function: type) -> None:
    if not _overwrites.get(function) and private.is_compiled(function):
        warn(_DONATION)
    _overwrites[function] = True
    _harmless_at_one.discard(function)


def _mark_harmless(function: type, grad_outputs: Gradients) -> None:
    """Scaling a tensor by 1, or adding 0 to it, leaves no trace. Compiled code does neither."""
    if private.is_compiled(function) or not _holds_only(grad_outputs, 0, 1):
        _overwrites[function] = False
    elif _holds_only(grad_outputs, 1):
        _harmless_at_one.add(function)


def _holds_only(gradients: Gradients, *values: int) -> bool:
    plain = filter(_is_plain, gradients)
    return all(torch.stack([x == value for value in values]).any(0).all() for x in plain)


class _Backup:
    """Hooks that copy a node's saved tensors before it runs, and put them back afterwards."""

    def __init__(self, node: Any) -> None:
        self._node, self._function = node, private.function_of(node)
        self._copies: dict[int, tuple[Tensor, Tensor]] = {}  # by the address of the storage
        self._skips = False

    def begin(self, grad_outputs: Gradients) -> None:
        self._skips = self._function in _harmless_at_one and _holds_only(grad_outputs, 1)
        self.copy(private.tensors_in(vars(self._node)))

    def copy(self, tensors: Iterable[object]) -> None:
        if (overwrites := _overwrites.get(self._function)) is False or self._skips:
            return
        for tensor in tensors:
            if _is_plain(tensor) and (storage := tensor.untyped_storage()).nbytes():
                raw = tensor.new_empty(0, dtype=torch.uint8).set_(storage)
                if raw.data_ptr() not in self._copies:
                    # A function that is only being watched must not cost the device any memory.
                    copy = raw.clone() if overwrites else raw.to("cpu", copy=True)
                    self._copies[raw.data_ptr()] = raw, copy

    def restore(self, grad_inputs: Gradients, grad_outputs: Gradients) -> Gradients | None:
        copies, self._copies = self._copies, {}
        if not copies:
            return None
        if self._function not in _overwrites:
            if all(torch.equal(raw.cpu(), copy) for raw, copy in copies.values()):
                _mark_harmless(self._function, grad_outputs)
                return None
            _mark_overwriting(self._function)
        # A result may have been written over a saved tensor.
        grad_inputs = tuple(
            x.clone() if _is_plain(x) and x.untyped_storage().data_ptr() in copies else x
            for x in grad_inputs
        )
        for raw, copy in copies.values():
            raw.copy_(copy)
        return grad_inputs


def _is_plain(value: object) -> TypeGuard[Tensor]:
    """Parameters are left out, since no backward writes to them."""
    return type(value) is Tensor and value.layout == torch.strided
