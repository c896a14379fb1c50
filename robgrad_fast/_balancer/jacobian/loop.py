"""J from one backward pass per task, each of which goes only as far as it must."""

from collections.abc import Iterator

from torch import Tensor

from ..._torch_private import function_of, is_compiled
from ..autograd.graph import Graph
from ..autograd.rows import Row
from ..inputs.micro_batch import MicroBatch
from .row_source import RowSource, TaskRows


class LoopRows(RowSource):
    """A task's pass serves the compared parameters, and the leaves that it alone reaches. Heads
    that tasks share are deferred."""

    def rows(self, batch: MicroBatch, may_defer: bool) -> TaskRows:
        graph = batch.graph
        sole_tasks = graph.topology.sole_tasks()
        if may_defer and (deferred := _shared_heads(graph, sole_tasks)):
            rows = list(_passes(batch, sole_tasks, set(deferred), retain_graph=True))
            # If one function hides a gradient, so may another that these passes stopped short of.
            if not graph.found_hidden_gradients:
                return TaskRows(rows, deferred)
        return TaskRows(_passes(batch, sole_tasks, set(), batch.retain_graph), [])


def _passes(
    batch: MicroBatch, sole_tasks: dict[Tensor, int], deferred: set[Tensor], retain_graph: bool
) -> Iterator[tuple[int, Row]]:
    graph, seeds = batch.graph, batch.task_seeds()
    shared: list[Tensor] = []
    own: dict[int, list[Tensor]] = {task: [] for task in graph.losses}
    for leaf in graph.params + graph.heads:
        if leaf in sole_tasks:
            own[sole_tasks[leaf]].append(leaf)
        elif leaf not in deferred:
            shared.append(leaf)

    last = max(seeds, default=None)
    for task in graph.losses:
        if task in seeds:
            finished = () if retain_graph else graph.topology.nodes_by_task[task]
            seed, retain = {task: seeds[task]}, retain_graph or task != last
            yield task, graph.run_pass(seed, shared + own[task], retain, last_use_of=finished)
        if not retain_graph and task != last:
            graph.free([task])


def _shared_heads(graph: Graph, sole_tasks: dict[Tensor, int]) -> list[Tensor]:
    """Those for which one weighted pass is right, and saves work."""
    topology = graph.topology
    shared = [leaf for leaf in graph.heads if leaf in topology.leaves and leaf not in sole_tasks]
    if not (shared and graph.opaque):
        return shared
    if graph.reentrant or _may_hide_a_compared_parameter(graph):
        return []
    # A custom or compiled function works out the gradients of all its inputs whenever it runs.
    run_anyway = topology.nodes_above([*graph.params, *sole_tasks]).intersection(topology.functions)
    free_of_charge = {child for node in run_anyway for child, _ in node.next_functions}
    return [leaf for leaf in shared if topology.leaves[leaf] not in free_of_charge]


def _may_hide_a_compared_parameter(graph: Graph) -> bool:
    """Without the model, a hidden gradient is an error in any case."""
    all_shown = all(param in graph.topology.leaves for param in graph.params)
    all_compiled = all(is_compiled(function_of(node)) for node in graph.topology.functions)
    return graph.knows_model and not all_shown and not all_compiled
