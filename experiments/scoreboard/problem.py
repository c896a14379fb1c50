"""What the scoreboard needs of a problem."""

from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn

Batch = tuple[Tensor, ...]


class Splits(NamedTuple):
    training: Batch
    validation: Batch
    test: Batch


class Problem(nn.Module):
    """A new network and its data. `forward(*batch)` returns the tasks' losses.

    Each split is a tuple of tensors with one row for each example.
    """

    steps: int
    batch_size: int
    shared_unit = True  # whether the losses can be compared, so that there is a worst task
    splits: Splits
    trunk: nn.Module  # whose gradients are compared

    def draw(self) -> Batch:
        examples = self.splits.training
        rows = torch.randint(len(examples[0]), (self.batch_size,))
        return tuple(part[rows] for part in examples)

    @torch.no_grad()
    def errors(self, split: str) -> Tensor:
        """Each task's loss on the "validation" or "test" set."""
        return torch.stack(list(self(*getattr(self.splits, split))))


def mlp(*widths: int, activation: type[nn.Module] = nn.ReLU) -> nn.Sequential:
    """Linear layers, each followed by the activation."""
    layers = ((nn.Linear(*pair), activation()) for pair in pairwise(widths))
    return nn.Sequential(*(module for layer in layers for module in layer))


def group_means(losses: Tensor, groups: Tensor, count: int) -> list[Tensor | None]:
    """The mean loss of each group's examples, or None if it has none."""
    members = (groups == group for group in range(count))
    return [losses[rows].mean() if rows.any() else None for rows in members]


def hold_out(training: Batch, test: Batch) -> Splits:
    """Takes the last sixth of the training set for validation."""
    size = len(training[0]) * 5 // 6
    return Splits(tuple(x[:size] for x in training), tuple(x[size:] for x in training), test)
