"""A Hugging Face model's usual loss, with one entry per example."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

IGNORED = -100  # the label of a token that has no loss


class ExampleLosses(NamedTuple):
    losses: Tensor  # each example's mean over its labels
    counts: Tensor  # of its labels
    penalty: Tensor | None  # a mixture of experts' own, which belongs to no example

    def mean(self) -> Tensor:
        """The loss of the batch."""
        mean = (self.losses * self.counts).sum() / self.counts.sum().clamp(min=1)
        return mean if self.penalty is None else mean + self.penalty


class UsualLoss(NamedTuple):
    """Cross-entropy over tokens or classes, or a sequence classifier's loss for real labels."""

    config: Any
    is_causal: bool
    label_smoothing: float
    virtual_tokens: int  # that prompt tuning puts before each example

    @staticmethod
    def for_model(model: Any, label_smoothing: float) -> "UsualLoss":
        config = getattr(model, "config", None)
        peft: Any = getattr(model, "active_peft_config", None)
        generates = hasattr(model, "can_generate") and model.can_generate()
        is_causal = generates and not getattr(config, "is_encoder_decoder", False)
        has_prompt = peft and peft.is_prompt_learning and peft.peft_type != "PREFIX_TUNING"
        return UsualLoss(
            config, is_causal, label_smoothing, peft.num_virtual_tokens if has_prompt else 0
        )

    def counts(self, inputs: Mapping[str, Any]) -> Tensor:
        labels = self._labels(inputs)
        if labels.is_floating_point():
            return torch.ones(len(labels), dtype=torch.long, device=labels.device)
        return (labels != IGNORED).reshape(len(labels), -1).sum(1)

    def of(self, model: nn.Module, inputs: Mapping[str, Any]) -> ExampleLosses:
        labels, counts = self._labels(inputs), self.counts(inputs)
        if self.is_causal:  # or the model would work out its own loss too, over the vocabulary
            inputs = {k: v for k, v in inputs.items() if k not in ("labels", "shift_labels")}
        outputs = model(**inputs)
        if not (isinstance(outputs, Mapping) and "logits" in outputs):
            raise ValueError(
                "task_column needs a model that returns logits: define compute_task_losses instead"
            )
        logits = outputs["logits"].to(torch.promote_types(outputs["logits"].dtype, torch.float32))
        penalty = outputs.get("aux_loss")
        if penalty is not None:
            penalty = penalty * getattr(self.config, "router_aux_loss_coef", 1.0)
        return ExampleLosses(self._losses(logits, labels, counts), counts, penalty)

    def _labels(self, inputs: Mapping[str, Any]) -> Tensor:
        labels: Tensor | None = inputs.get("shift_labels", inputs.get("labels"))
        if labels is None:
            raise ValueError(
                "task_column needs batches with labels: add them, or define compute_task_losses"
            )
        if self.is_causal and "shift_labels" not in inputs:
            return functional.pad(labels, (self.virtual_tokens, 1), value=IGNORED)[:, 1:]
        return labels

    def _losses(self, logits: Tensor, labels: Tensor, counts: Tensor) -> Tensor:
        problem, examples = getattr(self.config, "problem_type", None), len(labels)
        if problem in ("regression", "multi_label_classification"):
            is_regression = problem == "regression"
            loss = (
                functional.mse_loss
                if is_regression
                else functional.binary_cross_entropy_with_logits
            )
            return loss(logits, labels.to(logits).view_as(logits), reduction="none").mean(1)
        losses = functional.cross_entropy(
            logits.flatten(0, -2),
            labels.flatten(),
            reduction="none",
            label_smoothing=self.label_smoothing,
        )
        return losses.view(examples, -1).sum(1) / counts.clamp(min=1)
