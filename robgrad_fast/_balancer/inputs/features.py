"""The user's `features`, checked."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from ..._arguments import check_floating

Features = Tensor | Sequence[Tensor] | Mapping[str, Tensor]


def check_features(features: object, device: torch.device) -> list[Tensor]:
    """The distinct tensors that require grad."""
    named = _by_name(features)
    for name, feature in named.items():
        if check_floating(name, feature, any_layout=True).device != device:
            raise ValueError(f"{name} is on device {feature.device}, but params are on {device}")
    distinct = list(dict.fromkeys(feature for feature in named.values() if feature.requires_grad))
    if not distinct:
        raise ValueError("features has no tensor that requires grad: is it empty, or detached?")
    return distinct


def _by_name(features: object) -> dict[str, Tensor]:
    if isinstance(features, Tensor):
        return {"features": features}
    if isinstance(features, Mapping):
        return {f"features[{key!r}]": feature for key, feature in features.items()}
    if isinstance(features, Sequence) and not isinstance(features, str):
        return {f"features[{index}]": feature for index, feature in enumerate(features)}
    raise TypeError(
        f"features must be a tensor, or a list or dict of them, got {type(features).__name__}"
    )
