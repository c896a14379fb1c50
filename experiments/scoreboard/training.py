"""One run: a problem, a method, an optimiser and a learning rate."""

import functools
import math
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

import robgrad_fast as rf

from ..runner import Row, Stopwatch, steps
from .problem import Problem

PLAIN = "plain mean"
EVERY = 10
HELD = f"Auto, every={EVERY}"
METHODS: dict[str, Callable[[], rf.Method]] = {
    "Auto, all": rf.AutoRobGrad,
    HELD: rf.AutoRobGrad,
    "Auto, worst": functools.partial(rf.AutoRobGrad, "worst"),
    "RobGrad": rf.RobGrad,
    "GroupDRO": rf.GroupDRO,
    "FAMO": rf.FAMO,
    "UW": rf.UW,
    "FairGrad": rf.FairGrad,
    "NashMTL": rf.NashMTL,
    "ConFIG": rf.ConFIG,
    "UPGrad": rf.UPGrad,
    "GLS": rf.GLS,
    "COSMOS, λ=1": functools.partial(rf.COSMOS, lambda_=1.0),  # it has no default
    "SoftAdapt": rf.SoftAdapt,
    "ReLoBRaLo": rf.ReLoBRaLo,
    "NormBalancing": rf.NormBalancing,
    "GradNorm": rf.GradNorm,
    "MGDA, loss+": functools.partial(rf.MGDA, normalize="loss+"),
    "CRMOGM, MGDA": lambda: rf.CRMOGM(rf.MGDA()),
    "PCD": rf.PCD,
    "DBMTL": rf.DBMTL,
    "MoCo": rf.MoCo,
    "ExcessMTL": rf.ExcessMTL,
}
OPTIMIZERS = {
    "Adam": functools.partial(torch.optim.Adam, fused=True),
    "SGD": functools.partial(torch.optim.SGD, momentum=0.9),
}


def backward_mean(losses: Iterable[Tensor | None]) -> None:
    """Plain training. `rf.Uniform` gives the same gradient, but would flatter the others' costs."""
    if not isinstance(losses, Tensor):
        losses = torch.stack([loss for loss in losses if loss is not None])
    losses.mean().backward()


def train(
    problem: Problem, method_name: str, optimizer_name: str, rate: float, count: int
) -> float:
    """Takes `count` steps, and returns the CPU seconds of one."""
    method, backward = None, backward_mean
    if method_name != PLAIN:
        method = METHODS[method_name]()
        every = EVERY if method_name == HELD else 1
        backward = rf.Balancer(problem.trunk.parameters(), method, every=every).backward
    optimizer = OPTIMIZERS[optimizer_name](problem.parameters(), rate)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, count)
    stopwatch = Stopwatch()
    for _ in steps(count):
        batch = problem.draw()
        with stopwatch.running():
            optimizer.zero_grad()
            losses = problem(*batch)
            if not (isinstance(method, rf.PCD) and losses[0] is None):  # it needs its primary task
                backward(losses)
            optimizer.step()
            schedule.step()
            if isinstance(method, rf.FAMO):
                with torch.no_grad():
                    method.update(problem(*batch))
    return stopwatch.seconds / count


def evaluate(problem: Problem) -> Row:
    """The geometric mean and the largest of the tasks' errors."""
    problem.eval()
    row = {}
    for split in ("validation", "test"):
        errors = problem.errors(split).double()
        # A run that diverged counts, and ranks last. Only overflowing logits give an error of 0.
        errors = errors.where(errors > 0, math.inf)
        row[f"{split}_error"] = errors.log().mean().exp().item()
        row[f"{split}_worst"] = errors.max().item()
    return row
