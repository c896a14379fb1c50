"""Where the parameters and their gradients live: in one process, or copied on every rank."""

from collections.abc import Sequence

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ..autograd.graph import Graph
from ..autograd.rows import Row, add_to_grad
from ..jacobian.columns import Columns
from .collectives import Ranks
from .reduce_scatter import ScatteredColumns


class Placement:
    """One process. Subclasses average over the ranks, and every rank must make the same calls.

    `params` are the trainable parameters that are compared, and `named` are all the trainable
    parameters of `model`.
    """

    #: Why a task cannot be absent on some ranks only, if it cannot.
    lockstep: str | None = None

    def __init__(
        self, params: list[Tensor], named: list[Tensor], model: nn.Module | None, ranks: Ranks
    ) -> None:
        self.params, self.named, self.model, self.ranks = params, named, model, ranks
        self._modules = [] if model is None else list(model.modules())
        self._wrappers = [m for m in self._modules if isinstance(m, DistributedDataParallel)]

    def graph(self, losses: Sequence[Tensor | None]) -> Graph:
        """The graph behind `losses`, once it is known to give the right gradients here."""
        named = None if self.model is None else self.named
        return Graph(losses, self.params, named, self._wrappers)

    def columns(self, rows: Sequence[Row], factors: Sequence[float]) -> Columns:
        """Takes the compared parameters out of `rows`, and returns this rank's columns of the mean
        of `factors[t] * rows[t]`. A factor is 1 unless some rank lacks the task."""
        return Columns(self.params, rows)

    def whole_gram(self, gram: Tensor) -> Tensor:
        """G, from the Gram matrix of this rank's columns."""
        return self.ranks.sum(gram)

    def average(self, row: Row) -> Row:
        """The mean of the ranks' gradients. `row` has been taken over, and is used up."""
        return row

    def add_to_grad(self, leaf: Tensor, gradient: Tensor) -> None:
        add_to_grad(leaf, gradient)

    def has_earlier_grads(self) -> bool:
        """Whether `.grad` may hold this rank's own gradients, as `no_sync()` leaves them."""
        return False

    def average_earlier_grads(self) -> None:
        row = {param: param.grad for param in self.named if param.grad is not None}
        for param, gradient in self.average(row).items():
            param.grad = None
            self.add_to_grad(param, gradient)

    def _divide_local_leaves(self, row: Row) -> None:
        """A leaf outside the model, such as an input, is this rank's own."""
        for leaf in row.keys() - self.named:
            row[leaf].div_(self.ranks.size)


class Replicated(Placement):
    """Every rank holds the whole model, with or without a `DistributedDataParallel` wrapper."""

    def __init__(
        self, params: list[Tensor], named: list[Tensor], model: nn.Module, ranks: Ranks
    ) -> None:
        compared = set(params)
        super().__init__([param for param in named if param in compared], named, model, ranks)
        if any(isinstance(m, nn.SyncBatchNorm) and m.training for m in self._modules):
            self.lockstep = "SyncBatchNorm"

    def graph(self, losses: Sequence[Tensor | None]) -> Graph:
        graph = super().graph(losses)
        named = set(self.named)
        for leaf in graph.heads:
            if isinstance(leaf, nn.Parameter) and leaf not in named:
                raise ValueError(
                    f"the losses depend on a parameter of shape {tuple(leaf.shape)} that is not in "
                    "model, so the ranks cannot average its gradient: make it part of model"
                )
        if graph.reentrant and not self._wrappers:
            raise ValueError(
                "reentrant checkpointing would set off DistributedDataParallel's own averaging: "
                "pass the DistributedDataParallel wrapper as model=, or set use_reentrant=False"
            )
        for wrapper in self._wrappers:
            self._check_wrapper(wrapper)
        return graph

    def _check_wrapper(self, wrapper: DistributedDataParallel) -> None:
        if wrapper._join_config.enable:
            raise ValueError(
                "a rank that has joined would miss the balancer's collectives: in place of join(), "
                "give all ranks the same number of steps, and on a spare one run the model on any "
                "batch and pass {} as the losses"
            )
        if wrapper.process_group.size() != self.ranks.size:
            raise ValueError(
                f"model is averaged over {wrapper.process_group.size()} ranks, but the balancer "
                f"over {self.ranks.size}: give both the same process_group"
            )
        if wrapper.parameters_to_ignore:
            for name, param in wrapper.module.named_parameters():
                if param.requires_grad and name in wrapper.parameters_to_ignore:
                    raise ValueError(
                        f"DistributedDataParallel ignores {name!r}, but the balancer averages "
                        "every parameter: freeze it, or stop ignoring it"
                    )

    def has_earlier_grads(self) -> bool:
        grads = (param.grad for param in self.named if param.grad is not None)
        return any(grad.is_sparse or grad.any() for grad in grads)

    def columns(self, rows: Sequence[Row], factors: Sequence[float]) -> Columns:
        means = [factor / self.ranks.size for factor in factors]
        return ScatteredColumns(self.params, rows, means, self.ranks)

    def average(self, row: Row) -> Row:
        columns = ScatteredColumns(self.named, [row], [1 / self.ranks.size], self.ranks)
        self._divide_local_leaves(row)
        return row | columns.gradients(columns.rows[0])
