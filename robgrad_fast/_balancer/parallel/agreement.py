"""A balancer's first call: the ranks settle on the tasks, and check that they are set up alike."""

import zlib
from collections.abc import Mapping
from itertools import chain

from ..inputs.losses import Losses, TaskNames, check_task_names, names_in
from .placement import Placement


def agree_on_tasks(
    losses: Losses, fixed: TaskNames | None, set_up: Mapping[str, object], placement: Placement
) -> TaskNames:
    """`set_up` holds plain values that must be the same on every rank."""
    ranks = placement.ranks
    try:
        names = fixed or names_in(losses)
    except (TypeError, ValueError):
        ranks.exchange(None)
        raise
    compared = set(placement.params)
    layout = [(tuple(param.shape), param.dtype, param in compared) for param in placement.named]
    # A dict may lack a task on one rank. Otherwise the tasks are complete, and in order.
    complete = fixed is not None or not isinstance(losses, Mapping)
    own = {**set_up, "params or model": zlib.crc32(str(layout).encode())}
    messages = ranks.exchange((own, names, complete))
    if None in messages:
        raise RuntimeError(f"rank {messages.index(None)} refused its losses: see that rank's error")
    for key in own:
        if any(message[0][key] != messages[0][0][key] for message in messages):
            raise ValueError(f"the ranks differ in the balancer's {key}: set them all up alike")
    orders = {tuple(names) for _, names, complete in messages if complete}
    if len(orders) > 1:
        raise ValueError(f"the ranks have different tasks: {sorted(orders, key=str)}")
    if orders:
        return orders.pop()
    return check_task_names("losses", dict.fromkeys(chain(*(names for _, names, _ in messages))))
