"""A balancer's first call: the ranks settle on the tasks, and check that they are set up alike."""

import zlib
from collections.abc import Mapping
from itertools import chain

from ..._types import TaskNames
from ..inputs.losses import Losses, check_task_names, names_in
from .collectives import Ranks
from .placement import Placement


def agree_on_tasks(
    losses: Losses, fixed: TaskNames | None, set_up: Mapping[str, object], placement: Placement
) -> TaskNames:
    """`set_up` holds plain values that must be the same on every rank."""
    ranks = placement.ranks
    try:
        names = fixed or names_in(losses)
    except (TypeError, ValueError):
        refuse_to_agree(ranks)
        raise
    compared = set(placement.params)
    layout = [
        (tuple(param.shape), param.dtype, param in compared) for param in placement.model_params
    ]
    # A dict may lack a task on one rank. Otherwise the tasks are complete, and in order.
    complete = fixed is not None or not isinstance(losses, Mapping)
    own = {**set_up, "params or model": zlib.crc32(str(layout).encode())}
    messages = ranks.exchange((own, names, complete))
    if None in messages:
        raise RuntimeError(f"rank {messages.index(None)} refused its input: see that rank's error")
    for key in own:
        if any(message[0][key] != messages[0][0][key] for message in messages):
            raise ValueError(f"the ranks differ in the balancer's {key}: set them all up alike")
    return _merge_tasks([(names, complete) for _, names, complete in messages])


def refuse_to_agree(ranks: Ranks) -> None:
    """Takes the place of `agree_on_tasks` on a rank with bad input, so that no other hangs."""
    ranks.exchange(None)


def _merge_tasks(by_rank: list[tuple[TaskNames, bool]]) -> TaskNames:
    """From each rank's names, and whether they are all the tasks in their order."""
    orders = {tuple(names) for names, complete in by_rank if complete}
    if len(orders) > 1:
        raise ValueError(f"the ranks have different tasks: {sorted(orders, key=str)}")
    if orders:
        return orders.pop()
    return check_task_names("losses", dict.fromkeys(chain(*(names for names, _ in by_rank))))
