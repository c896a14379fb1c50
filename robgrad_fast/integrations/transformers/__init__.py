"""A balancer in Hugging Face's `Trainer`. Needs the extra "transformers"."""

from ._trainer import BalancedTrainer, BalancedTrainerMixin

__all__ = ["BalancedTrainer", "BalancedTrainerMixin"]
