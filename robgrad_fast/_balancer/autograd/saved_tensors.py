"""The tensors that a graph has saved: freed early, or guarded against being overwritten."""

import contextlib
import functools
import warnings
import weakref
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, NoReturn, TypeGuard

import torch
from torch import Tensor
from torch.autograd.graph import Node
from torch.utils._pytree import tree_leaves

_DONATION = (
    "torch.compile built this backward pass to overwrite its saved tensors, so each task's pass "
    "copies them: set torch._functorch.config.donated_buffer = False before the model's first "
    "forward pass, and if it is set already, empty the compiler's cache (TORCHINDUCTOR_CACHE_DIR)"
)

# For each custom function seen so far, whether its backward overwrites its saved tensors.
_overwrites: "weakref.WeakKeyDictionary[type, bool]" = weakref.WeakKeyDictionary()
# Undecided ones that left them alone for gradients of 1, as a fused loss that scales them does.
_harmless_at_one: "weakref.WeakSet[type]" = weakref.WeakSet()


def free_saved_tensors(nodes: Sequence[Node]) -> None:
    """Autograd frees all that a pass runs through or nothing, so a head that was passed while the
    trunk was still needed is freed here, by packing its saved tensors into nothing."""
    for node in nodes:
        for name in _saved_attributes(type(node)):
            # Raised for a tensor that is absent, already freed, or packed by the user's own hooks.
            with contextlib.suppress(RuntimeError):
                saved = getattr(node, name)
                for tensor in saved if isinstance(saved, tuple) else (saved,):
                    with contextlib.suppress(RuntimeError):
                        tensor.register_hooks(lambda _: None, _already_freed)


@functools.lru_cache(maxsize=1024)
def _saved_attributes(node_type: type) -> list[str]:
    return [name for name in dir(node_type) if name.startswith("_raw_saved_")]


def _already_freed(_: Any) -> NoReturn:
    raise RuntimeError(
        "Trying to backward through the graph a second time, but its saved tensors were freed: "
        "pass retain_graph=True to balancer.backward()"
    )


@contextlib.contextmanager
def repeatable(functions: Sequence[Any], done: Collection[Node] = ()) -> Iterator[None]:
    """Lets the nodes of these custom functions be passed without using up their saved tensors.
    No later pass needs those in `done`.

    A backward may treat its saved tensors as scratch space, unseen by autograd's version counter.
    Fused kernels do, and so does compiled code. PyTorch refuses a second pass where it knows of
    that, but it does not know if `donated_buffer` was turned off late, or if the code came from the
    cache of a run that had it on. So each function is watched the first time that it runs, and one
    that is caught has its saved tensors put back after every pass.
    """
    with contextlib.ExitStack() as stack:
        for node in functions:
            kind = node._forward_cls
            donated = getattr(getattr(kind, "metadata", None), "bw_donated_idxs", None)
            # One that is not compiled yet will be compiled to keep them.
            if donated and kind.compiled_bw is not None:
                _convict(kind)
                stack.callback(setattr, kind.metadata, "bw_donated_idxs", donated)
                kind.metadata.bw_donated_idxs = []
            if _overwrites.get(kind, True) and node not in done:
                watch = _Watch(node)
                type(node).saved_tensors, node._watch = property(_unpack_watched), watch
                stack.callback(delattr, node, "_watch")
                stack.enter_context(node.register_prehook(watch.begin))
                stack.enter_context(node.register_hook(watch.restore))
        yield


def _unpack_watched(node: Any) -> Any:
    """Stands in for `ctx.saved_tensors`. Under a checkpoint or a hook, only unpacking shows what
    memory a saved tensor is in, and a checkpoint allows that once per pass."""
    tensors = super(type(node), node).saved_tensors
    if watch := getattr(node, "_watch", None):
        watch.copy(tensors)
    return tensors


def _convict(kind: type) -> None:
    if not _overwrites.get(kind) and hasattr(kind, "compiled_bw"):
        warnings.warn(_DONATION, stacklevel=1)
    _overwrites[kind] = True
    _harmless_at_one.discard(kind)


def _acquit(kind: type, incoming: Sequence[Tensor | None]) -> None:
    """Scaling a tensor by 1, or adding 0 to it, leaves no trace. Compiled code does neither."""
    if hasattr(kind, "compiled_bw") or not _only(incoming, 0, 1):
        _overwrites[kind] = False
    elif _only(incoming, 1):
        _harmless_at_one.add(kind)


def _only(gradients: Sequence[Tensor | None], *values: int) -> bool:
    plain = filter(_is_plain, gradients)
    return all(torch.stack([x == value for value in values]).any(0).all() for x in plain)


class _Watch:
    """Hooks that copy a node's saved tensors before it runs, and put them back afterwards."""

    def __init__(self, node: Any) -> None:
        self._node, self._kind = node, node._forward_cls
        self._copies: dict[int, tuple[Tensor, Tensor]] = {}  # by the address of the storage
        self._skips = False

    def begin(self, incoming: Sequence[Tensor | None]) -> None:
        self._skips = self._kind in _harmless_at_one and _only(incoming, 1)
        self.copy(tree_leaves(vars(self._node)))

    def copy(self, tensors: Iterable[object]) -> None:
        if (caught := _overwrites.get(self._kind)) is False or self._skips:
            return
        for tensor in tensors:
            if _is_plain(tensor) and (storage := tensor.untyped_storage()).nbytes():
                raw = tensor.new_empty(0, dtype=torch.uint8).set_(storage)
                if raw.data_ptr() not in self._copies:
                    # A function that is only being watched must not cost the device any memory.
                    copy = raw.clone() if caught else raw.to("cpu", copy=True)
                    self._copies[raw.data_ptr()] = raw, copy

    def restore(self, gradients: Sequence[Tensor | None], incoming: Sequence[Tensor | None]) -> Any:
        copies, self._copies = self._copies, {}
        if not copies:
            return None
        if self._kind not in _overwrites:
            if all(torch.equal(raw.cpu(), copy) for raw, copy in copies.values()):
                _acquit(self._kind, incoming)
                return None
            _convict(self._kind)
        # A result may have been written over a saved tensor.
        gradients = tuple(
            x.clone() if _is_plain(x) and x.untyped_storage().data_ptr() in copies else x
            for x in gradients
        )
        for raw, copy in copies.values():
            raw.copy_(copy)
        return gradients


def _is_plain(value: object) -> TypeGuard[Tensor]:
    """Parameters are left out, since no backward writes to them."""
    return type(value) is Tensor and value.layout == torch.strided
