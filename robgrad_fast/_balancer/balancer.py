"""The balancer."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch._compile import _disable_dynamo  # unlike torch.compiler.disable, it imports lazily
from torch.amp.grad_scaler import GradScaler

from .. import _backends
from .._arguments import check_task_count, float64_device
from .._methods.base.context import Context
from .._methods.base.method import Method
from .._methods.base.presence import Presence
from .._methods.base.state import FORMAT, State, check_format
from .._methods.robgrad import RobGrad
from .autograd.graph import Graph
from .inputs.losses import Counts, Losses, TaskNames, check_task_names, order_counts, order_losses
from .inputs.micro_batch import Batch, Local, Totals, open_batch, refuse_batch
from .inputs.parameters import Setting
from .jacobian.accumulator import Accumulator
from .parallel.agreement import agree_on_tasks
from .parallel.placement import Placement
from .steps.base import Options, Outcome, StepGradients, unreached_params
from .steps.exact import PerTaskGradients
from .steps.features import FeatureGradients, Features, check_features
from .steps.matrix_free.backoff import Backoff, check_backoff
from .steps.matrix_free.step import MatrixFree, MatrixFreeGradients, Verdicts
from .steps.weighted import SinglePassGradients

_HEADS = ("auto", "weighted", "unweighted")


class Balancer:
    """Takes the place of `sum(losses).backward()`, with weights that a method chooses.

    After `weights = balancer.backward(losses)`, every leaf's `.grad` is what
    `sum(w * loss for w, loss in zip(weights, losses)).backward()` would have left.

    Args:
        params: The parameters whose gradients are compared: all of them, or the shared trunk's.
        method: `RobGrad()` by default.
        model: The whole model. It is needed across ranks, and with reentrant checkpointing.
        tasks: The names of the tasks, in order. Without it the first call fixes them.
        heads: What the leaves outside `params` get: the "weighted" gradient, or the "unweighted"
            sum. "auto" is weighted unless the method's weights can be negative.
        scaler: A `GradScaler`. Pass unscaled losses; `.grad` comes out scaled.
        distributed: Whether to average over the ranks once `torch.distributed` is initialised.
        process_group: The ranks to average over. All of them by default.
        matrix_free: `True` or a `MatrixFree`. RobGrad then takes a few backward passes, whatever
            the number of tasks, and its weights are within `error_bound` of the exact ones.
        batched: Form J in one pass under `torch.vmap`. That is faster if the activations are small,
            and needs p times their gradients' memory. Gradient hooks then run under `vmap`.
        error_if_nonfinite: Raise on NaN or infinity, instead of passing it on to `.grad`.
        backend: As for the kernels.

    Examples:
        >>> x = torch.zeros(2, requires_grad=True)
        >>> balancer = Balancer([x], RobGrad(alpha=1.0, beta=0.0))
        >>> balancer.backward([x[0] + 1.0, x[1] + 0.5]).tolist(), x.grad.tolist()
        ([0.75, 0.25], [0.75, 0.25])
    """

    def __init__(
        self,
        params: Iterable[Tensor],
        method: Method | None = None,
        *,
        model: nn.Module | None = None,
        tasks: Sequence[str] | None = None,
        heads: Literal["auto", "weighted", "unweighted"] = "auto",
        scaler: GradScaler | None = None,
        distributed: bool = True,
        process_group: "torch.distributed.ProcessGroup | None" = None,
        matrix_free: bool | MatrixFree = False,
        batched: bool = False,
        error_if_nonfinite: bool = False,
        backend: str = "auto",
    ) -> None:
        if method is not None and not isinstance(method, Method):
            raise TypeError(f"method must be an instance such as rf.RobGrad(), got {method!r}")
        if heads not in _HEADS:
            raise ValueError(f"heads must be one of {_HEADS}, got {heads!r}")
        if scaler is not None and not isinstance(scaler, GradScaler):
            raise TypeError(f"scaler must be a GradScaler, got {type(scaler).__name__}")
        if backend not in _backends.NAMES:
            raise ValueError(f"backend must be one of {_backends.NAMES}, got {backend!r}")
        if not isinstance(matrix_free, (bool, MatrixFree)):
            raise TypeError(f"matrix_free must be a bool or an rf.MatrixFree, got {matrix_free!r}")
        if not isinstance(batched, bool):
            raise TypeError(f"batched must be a bool, got {batched!r}")
        if matrix_free and not isinstance(method, RobGrad | None):
            raise ValueError(
                f"matrix_free works only with RobGrad, got {type(method).__name__}: for a cheaper "
                "step with any method, pass features= to backward()"
            )
        if matrix_free and method is not None and not method._weighs_as(RobGrad):
            raise ValueError(
                f"matrix_free forms no Gram matrix to give to {type(method).__name__}'s own "
                "weigh(): leave it out, or pass features= to backward()"
            )
        self._setting = Setting(params, model, distributed, process_group)
        self._method = RobGrad() if method is None else method
        self._tasks = None if tasks is None else check_task_names("tasks", tasks)
        self._weigh_heads = heads == "weighted" or (
            heads == "auto" and not self._method.signed_weights
        )
        self._scaler = scaler
        self._matrix_free = MatrixFree() if matrix_free is True else matrix_free or None
        self._batched = batched
        self._verdicts, self._backoff = Verdicts(), Backoff()
        self._error_if_nonfinite = error_if_nonfinite
        self._backend = backend
        self._weights: Tensor | None = None
        self._gram: Tensor | None = None
        self._error_bound: Tensor | None = None
        self._introduced_to = 0  # the number of ranks that have agreed on the tasks
        self._pending: tuple[Accumulator, Totals] | None = None

    @property
    def tasks(self) -> TaskNames | None:
        """The tasks' names, or their positions if they have none."""
        return self._tasks

    @property
    def weights(self) -> Tensor | None:
        """The last step's weights."""
        return self._weights

    @property
    def gram(self) -> Tensor | None:
        """The last step's Gram matrix, or None if it was not formed."""
        return self._gram

    @property
    def error_bound(self) -> Tensor | None:
        """With `matrix_free`, a 0-d bound on the Euclidean distance from the last step's weights to
        the exact ones, before both are divided by any `loss_scales`. 0 if the step was exact."""
        return self._error_bound

    @_disable_dynamo
    def accumulate(self, losses: Losses, *, counts: Counts | None = None) -> None:
        """Takes the task gradients of a micro-batch, and frees its graph. `.grad` is untouched
        until the next `backward`, which solves once for all the micro-batches.

        Micro-batches are summed, so divide the losses by their number, or give `counts`.
        """
        options = self._options(retain_graph=False)
        with _autocast_off(options.placement):
            tasks, batch = self._open(losses, counts, None, options.placement, last=False)
            self._collect(tasks, batch, options)

    @_disable_dynamo
    def backward(
        self,
        losses: Losses,
        *,
        counts: Counts | None = None,
        features: Features | None = None,
        retain_graph: bool = False,
    ) -> Tensor:
        """Adds the weighted gradient to each leaf's `.grad`, and returns the (p,) float64 weights.

        `losses` is a sequence of scalars, a 1-D tensor, or a dict by task name. None or a missing
        key marks a task that is absent from this batch. Gradient hooks see one pass per task.

        `counts` gives the number of labelled examples behind each loss. Each task is then the
        count-weighted mean over all micro-batches and ranks, and a count of 0 marks it absent.

        `features` is the shared representation: one tensor or several. The gradients are then
        compared there and not at `params`, and the trunk is traversed once.
        """
        options = self._options(retain_graph)
        with _autocast_off(options.placement):
            tasks, batch = self._open(losses, counts, features, options.placement, last=True)
            while not batch.last:  # another rank has more micro-batches
                self._collect(tasks, batch, options)
                tasks, batch = self._open({}, None, None, options.placement, last=True)
            if not any(batch.totals.present()):
                raise ValueError("losses has no task that is present")
            weights, outcome = self._solve(tasks, batch, options)
        with torch.no_grad():
            if batch.earlier_grads:
                options.placement.average_earlier_grads()
            for leaf, gradient in outcome.gradients.items():
                options.placement.add_to_grad(leaf, gradient)
        self._tasks, self._introduced_to = tasks, options.placement.ranks.size
        self._weights, self._gram = weights, outcome.gram
        self._error_bound = outcome.error_bound
        return weights

    def _options(self, retain_graph: bool) -> Options:
        placement = self._setting.placement()
        scale = self._scale(placement.params[0].device)
        return Options(
            self._backend,
            placement,
            scale,
            self._weigh_heads,
            retain_graph,
            self._error_if_nonfinite,
            self._batched,
        )

    def _open(
        self,
        losses: Losses,
        counts: Counts | None,
        features: Features | None,
        placement: Placement,
        last: bool,
    ) -> tuple[TaskNames, Batch]:
        """Checks the input on every rank. Nothing has been changed if this raises."""
        tasks = self._tasks
        if tasks is None or self._introduced_to != placement.ranks.size:
            set_up = {
                "method": type(self._method).__name__,
                "heads": self._weigh_heads,
                "matrix_free": repr(self._matrix_free),
            }
            tasks = agree_on_tasks(losses, tasks, set_up, placement)
        try:
            ordered = order_losses(losses, tasks)
            amounts = None if counts is None else order_counts(counts, ordered, tasks)
            graph = placement.graph(ordered)
            if not graph.losses and any(amounts or (loss is not None for loss in ordered)):
                raise ValueError("losses has no entry that requires grad")
            alone = last and self._pending is None and placement.ranks.size == 1
            if alone and graph.losses and not graph.params:
                raise unreached_params()
            if self._pending and self._method._independent_batches:
                rows = len(self._pending[0].rows) + len(tasks) * (1 if last else 2)
                check_task_count("the micro-batches together", rows)
            shared = None if features is None else self._shared(features, graph, placement)
            local = Local(graph, ordered, amounts, last, self._method.needs_gram, shared)
        except Exception:
            refuse_batch(tasks, placement)
            raise
        return tasks, open_batch(local, self._pending and self._pending[1], tasks, placement)

    def _shared(self, features: Features, graph: Graph, placement: Placement) -> list[Tensor]:
        if self._pending:
            raise ValueError(
                "features cannot follow accumulate(), since the earlier micro-batches' features "
                "are gone: leave it out, or call backward() for each micro-batch"
            )
        if self._matrix_free:
            raise ValueError("features and matrix_free are two different steps: choose one")
        return check_features(features, graph, placement.params[0].device)

    def _collect(self, tasks: TaskNames, batch: Batch, options: Options) -> Accumulator:
        # If a pass fails, the half-added gradients must not reach a later step.
        pending, self._pending = self._pending, None
        accumulator = pending[0] if pending else Accumulator(self._method._independent_batches)
        accumulator.add(batch, options)
        if not batch.last:
            self._pending = accumulator, batch.totals
            self._tasks, self._introduced_to = tasks, options.placement.ranks.size
        return accumulator

    def _gradients(self, tasks: TaskNames, batch: Batch, options: Options) -> StepGradients:
        def exact() -> StepGradients:
            return PerTaskGradients(self._collect(tasks, batch, options), batch.totals, options)

        if self._matrix_free:
            cause = "accumulate() has already formed J" if self._pending else None
            return MatrixFreeGradients(
                batch, options, self._matrix_free, self._verdicts, self._backoff, exact, cause
            )
        # Earlier micro-batches have left only J, since the weights were not known then.
        if self._pending:
            return exact()
        if not self._method.needs_gram:
            return SinglePassGradients(batch, options)
        if batch.features is not None:
            return FeatureGradients(batch, options, batch.features)
        return exact()

    def _solve(self, tasks: TaskNames, batch: Batch, options: Options) -> tuple[Tensor, Outcome]:
        values = batch.totals.losses()
        presence = Presence(batch.totals.present(), len(tasks), values.device)
        outcomes: list[Outcome] = []
        rough = any(param.dtype != torch.float64 for param in options.placement.params)
        self._method._context = Context(tasks, rough, options.placement.ranks.sum)

        def step(state: State) -> tuple[Tensor, Tensor]:
            gradients = self._gradients(tasks, batch, options)
            weights = self._method._step(gradients, values, presence, state)
            # A method may draw random numbers, and ranks are often seeded differently.
            weights = options.placement.ranks.first(weights)
            outcomes.append(outcome := gradients.finish(weights))
            good = (values.isfinite() & outcome.finite & weights.isfinite()).all()
            if self._error_if_nonfinite and not good:
                raise FloatingPointError(_blame(tasks, values, outcome))
            return weights, good

        weights, good = self._method._attempt(len(tasks), values.device, step)
        if outcomes[0].backoff is not None and good:
            self._backoff = outcomes[0].backoff
        return weights, outcomes[0]

    def _scale(self, device: torch.device) -> Tensor | None:
        if self._scaler is None or not self._scaler.is_enabled():
            return None
        # Unlike get_scale(), this does not wait for the device, and it readies the scaler.
        scale = self._scaler.scale(torch.ones((), dtype=torch.float32, device=device))
        return scale.to(float64_device(device)).double()

    def state_dict(self) -> dict[str, Any]:
        """The tasks and the method's state. It loads with `torch.load(weights_only=True)`."""
        return {
            "format": FORMAT,
            "tasks": self._tasks and list(self._tasks),
            "method": self._method.state_dict(),
            "backoff": list(self._backoff),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Takes over a state of the same method and tasks. Refuses any other, unchanged."""
        state = check_format(state, {"tasks", "method", "backoff"}, "a balancer")
        backoff = check_backoff(state["backoff"])
        tasks = state["tasks"] and check_task_names("state", state["tasks"])
        if tasks and self._tasks and tasks != self._tasks:
            raise ValueError(f"state is for the tasks {tasks}, but the balancer has {self._tasks}")
        count = check_format(state["method"], {"method", "tasks", "state"}, "a method")["tasks"]
        if (known := tasks or self._tasks) and count not in (None, len(known)):
            raise ValueError(f"state is for {count} tasks, but the balancer has {len(known)}")
        self._method.load_state_dict(state["method"])
        self._tasks, self._backoff = tasks or self._tasks, backoff
        self._weights = self._gram = self._error_bound = self._pending = None


@contextlib.contextmanager
def _autocast_off(placement: Placement) -> Iterator[None]:
    """Autocast would otherwise lower the precision of the backward passes and of the method."""
    # A reentrant checkpoint's forward pass runs without grad. Older releases of PyTorch would hand
    # its cached casts to the recomputation, and those weights would get no gradient.
    torch.clear_autocast_cache()
    with contextlib.ExitStack() as stack:
        for kind in {"cpu", placement.ranks.device.type}:
            if torch.amp.autocast_mode.is_autocast_available(kind) and torch.is_autocast_enabled(
                kind
            ):
                stack.enter_context(torch.autocast(kind, enabled=False))
        yield


def _blame(tasks: TaskNames, losses: Tensor, outcome: Outcome) -> str:
    for what, finite in (("loss", losses.isfinite()), ("gradient", outcome.finite)):
        if finite.ndim == 1 and not finite.all():
            names = ", ".join(repr(task) for task, ok in zip(tasks, finite, strict=True) if not ok)
            return f"the {what} of task {names} is not finite"
    return "the weights, or the weighted sum of the task gradients, are not finite"
