"""Task gradients compared at a shared representation, so that the trunk is traversed once."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import Node, get_gradient_edge

from ..._arguments import check_floating
from ..autograd.graph import Graph
from ..autograd.reentrant import walk
from ..inputs.micro_batch import Batch
from .base import Options, Outcome, symmetric
from .matrix_free.products import name_of
from .weighted import SinglePassGradients

Features = Tensor | Sequence[Tensor] | Mapping[str, Tensor]


def check_features(features: object, graph: Graph, device: torch.device) -> list[Tensor]:
    """The distinct tensors that require grad."""
    if isinstance(features, Tensor):
        named = {"features": features}
    elif isinstance(features, Mapping):
        named = {f"features[{key!r}]": feature for key, feature in features.items()}
    elif isinstance(features, Sequence) and not isinstance(features, str):
        named = {f"features[{index}]": feature for index, feature in enumerate(features)}
    else:
        raise TypeError(
            f"features must be a tensor, or a list or dict of them, got {type(features).__name__}"
        )
    for name, feature in named.items():
        if check_floating(name, feature, any_layout=True).device != device:
            raise ValueError(f"{name} is on device {feature.device}, but params are on {device}")
    distinct = list(dict.fromkeys(feature for feature in named.values() if feature.requires_grad))
    if not distinct:
        raise ValueError("features has no tensor that requires grad: is it empty, or detached?")
    _refuse_hidden_heads(distinct, graph)
    return distinct


def _refuse_hidden_heads(features: list[Tensor], graph: Graph) -> None:
    """If one function returns the features and the heads' outputs, they are siblings in the graph,
    and the gradients at the features lack what comes through the heads."""
    edges = {(feature.grad_fn, feature.output_nr) for feature in features}
    if not (makers := {node for node, _ in edges if isinstance(node, BackwardCFunction)}):
        return
    used = {(loss.grad_fn, loss.output_nr) for loss in graph.losses.values()}
    seen: set[Node] = set()
    for loss in graph.losses.values():
        used.update(edge for node in walk(loss.grad_fn, seen) for edge in node.next_functions)
    for node, _ in used - edges:
        if node in makers:
            raise ValueError(
                f"features is one of several outputs of {name_of(node)}, which hides whether the "
                "others come from it: run the heads outside the compiled or checkpointed part, "
                "and under DistributedDataParallel leave out find_unused_parameters"
            )


class FeatureGradients(SinglePassGradients):
    """One short pass per task gives G. The weighted sum is then passed in full, so that a path
    which bypasses the features gets its gradient too."""

    def __init__(self, batch: Batch, options: Options, features: list[Tensor]) -> None:
        super().__init__(batch, options)
        self._features = features
        self._gram: Tensor | None = None

    def gram(self) -> Tensor:
        if self._gram is None:
            self._gram = self._form_gram()
        return self._gram

    def _form_gram(self) -> Tensor:
        gram = self._local_gram()
        if not self._ranks.any(torch.tensor([gram is not None], device="cpu")):
            raise ValueError(
                "losses do not depend on features: pass the very tensors that the heads read, and "
                "with torch.compile, compile the trunk and the heads apart"
            )
        if gram is None:
            gram = self._batch.totals.sums.new_zeros(len(self._factors), len(self._factors))
        # Each rank's features are columns of their own, and a task's loss is the ranks' mean.
        gram = self._unscale(self._ranks.sum(gram))
        return gram if self._ranks.size == 1 else symmetric(gram) / self._ranks.size**2

    def _local_gram(self) -> Tensor | None:
        """None if no loss of this rank depends on the features."""
        graph, features, scale = self._batch.graph, self._features, self._options.scale
        unit = 1.0 if scale is None else scale
        seeds = {task: self._factors[task] * unit for task in self._batch.passes}
        head = graph.wide_head(seeds)
        if head and any(get_gradient_edge(feature).node in head.nodes for feature in features):
            head = None
        if head:
            head.run(seeds)
            if (gram := head.gram_at(features, len(self._factors), self.backend)) is not None:
                return gram
        rows: list[list[Tensor | None]] = [[None] * len(features) for _ in self._factors]
        for task, seed in seeds.items():
            start = head.start(task) if head else graph.roots.start({task: seed})
            found = graph.gradients_at(start, features)
            rows[task] = [found[key].to_dense() if key in found else None for key in features]
        reached = any(entry is not None for row in rows for entry in row)
        return self.backend.gram(rows) if reached else None

    def finish(self, weights: Tensor) -> Outcome:
        outcome = super().finish(weights)
        if self._gram is None:
            return outcome
        finite = self._gram.diagonal().isfinite()
        # A task whose own row is not finite takes the blame. Otherwise they share it.
        finite = finite.where(~finite.all(), outcome.finite)
        return outcome._replace(gram=self._gram, finite=finite)
