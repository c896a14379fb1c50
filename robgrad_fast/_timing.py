"""The one timing helper, for the self-check and every benchmark."""

import math
import time
from collections.abc import Callable, Mapping
from typing import TypeVar

import torch

from ._arguments import CPU

Name = TypeVar("Name")


def best_times(
    candidates: Mapping[Name, Callable[[], object]],
    *,
    rounds: int = 7,
    burst: float = 0.02,
    device: torch.device = CPU,
) -> dict[Name, float]:
    """Seconds per call for each candidate, in the best of its `rounds`.

    The candidates take turns, so that a noisy spell of the machine falls on all alike. A turn
    repeats the call for about `burst` seconds. The first call is a warm-up.
    """

    def seconds_per_call(function: Callable[[], object], calls: int) -> float:
        wait_for(device)
        start = time.perf_counter()
        for _ in range(calls):
            function()
        wait_for(device)
        return (time.perf_counter() - start) / calls

    for function in candidates.values():
        function()
    best = dict.fromkeys(candidates, math.inf)
    for _ in range(rounds):
        for name, function in candidates.items():
            calls = max(1, round(burst / best[name]))
            best[name] = min(best[name], seconds_per_call(function, calls))
    return best


def wait_for(device: torch.device) -> None:
    if device.type != "cpu":
        getattr(torch, device.type).synchronize(*([] if device.type == "mps" else [device]))
