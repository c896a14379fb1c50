"""The interface of a way to get J."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import NamedTuple

from torch import Tensor

from ..autograd.rows import Row
from ..inputs.micro_batch import MicroBatch


class TaskRows(NamedTuple):
    #: Each task in `batch.shares` with its gradients, from the seeds `batch.task_seeds()`.
    rows: Iterable[tuple[int, Row]]
    #: Heads that the rows leave out. The graph is then kept for one weighted pass to them.
    deferred: list[Tensor]


class RowSource(ABC):
    """It deals with one micro-batch on one rank. Accumulation, AMP and ranks are not its job."""

    @abstractmethod
    def rows(self, batch: MicroBatch, may_defer: bool) -> TaskRows:
        """Frees the graph, unless it defers a leaf or `batch.retain_graph` is set."""

    @abstractmethod
    def compared_rows(self, batch: MicroBatch) -> Iterable[tuple[int, Row]]:
        """The rows for the compared parameters alone. It keeps the graph."""
