"""Problems on rows of categories and numbers."""

import functools

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

from .data import Data
from .problem import Problem, Splits, group_means, hold_out, mlp

FIELDS, VALUES = 8, 50  # of a synthetic impression


class AdultGroups(Problem):
    """One classifier of income, whose tasks are its losses on the four groups of sex and income."""

    steps, batch_size = 600, 256

    def __init__(self, data: Data) -> None:
        super().__init__()
        self.trunk = nn.Sequential(mlp(data.adult[0].inputs.shape[1], 64), nn.Linear(64, 1))
        self.splits = hold_out(*data.adult)

    def forward(self, inputs: Tensor, sex: Tensor, income: Tensor) -> list[Tensor | None]:
        logits = self.trunk(inputs)[:, 0]
        losses = binary_cross_entropy_with_logits(logits, income, reduction="none")
        return group_means(losses, 2 * sex + income, 4)


class Clicks(Problem):
    """Synthetic impressions, with a common click and a rare purchase."""

    steps, batch_size = 800, 256

    def __init__(self, data: Data) -> None:
        super().__init__()
        embedding = nn.Embedding(FIELDS * VALUES, 8)
        nn.init.normal_(embedding.weight, std=0.1)
        self.trunk = nn.Sequential(embedding, nn.Flatten(), mlp(FIELDS * 8, 64, 32))
        self.heads = nn.Linear(32, 2)
        self.splits = _impressions()

    def forward(self, fields: Tensor, labels: Tensor) -> Tensor:
        logits = self.heads(self.trunk(fields))
        return binary_cross_entropy_with_logits(logits, labels, reduction="none").mean(dim=0)


@functools.cache
def _impressions() -> Splits:
    """Both labels depend on four hidden traits, in ways that partly agree."""
    generator, sizes = torch.Generator().manual_seed(0), [400_000, 100_000, 100_000]
    fields = torch.randint(VALUES, (sum(sizes), FIELDS), generator=generator)
    fields += VALUES * torch.arange(FIELDS)
    effects = torch.randn(FIELDS * VALUES, 4, generator=generator) / FIELDS**0.5
    a, b, c, d = effects[fields].sum(dim=1).T
    logits = torch.stack([a + b * c - 1.2, 0.7 * a + d + 0.5 * b * d - 5.3], dim=1)
    labels = torch.bernoulli(logits.sigmoid(), generator=generator)
    return Splits(*zip(fields.split(sizes), labels.split(sizes), strict=True))
