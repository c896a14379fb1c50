"""All that an integration needs of a balancer's or a method's private parts."""

import torch
from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler

from .._balancer.autograd.rows import Row
from .._balancer.balancer import Balancer
from .._finite import all_finite
from .._methods.base.context import Context
from .._methods.base.gradients import TaskGradients
from .._methods.base.method import Method
from .._methods.base.presence import Presence


def attach(balancer: Balancer, model: nn.Module, scaler: GradScaler | None) -> None:
    """Gives a user's balancer the model and the scaler that a trainer owns."""
    balancer._parameters.use_model(model)
    balancer._reader.scaler = scaler


def scaler_of(balancer: Balancer) -> GradScaler | None:
    return balancer._reader.scaler


def has_micro_batches(balancer: Balancer) -> bool:
    return balancer._accumulator is not None


def accumulated_rows(balancer: Balancer) -> list[Row]:
    return balancer._accumulator.rows if balancer._accumulator else []


def micro_batches_without_counts(balancer: Balancer) -> int:
    accumulator = balancer._accumulator
    has_counts = accumulator and accumulator.totals and accumulator.totals.counts
    return accumulator.micro_batches if accumulator and not has_counts else 0


def rescale_micro_batches(balancer: Balancer, factor: float) -> None:
    if balancer._accumulator and factor != 1:
        balancer._accumulator.rescale(factor)


def compare_model_while_frozen(balancer: Balancer) -> None:
    """While all of `params` are frozen, the model's trainable parameters are compared instead."""
    balancer._parameters.falls_back_on_model = True


def needs_independent_batches(method: Method) -> bool:
    return method._independent_batches


def has_weights(method: Method) -> bool:
    """False if its direction is not Jᵀw for weights that come from the Gram matrix."""
    return method._has_weights and not method._needs_jacobian


def set_gradient_dtype(method: Method, dtype: torch.dtype) -> None:
    """Tells the method how many digits of a float64 Gram matrix it can trust."""
    method._context = Context(low_precision=dtype != torch.float64)


def take_step(method: Method, gradients: TaskGradients, losses: Tensor) -> None:
    """Lets the method form its direction in `gradients`, and advances its state."""
    presence = Presence(None, len(losses), losses.device)
    weights, state_update = method._propose(gradients, losses, presence, method._context)
    state_update.commit(all_finite(weights))
