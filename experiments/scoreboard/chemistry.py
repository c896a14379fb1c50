"""Regression on QM9's molecules."""

import torch
from torch import Tensor, nn

from .. import molecules, qm9
from .data import Data
from .problem import Problem, Splits, mlp


class Qm9(Problem):
    """The network and the 11 standardised targets of `experiments.qm9`, trained for less long."""

    steps, batch_size = 500, qm9.BATCH

    def __init__(self, data: Data) -> None:
        super().__init__()
        self.network = qm9.AtomNetwork()
        self.trunk = self.network.trunk
        self.atoms = [atoms for split in data.qm9 for atoms in split.atoms]
        deviation, mean = torch.std_mean(data.qm9[0].targets, dim=0)
        rows = torch.arange(len(self.atoms)).split([len(split.atoms) for split in data.qm9])
        targets = ((split.targets - mean) / deviation for split in data.qm9)
        self.splits = Splits(*zip(rows, targets, strict=True))

    def forward(self, rows: Tensor, targets: Tensor) -> Tensor:
        outputs = self.network([self.atoms[row] for row in rows.tolist()])
        return (outputs - targets).square().mean(dim=0)


class MixedUnits(Problem):
    """Five targets from a molecule's summed features, each with its squared error in its own unit.

    Their standard deviations go from 0.02 (hartree) to 10,000 (meV).
    """

    steps, batch_size, shared_unit = 1000, 64, False
    UNITS = (("homo", molecules.MEV_PER_HARTREE), ("mu", 1), ("cv", 1), ("r2", 1), ("u0", 1))

    def __init__(self, data: Data) -> None:
        super().__init__()
        self.trunk = mlp(molecules.FEATURES, 128, 64, activation=nn.SiLU)
        self.heads = nn.Linear(64, len(self.UNITS))
        columns = [molecules.TARGETS.index(name) for name, _ in self.UNITS]
        units = torch.tensor([unit for _, unit in self.UNITS])
        targets = [split.targets[:, columns] / units for split in data.qm9]
        inputs = [torch.stack([x.sum(dim=0) for x in split.atoms]).log1p() for split in data.qm9]
        self.deviation, self.mean = torch.std_mean(targets[0], dim=0)
        centre = inputs[0].mean(dim=0)
        self.splits = Splits(*zip((x - centre for x in inputs), targets, strict=True))

    def forward(self, inputs: Tensor, targets: Tensor) -> Tensor:
        outputs = self.mean + self.deviation * self.heads(self.trunk(inputs))
        return (outputs - targets).square().mean(dim=0)
