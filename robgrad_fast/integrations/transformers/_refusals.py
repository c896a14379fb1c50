"""The trainer's settings under which a balancer would get a task's gradient wrong."""

from typing import Any

_DISTRIBUTIONS = ("DEEPSPEED", "FSDP", "MEGATRON_LM", "XLA")


def check_arguments(arguments: Any) -> None:
    """Before the trainer is built, which would start DeepSpeed or FSDP."""
    for name in ("deepspeed", "fsdp"):
        if getattr(arguments, name, None):
            raise _out_of_sight(name)
    if getattr(arguments, "optim", None) in ("lomo", "adalomo"):
        raise ValueError("LOMO takes its step inside the backward pass: choose another optim")
    if getattr(arguments, "n_gpu", 1) > 1:
        raise ValueError(
            "the trainer would use DataParallel: start one process per GPU by torchrun"
        )


def check_accelerator(accelerator: Any) -> None:
    """For what `accelerate launch` has set."""
    if accelerator.distributed_type in _DISTRIBUTIONS:
        raise _out_of_sight(accelerator.distributed_type.value)
    if getattr(accelerator, "parallelism_config", None) is not None:
        raise _out_of_sight("parallelism_config")


def check_usual_loss(trainer: Any, mixin: type) -> None:
    """A loss of the user's own can equal the usual one on the first batch, as a KL term does."""
    known = (mixin.__module__, "transformers.trainer", "trl.trainer.sft_trainer")
    owners = [kind for kind in type(trainer).__mro__ if "compute_loss" in vars(kind)]
    causes = [f"{x.__name__}.compute_loss" for x in owners if x.__module__ not in known]
    if trainer.compute_loss_func is not None:
        causes.append("compute_loss_func")
    if hasattr(getattr(trainer.model, "active_peft_config", None), "orth_reg_weight"):
        causes.append("AdaLoRA's regulariser")
    if causes:
        raise ValueError(
            f"task_column trains on the model's usual loss, and would leave out {causes[0]}: "
            "define compute_task_losses instead"
        )


def _out_of_sight(setting: str) -> ValueError:
    return ValueError(
        f"{setting} reduces gradients out of the balancer's sight: leave it out, and use "
        "torchrun alone, with LoRA or gradient checkpointing if memory is short"
    )
