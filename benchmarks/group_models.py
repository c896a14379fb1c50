"""The networks of the benchmark of `groups=`. Each returns one loss per example."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from .step_models import TRUNKS, WIDTH

CLASSES, VOCABULARY, TOKENS = 10, 512, 32


class Classifier(nn.Module):
    def __init__(self, trunk: nn.Module) -> None:
        super().__init__()
        self.network = nn.Sequential(trunk, nn.Linear(WIDTH, CLASSES))

    def forward(self, inputs: Tensor, labels: Tensor) -> Tensor:
        return functional.cross_entropy(self.network(inputs), labels, reduction="none")


class Llama(nn.Module):
    """Two layers of Hugging Face's model, with tied embeddings. With `lora`, only PEFT's adapters
    of rank 8 are trained."""

    def __init__(self, lora: bool) -> None:
        from peft import LoraConfig, get_peft_model
        from transformers import LlamaConfig, LlamaForCausalLM

        super().__init__()
        sizes = {"hidden_size": WIDTH, "intermediate_size": 3 * WIDTH, "vocab_size": VOCABULARY}
        config = LlamaConfig(
            **sizes, num_hidden_layers=2, num_attention_heads=4, tie_word_embeddings=True
        )
        self.network = LlamaForCausalLM(config)
        if lora:  # not zero at the start, as the adapters are not for the rest of a run
            self.network = get_peft_model(self.network, LoraConfig(r=8, init_lora_weights=False))

    def forward(self, inputs: Tensor, labels: Tensor) -> Tensor:
        logits = self.network(input_ids=inputs, use_cache=False).logits.flatten(0, 1)
        losses = functional.cross_entropy(logits, labels.flatten(), reduction="none")
        return losses.view_as(labels).mean(1)


class Case(NamedTuple):
    build: Callable[[], nn.Module]
    batch: Callable[[int], tuple[Tensor, Tensor]]


def _classifier(name: str) -> Case:
    trunk = TRUNKS[name]
    return Case(
        lambda: Classifier(trunk.build()),
        lambda size: (torch.randn(size, *trunk.example), torch.randint(CLASSES, (size,))),
    )


def _text(size: int) -> tuple[Tensor, Tensor]:
    tokens = torch.randint(VOCABULARY, (size, TOKENS + 1))
    return tokens[:, :-1].contiguous(), tokens[:, 1:].contiguous()


CASES = {
    **{name: _classifier(name) for name in ("MLP", "convolutional", "transformer")},
    "Llama": Case(lambda: Llama(lora=False), _text),
    "LoRA": Case(lambda: Llama(lora=True), _text),
}
