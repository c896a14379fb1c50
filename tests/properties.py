"""Hypothesis, or seeded draws in its place on a GPU machine that cannot install it."""

import inspect
import random
from importlib.util import find_spec
from types import SimpleNamespace

EXAMPLES = 60


def _given(**strategies):
    def decorate(test):
        def run(**fixtures):
            source = random.Random(0)
            for _ in range(EXAMPLES):
                test(**fixtures, **{name: draw(source) for name, draw in strategies.items()})

        parameters = inspect.signature(test).parameters.values()
        run.__signature__ = inspect.Signature([x for x in parameters if x.name not in strategies])
        return run

    return decorate


if find_spec("hypothesis"):
    from hypothesis import HealthCheck, given, settings
    from hypothesis import strategies as st

    settings.register_profile(
        "quick",
        derandomize=True,
        deadline=None,
        max_examples=EXAMPLES,
        suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
    )
    settings.load_profile("quick")
else:
    given = _given
    st = SimpleNamespace(
        integers=lambda low, high: lambda source: source.randint(low, high),
        sampled_from=lambda values: lambda source: source.choice(values),
    )

__all__ = ["given", "st"]
