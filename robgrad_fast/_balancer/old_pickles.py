"""Keeps loading a whole balancer that release 0.1 pickled, as part of a model, say."""

from typing import Any

from .inputs.reader import Reader
from .jacobian.sources import RowSources
from .options import Options
from .record import StepRecord
from .steps.kinds import StepKinds


def upgrade_attributes(attributes: dict[str, Any]) -> dict[str, Any]:
    """It calls nothing of the model's, which may not be unpickled yet."""
    if "_kinds" in attributes:
        return attributes
    upgraded = dict(attributes)
    take = upgraded.pop
    options = Options(*map(take, ("_weigh_heads", "_batched", "_error_if_nonfinite", "_backend")))
    kinds = StepKinds(upgraded["_method"], options, 1, take("_matrix_free") or False)
    reader = Reader(take("_tasks"), take("_scaler"), options, kinds)
    kinds.load_state(kinds.read_state({"backoff": list(take("_backoff"))}, reader.tasks))
    weights, gram, error_bound = take("_weights"), take("_gram"), take("_error_bound")
    record = None
    if weights is not None and reader.tasks:
        present, losses = [True] * len(weights), weights * float("nan")  # they were not kept
        record = StepRecord("unknown", reader.tasks, present, losses, weights, gram, error_bound)
    parameters = take("_setting")
    for name in ("_verdicts", "_introduced_to", "_pending"):
        take(name)
    return upgraded | {
        "_options": options,
        "_kinds": kinds,
        "_reader": reader,
        "_parameters": parameters,
        "_row_sources": RowSources(options),
        "_accumulator": None,
        "_record": record,
    }
