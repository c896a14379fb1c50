"""Problems on MNIST and Fashion-MNIST."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from examples.multi_mnist import LeNet, overlay

from .. import many_tasks
from .data import Data
from .problem import Batch, Problem, Splits, group_means, hold_out, mlp


class FortyTasks(Problem):
    """Four digits in an image, and a binary task for each place and digit.

    The network is smaller than that of `experiments.many_tasks`: one layer reads every quadrant.
    """

    steps, batch_size = 400, 64

    def __init__(self, data: Data) -> None:
        super().__init__()
        self.trunk = nn.Sequential(mlp(14 * 14, 32), nn.Flatten(), mlp(4 * 32, 96))
        self.heads = nn.Linear(96, many_tasks.TASKS)
        self.digits, *held_out = hold_out(*data.mnist)
        generator = torch.Generator().manual_seed(0)
        images = (many_tasks.quadrants(digits, len(digits[1]), generator) for digits in held_out)
        self.splits = Splits((), *images)

    def draw(self) -> Batch:
        return many_tasks.quadrants(self.digits, self.batch_size, torch.default_generator)

    def forward(self, images: Tensor, labels: Tensor) -> Tensor:
        quadrants = images.view(-1, 2, 14, 2, 14).transpose(2, 3).reshape(-1, 4, 14 * 14)
        logits = self.heads(self.trunk(quadrants))
        return functional.binary_cross_entropy_with_logits(logits, labels, reduction="none").mean(0)


class FashionByClass(Problem):
    """One classifier, whose tasks are its losses on each of the ten classes."""

    steps, batch_size = 600, 128

    def __init__(self, data: Data) -> None:
        super().__init__()
        self.trunk = nn.Sequential(mlp(784, 64, 64), nn.Linear(64, 10))
        self.splits = hold_out(*data.fashion)

    def forward(self, images: Tensor, labels: Tensor) -> list[Tensor | None]:
        logits = self.trunk(images.flatten(1) / 255 - 0.3)
        return group_means(functional.cross_entropy(logits, labels, reduction="none"), labels, 10)


class MultiMnist(Problem):
    """Two overlapping digits, and a head for each."""

    steps, batch_size = 600, 64

    def __init__(self, data: Data) -> None:
        super().__init__()
        self.network = LeNet().to(memory_format=torch.channels_last)
        self.trunk = self.network.trunk
        with torch.random.fork_rng():  # the same pairs for every seed
            torch.manual_seed(0)
            self.splits = Splits(*map(overlay, hold_out(*data.mnist)))

    def forward(self, images: Tensor, labels: Tensor) -> list[Tensor]:
        return list(map(functional.cross_entropy, self.network(images), labels.T))


class Reconstruction(Problem):
    """An autoencoder's squared error, summed over the pixels, and a classifier on its code."""

    steps, batch_size, shared_unit = 1000, 64, False

    def __init__(self, data: Data) -> None:
        super().__init__()
        self.trunk = nn.Sequential(mlp(784, 128), nn.Linear(128, 16))
        self.decoder = nn.Sequential(mlp(16, 128), nn.Linear(128, 784), nn.Sigmoid())
        self.classifier = nn.Linear(16, 10)
        self.splits = hold_out(*data.mnist)

    def forward(self, images: Tensor, labels: Tensor) -> list[Tensor]:
        pixels = images.flatten(1) / 255
        code = self.trunk(pixels)
        squared_error = (self.decoder(code) - pixels).square().sum(dim=1).mean()
        return [squared_error, functional.cross_entropy(self.classifier(code), labels)]
