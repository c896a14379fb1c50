"""The package's warnings."""

import sys
import warnings
from types import FrameType

# A warning passes over the frames of these packages. Hooks and decorators put torch's among ours.
_LIBRARIES = ("robgrad_fast", "torch", "contextlib")


class BalancerWarning(UserWarning):
    """The category of all of this package's warnings, such as that of a slower fallback."""


def warn(message: str) -> None:
    """Warns at the line that called into the package."""
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in _LIBRARIES:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, BalancerWarning, stacklevel=level)
