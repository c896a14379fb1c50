"""Chooses how a micro-batch's J is got."""

import torch

from ..._warnings import warn
from ..inputs.micro_batch import MicroBatch
from ..options import Options
from .by_example.source import ByExampleRows
from .loop import LoopRows
from .row_source import RowSource
from .vmap import VmapRows

_LONGEST_GAP = 1024  # micro-batches between two searches for an injected gradient


class RowSources:
    """Lives as long as the balancer. What it remembers saves work and warnings, and changes no
    result, so it is no part of the `state_dict`."""

    def __init__(self, options: Options) -> None:
        self._per_task: RowSource = VmapRows() if options.batched else LoopRows()
        self.by_example = ByExampleRows(self._per_task, options.check_groups_every)
        self._sightings: dict[str, int] = {}
        self._has_warned = False

    def choose(self, batch: MicroBatch) -> RowSource:
        return self._per_task if batch.groups is None else self.by_example

    def warn_of_injected_gradients(self, batch: MicroBatch) -> None:
        """For rows that no weighted pass can follow. A backward pass of zeros shows whether a
        function adds a gradient of its own, as a router may its penalty. That is a host–device
        synchronisation, so it is run at ever longer intervals."""
        graph = batch.graph
        # In lockstep, all ranks must run it.
        key = "" if batch.lockstep_cause else graph.functions.names()
        count = self._sightings[key] = self._sightings.get(key, 0) + 1
        if count & (count - 1) and count % _LONGEST_GAP:
            return
        row = graph.run_pass(dict.fromkeys(batch.shares, 0.0), graph.params + graph.heads, True)
        found = (torch.nan_to_num(gradient.to_dense()).any() for gradient in row.values())
        if not self._has_warned and any(found):
            self._has_warned = True
            warn(
                f"a custom function ({graph.functions.names()}) adds a gradient of its own in its "
                "backward, which accumulate() counts once per task: add that term to the losses, "
                "or call backward() for each micro-batch"
            )
