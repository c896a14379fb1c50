"""A language model on a mixture of the kinds of text that come with Python."""

import functools
import sysconfig
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import Tensor, nn
from torch.nn import functional

from .data import Data
from .problem import Batch, Problem, Splits

CONTEXT, WIDTH, SYMBOLS = 32, 48, 128


class LanguageMixture(Problem):
    """A small transformer predicts characters. A batch has equally many windows of each domain."""

    steps, batch_size = 400, 6

    def __init__(self, data: Data) -> None:
        super().__init__()
        self.characters, self.places = nn.Embedding(SYMBOLS, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.block = nn.TransformerEncoderLayer(WIDTH, 4, 2 * WIDTH, 0.0, batch_first=True)
        self.readout = nn.Linear(WIDTH, SYMBOLS)
        self.trunk = nn.ModuleList([self.characters, self.places, self.block, self.readout])
        self.splits = _windows()

    def draw(self) -> Batch:
        return tuple(x[torch.randint(len(x), (self.batch_size,))] for x in self.splits.training)

    def forward(self, *domains: Tensor) -> list[Tensor]:
        return [self._loss(windows) for windows in domains]

    def _loss(self, windows: Tensor) -> Tensor:
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT)
        hidden = self.characters(windows[:, :-1]) + self.places.weight
        logits = self.readout(self.block(hidden, mask, is_causal=True))
        return functional.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())


@functools.cache
def _windows() -> Splits:
    """Source code, the reference manual, the licence and code-page tables, in disjoint windows."""
    library = Path(sysconfig.get_path("stdlib"))
    texts = (
        b"".join(path.read_bytes() for path in sorted(library.glob("asyncio/*.py"))),
        "".join(topics.values()).encode(),
        (library / "LICENSE.txt").read_bytes(),
        b"".join(path.read_bytes() for path in sorted(library.glob("encodings/iso8859*.py"))),
    )
    generator, domains = torch.Generator().manual_seed(0), []
    for text in texts:
        symbols = torch.tensor(list(text)).clamp(max=SYMBOLS - 1)
        # Distinct, or a repeated line would be in both the training and the test set.
        windows = symbols.unfold(0, CONTEXT + 1, CONTEXT + 1).unique(dim=0)
        windows = windows[torch.randperm(len(windows), generator=generator)]
        held_out = min(len(windows) // 6, 500)
        domains.append(windows.split([len(windows) - 2 * held_out, held_out, held_out]))
    return Splits(*zip(*domains, strict=True))
