"""One micro-batch, and what the step has seen so far on all ranks.

Without counts, a task's loss is summed over the micro-batches and averaged over the ranks that
have it. With counts, it is the count-weighted mean over both.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..._arguments import float64_device
from ..._transfer import upload
from ..autograd.graph import Graph
from ..autograd.roots import Seeds
from ..parallel.placement import Placement
from .losses import TaskNames


class Local(NamedTuple):
    """This rank's part of a micro-batch."""

    graph: Graph
    losses: Sequence[Tensor | None]
    counts: Sequence[float] | None
    last: bool  # False if this rank has more micro-batches to come
    needs_gram: bool
    features: list[Tensor] | None


class Totals(NamedTuple):
    sums: Tensor  # each task's losses, times their counts if there are any
    counts: list[float] | None
    held: list[bool]  # whether this rank has had the task
    holders: list[float]  # how many ranks have had it

    def present(self) -> list[bool]:
        return [holders > 0 for holders in self.holders]

    def losses(self) -> Tensor:
        return times(self.sums, [1 / (total or 1) for total in self.counts or self.holders])

    def factors(self, ranks: int) -> list[float]:
        """What each task's mean over all ranks must still be multiplied by."""
        return [1.0 if self.counts else ranks / (holders or ranks) for holders in self.holders]


class Batch(NamedTuple):
    graph: Graph
    totals: Totals  # with this micro-batch included
    passes: dict[int, float]  # the tasks that this rank must pass, and each one's factor
    keep: list[float]  # what each task's earlier gradients must be multiplied by
    last: bool  # on every rank
    features: list[Tensor] | None  # empty on a rank that has no losses
    earlier_grads: bool  # on any rank

    def seeds(self, scale: Tensor | None) -> Seeds:
        if scale is None:
            return self.passes
        return {task: factor * scale for task, factor in self.passes.items()}

    def factors(self, ranks: int) -> list[float]:
        """The multiple of each local loss whose mean over the ranks is that task's loss."""
        factors = self.totals.factors(ranks)
        return [factor * self.passes.get(task, 1.0) for task, factor in enumerate(factors)]


class _Census(NamedTuple):
    """Numbers that are summed over the ranks: how many ranks ..., and then p for each list."""

    refused: float
    unfinished: float
    need_gram: float
    have_features: float
    lack_features: float
    earlier_grads: float
    counted: float
    uncounted: float
    communicate: float
    amounts: list[float]  # the counts, or 1 for a task that is present
    holders: list[float]
    differentiable: list[float]


_SCALARS = 9


def open_batch(
    local: Local, before: Totals | None, tasks: TaskNames, placement: Placement
) -> Batch:
    """Meets the other ranks. Whatever it raises, it raises on all of them."""
    ranks, graph = placement.ranks, local.graph
    amounts = list(local.counts or [float(loss is not None) for loss in local.losses])
    held = [amount > 0 or bool(before and before.held[t]) for t, amount in enumerate(amounts)]
    census = _Census(
        refused=False,
        unfinished=not local.last,
        need_gram=local.needs_gram,
        have_features=local.features is not None,
        lack_features=local.features is None and (any(amounts) or not local.last or bool(before)),
        earlier_grads=local.last and placement.has_earlier_grads(),
        counted=local.counts is not None,
        uncounted=local.counts is None and any(amounts),
        communicate=graph.communicates,
        amounts=amounts,
        holders=[float(flag) for flag in held],
        differentiable=[float(task in graph.losses) for task in range(len(tasks))],
    )
    sums = _weighted_losses(local.losses, amounts, float64_device(placement.params[0].device))
    census, sums = _sum_over_ranks(census, sums, placement)
    counted = _check_agreement(census, before, placement)
    cause = placement.lockstep or ("a collective in the model" if census.communicate else None)
    if cause and ranks.size > 1:
        _check_lockstep(census, tasks, cause, ranks.size)
    passes = {task: 1.0 for task in graph.losses if (census.amounts if cause else amounts)[task]}
    keep, counts = [1.0] * len(tasks), None
    if counted:
        earlier = (before and before.counts) or [0.0] * len(tasks)
        counts = [old + new for old, new in zip(earlier, census.amounts, strict=True)]
        # The gradients stay a running mean, so 16-bit ones cannot overflow as the counts grow.
        keep = [old / total if total else 1.0 for old, total in zip(earlier, counts, strict=True)]
        passes = {task: ranks.size * amounts[task] / counts[task] for task in passes}
    totals = Totals(before.sums + sums if before else sums, counts, held, census.holders)
    features = (local.features or []) if census.have_features else None
    last, earlier_grads = not census.unfinished, bool(census.earlier_grads)
    return Batch(graph, totals, passes, keep, last, features, earlier_grads)


def refuse_batch(tasks: TaskNames, placement: Placement) -> None:
    """Takes the place of `open_batch` on a rank with bad input, so that no other rank hangs."""
    zeros = [0.0] * len(tasks)
    census = _Census._make([True, *[False] * (_SCALARS - 1), zeros, zeros, zeros])
    _sum_over_ranks(census, torch.zeros(len(tasks), dtype=torch.float64), placement)


def times(vector: Tensor, factors: Sequence[float]) -> Tensor:
    """Sends nothing to the device if there is nothing to multiply by."""
    if all(factor == 1 for factor in factors):
        return vector
    on_host = torch.tensor(factors, dtype=vector.dtype, device="cpu")
    return vector * upload(on_host, vector.device)


def _weighted_losses(
    losses: Sequence[Tensor | None], amounts: list[float], device: torch.device
) -> Tensor:
    zero = torch.zeros((), dtype=torch.float64, device=device)
    values = [
        loss.detach().reshape(()).to(device) if loss is not None and amount else zero
        for loss, amount in zip(losses, amounts, strict=True)
    ]
    return times(torch.stack(values).double(), [amount or 1 for amount in amounts])


def _sum_over_ranks(census: _Census, sums: Tensor, placement: Placement) -> tuple[_Census, Tensor]:
    if placement.ranks.size == 1:
        return census, sums
    numbers = [*census[:_SCALARS], *census.amounts, *census.holders, *census.differentiable]
    total = placement.ranks.sum(torch.cat([sums.new_tensor(numbers), sums]))
    lists = total[_SCALARS:].view(-1, len(sums))
    return _Census(*total[:_SCALARS].tolist(), *lists[:-1].tolist()), lists[-1]


def _check_agreement(census: _Census, before: Totals | None, placement: Placement) -> bool:
    """Returns whether the step has counts."""
    if census.refused:
        raise RuntimeError("another rank refused its input to the balancer: see that rank's error")
    if 0 < census.need_gram < placement.ranks.size:
        raise ValueError("the ranks' methods are out of step: load the same state on every rank")
    if census.have_features and census.lack_features:
        raise ValueError("features must be given on every rank or none, and not after accumulate")
    counted = bool(census.counted or (before and before.counts))
    if counted and (census.uncounted or (before and not before.counts and any(before.holders))):
        raise ValueError("counts must be given for every micro-batch and rank of a step, or none")
    return counted


def _check_lockstep(census: _Census, tasks: TaskNames, cause: str, ranks: int) -> None:
    for task, amount, able in zip(tasks, census.amounts, census.differentiable, strict=True):
        if amount and (0 < able < ranks or not (census.counted or amount == ranks)):
            raise ValueError(
                f"task {task!r} is absent on some ranks only, but with {cause} every rank must "
                "run every task: there, pass a finite loss computed from its head, and a count of 0"
            )
