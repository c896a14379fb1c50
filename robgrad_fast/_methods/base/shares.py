"""Weights on the simplex that are kept between steps. The tasks present divide their joint share
anew, and the absent keep theirs, so that a task comes back without a jolt."""

import torch
from torch import Tensor


def equal_shares(tasks: int, device: torch.device) -> Tensor:
    return torch.full((tasks,), 1 / tasks, dtype=torch.float64, device=device)


def shares_among(shares: Tensor, present: Tensor | slice) -> Tensor:
    """The shares of the tasks present, scaled to sum 1. Not a copy if all are present."""
    if isinstance(present, slice):
        return shares
    joint = shares[present].sum()
    return torch.where(joint > 0, shares[present] / joint, 1 / len(present))


def redivide(shares: Tensor, present: Tensor | slice, weights: Tensor) -> None:
    if isinstance(present, slice):
        shares.copy_(weights)
    else:
        shares[present] = shares[present].sum() * weights


def raise_logits(logits: Tensor, present: Tensor | slice, rises: Tensor) -> Tensor:
    """As `redivide`, for shares kept as logits. Returns the new weights of the tasks present."""
    log_weights = (logits[present] + rises).log_softmax(0)
    logits[present] = log_weights + logits[present].logsumexp(0)
    logits -= logits.mean()
    return log_weights.exp()
