"""Models with one loss per example, and the answer from one plain pass per group."""

import copy
import warnings

import torch
import transformers
from peft import LoraConfig, get_peft_model
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint


class Wrapped(nn.Module):
    """`call(network, inputs)` gives a tensor with the examples on its first axis."""

    def __init__(self, network, draw, call=lambda network, inputs: network(inputs)):
        super().__init__()
        self.network, self.draw, self.call = network, draw, call
        self.double()

    def forward(self, inputs):
        outputs = self.call(self.network, inputs).reshape(len(inputs), -1)
        return (outputs - torch.linspace(-1, 1, outputs.shape[1])).square().mean(1)


def reals(*shape):
    return lambda size: torch.randn(size, *shape, dtype=torch.float64)


def tokens(length=5):
    return lambda size: torch.randint(1, 17, (size, length))


def mlp(width=6):
    return nn.Sequential(nn.Linear(4, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh())


class Affine(torch.autograd.Function):
    @staticmethod
    def forward(ctx, name, x, weight):
        ctx.save_for_backward(x.clone(), weight)
        return x @ weight

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        result = x.T @ gradient
        x.data.zero_()
        return None, gradient @ weight.T, result


def language(kind, config, **sizes):
    def call(network, inputs):
        decoder = {"decoder_input_ids": inputs[:, :3]} if "T5" in kind else {}
        mask = (inputs != 3) | (torch.arange(inputs.shape[1]) == 0)
        return network(input_ids=inputs, attention_mask=mask, **decoder).logits

    def build():
        settings = getattr(transformers, config)(vocab_size=17, **sizes)
        return Wrapped(getattr(transformers, kind)(settings).eval(), tokens(), call)

    return build


SMALL = {
    "hidden_size": 8,
    "intermediate_size": 12,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
IDS = {"bos_token_id": 1, "eos_token_id": 2}
llama = language("LlamaForCausalLM", "LlamaConfig", **SMALL, tie_word_embeddings=True)


def lora():
    model = llama()
    model.network = get_peft_model(model.network, LoraConfig(r=2, target_modules="all-linear"))
    return model.double()


def vit():
    config = transformers.ViTConfig(**SMALL, image_size=8, patch_size=4)
    network = transformers.ViTForImageClassification(config).eval()
    return Wrapped(network, reals(3, 8, 8), lambda network, inputs: network(inputs).logits)


def convolutional(norm):
    layers = (
        nn.Conv2d(2, 4, 3, padding=1),
        norm,
        nn.Tanh(),
        nn.ConvTranspose2d(4, 2, 2, 2, groups=2),
    )
    return Wrapped(nn.Sequential(*layers), reals(2, 5, 5))


def encoder(batch_first):
    layer = nn.TransformerEncoderLayer(8, 2, 12, 0.0, batch_first=batch_first)
    axes = (0, 0) if batch_first else (0, 1)
    return Wrapped(layer, reals(6, 8), lambda net, x: net(x.transpose(*axes)).transpose(*axes))


def on_mlp(call):
    return lambda: Wrapped(mlp(), reals(4), call)


APART = {
    "MLP": lambda: Wrapped(mlp(), reals(4)),
    "wide MLP": lambda: Wrapped(mlp(48), reals(4)),
    "embedding": lambda: Wrapped(nn.Sequential(nn.Embedding(900, 4, 2), mlp()), tokens()),
    "group norm": lambda: convolutional(nn.GroupNorm(2, 4)),
    "wide convolutions": lambda: Wrapped(
        nn.Sequential(nn.Conv1d(32, 4, 3, groups=2), nn.Tanh(), nn.ConvTranspose1d(4, 16, 2, 2)),
        reals(32, 5),
    ),
    "instance norm": lambda: convolutional(nn.InstanceNorm2d(4, affine=True)),
    "frozen batch norm": lambda: convolutional(nn.BatchNorm2d(4).eval()),
    "batch norm of the data": lambda: Wrapped(nn.Sequential(nn.BatchNorm1d(4), mlp()), reals(4)),
    "no rule": lambda: convolutional(nn.PReLU(4)),
    "weight norm": lambda: Wrapped(
        nn.utils.parametrizations.weight_norm(nn.Linear(4, 3)), reals(4)
    ),
    "LSTM": lambda: Wrapped(nn.LSTM(4, 3, batch_first=True), reals(3, 4), lambda n, x: n(x)[0]),
    "encoder": lambda: encoder(True),
    "time-major encoder": lambda: encoder(False),
    "complex activations": on_mlp(
        lambda net, x: torch.fft.irfft(torch.fft.rfft(net(x)) * torch.fft.rfft(net[2].bias))
    ),
    "layer used twice": on_mlp(lambda net, x: net[2](net(x))),
    "custom function": on_mlp(lambda net, x: Affine.apply("", net(x), net[2].weight)),
    "checkpoint": on_mlp(lambda net, x: checkpoint(net[1:], net[0](x), use_reentrant=False)),
    "whole checkpoint": on_mlp(lambda net, x: checkpoint(net, x, use_reentrant=False)),
    "masked selection": on_mlp(
        lambda n, x: x.new_zeros(len(x), 6).index_put((x[:, 0] > -1,), n(x)[x[:, 0] > -1])
    ),
    "GPT-2": language("GPT2LMHeadModel", "GPT2Config", n_embd=8, n_layer=2, n_head=2, **IDS),
    "Llama": llama,
    "BERT": language("BertForSequenceClassification", "BertConfig", **SMALL),
    "T5": language(
        "T5ForConditionalGeneration",
        "T5Config",
        d_model=8,
        d_kv=4,
        d_ff=12,
        num_layers=2,
        num_heads=2,
    ),
    "ViT": vit,
    "LoRA": lora,
}


def routed(network, inputs):
    hidden = network[0](inputs)
    chosen = (inputs[:, 0] > 0).nonzero()[:, 0]
    return hidden.index_add(0, chosen, network[2](hidden[chosen]))


def one_leak(network, inputs):
    mixing = torch.eye(len(inputs), dtype=inputs.dtype)
    mixing[5, 2] = 1e-6
    return mixing @ network(inputs)


MIXED = {
    "batch norm": (
        lambda: convolutional(nn.BatchNorm2d(4)),
        "BatchNorm.* in the layer 'network.1'",
    ),
    "contrastive": (
        on_mlp(lambda n, x: functional.log_softmax(n(x) @ n(x + 1).T, 1)),
        "MmBackward",
    ),
    "centred": (on_mlp(lambda net, x: (h := net(x)) - h.mean(0)), "MeanBackward"),
    "sparse input": (on_mlp(lambda net, x: net(x.to_sparse())), "input is sparse"),
    "routing": (on_mlp(routed), "IndexAdd"),
    "one leaking pair": (on_mlp(one_leak), "MmBackward"),
    "reentrant": (on_mlp(lambda n, x: checkpoint(n[2], n[0](x), use_reentrant=True)), "reentrant"),
    "sparse": (lambda: Wrapped(nn.Embedding(17, 4, sparse=True), tokens()), "sparse"),
}


def means(losses, ids, tasks, counts=None):
    counts = torch.ones(len(ids)) if counts is None else counts
    parts = [(losses[ids == task], counts[ids == task].to(losses)) for task in range(tasks)]
    return [loss[n > 0] @ n[n > 0] / n.sum() if n.sum() else None for loss, n in parts]


def check_step(balancer, model, inputs, ids, counts=None, tolerance=1e-11):
    """G, and every gradient, against plain passes on a copy. Returns the warnings' text."""
    model.zero_grad()
    twin = copy.deepcopy(model)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        weights = balancer.backward(model(inputs), groups=ids, counts=counts)
    rows = []
    for task in range(len(weights)):
        twin.zero_grad()
        if (loss := means(twin(inputs), ids, len(weights), counts)[task]) is not None:
            loss.backward()
        rows.append(flat_grads(twin))
    J = torch.stack(rows)
    assert (balancer.gram - J @ J.T).abs().max() <= tolerance * J.square().sum(1).max()
    assert (flat_grads(model) - weights @ J).abs().max() <= tolerance * J.abs().max()
    assert [p.grad is None for p in model.parameters()] == [
        p.grad is None for p in twin.parameters()
    ] or loss is None
    return [str(warning.message) for warning in caught]


def flat_grads(model):
    trainable = [param for param in model.parameters() if param.requires_grad]
    grads = (torch.zeros_like(p) if p.grad is None else p.grad.to_dense() for p in trainable)
    return torch.cat([grad.flatten() for grad in grads]).double()
