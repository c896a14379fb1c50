"""What the balancer adds to p bare backward passes: time, memory and traffic between ranks."""

import argparse
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoModel, ResNetConfig, ResNetModel

import robgrad_fast as rf
from robgrad_fast._timing import best_times
from robgrad_fast.integrations._adapter import accumulated_rows
from tests.cluster import Cluster

from .memory import peak_bytes
from .table import print_table
from .traffic import traffic_of

CPU = torch.device("cpu")


def _resnet(widths: list[int]) -> tuple[nn.Module, Tensor, int]:
    config = ResNetConfig(layer_type="basic", depths=[2] * len(widths), hidden_sizes=widths)
    side = 112 if len(widths) > 1 else 16
    return ResNetModel(config), torch.randn(16, 3, side, side), widths[-1]


def _minilm() -> tuple[nn.Module, Tensor, int]:
    encoder = AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    return encoder, torch.randint(encoder.config.vocab_size, (16, 64)), encoder.config.hidden_size


# Each gives a trunk, a batch for it, and the width of its output.
TRUNKS: dict[str, Callable[[], tuple[nn.Module, Tensor, int]]] = {
    "MiniLM": _minilm,
    "ResNet-18": lambda: _resnet([64, 128, 256, 512]),
    "tiny": lambda: _resnet([64]),
}


class Network(nn.Module):
    def __init__(self, name: str, tasks: int) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.trunk, self.inputs, width = TRUNKS[name]()
        self.heads = nn.ModuleList(nn.Linear(width, 10) for _ in range(tasks))
        self.labels = torch.randint(10, (tasks, len(self.inputs)))
        self.size = sum(param.numel() for param in self.trunk.parameters())
        self.train()

    def forward(self) -> list[Tensor]:
        features = self.trunk(self.inputs).pooler_output.flatten(1)
        pairs = zip(self.heads, self.labels, strict=True)
        return [nn.functional.cross_entropy(head(features), labels) for head, labels in pairs]


def balancer_for(network: Network, model: nn.Module | None = None) -> rf.Balancer:
    """So large a β keeps every weight positive. A row of weight zero would be skipped."""
    return rf.Balancer(network.trunk.parameters(), rf.RobGrad(beta=1e6), model=model)


def one_process(name: str, tasks: int, rounds: int) -> dict[str, object]:
    network = Network(name, tasks)
    params, balancer = list(network.parameters()), balancer_for(network)

    def bare() -> object:
        losses = network()
        return [
            torch.autograd.grad(loss, params, None, loss is not losses[-1], allow_unused=True)
            for loss in losses
        ]

    def balanced() -> None:
        balancer.backward(network())
        network.zero_grad()

    seconds = best_times({"forward": network, "bare": bare, "balanced": balanced}, rounds=rounds)
    passes = seconds["bare"] - seconds["forward"]
    jacobian = 4 * tasks * network.size
    return {
        "model": name,
        "n": network.size,
        "tasks": tasks,
        "bare passes, ms": round(passes * 1e3),
        "added time, %": 100 * (seconds["balanced"] - seconds["bare"]) / passes,
        "J, MB": round(jacobian / 1e6),
        "added peak, % of J": 100 * (peak_bytes(balanced, CPU) - peak_bytes(bare, CPU)) / jacobian,
    }


def one_rank(rank: int, size: int, name: str, tasks: int) -> dict[str, object]:
    from torch.distributed.fsdp import fully_shard

    network = Network(name, tasks)
    balancer = balancer_for(network, model := DistributedDataParallel(network))
    balancer.backward(model())  # the first step also agrees on the tasks
    model.zero_grad()
    losses = model()
    collectives, values = traffic_of(lambda: balancer.backward(losses))

    sharded = fully_shard(Network(name, tasks), mesh=init_device_mesh("cpu", (size,)))
    balancer = balancer_for(sharded, sharded)
    balancer.accumulate(sharded())  # which leaves J with the balancer
    storages = [x.untyped_storage() for row in accumulated_rows(balancer) for x in row.values()]
    held = sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())
    return {
        "model": name,
        "ranks": size,
        "tasks": tasks,
        "tensors": len(list(network.parameters())),
        "DDP: collectives": collectives,
        "DDP: values, % of (p + 1)n": f"{100 * values / ((tasks + 1) * network.size):.2f}%",
        "FSDP2: share of J held": held / (4 * tasks * network.size),
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.training", description=__doc__)
    parser.add_argument("--models", choices=TRUNKS, nargs="+", default=["MiniLM", "ResNet-18"])
    parser.add_argument("--tasks", type=int, nargs="+", default=[3, 8])
    parser.add_argument("--ranks", type=int, nargs="*", default=[2, 3])
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    if min(*options.tasks, *options.ranks, options.threads, options.rounds) < 1:
        parser.error("--tasks, --ranks, --threads and --rounds must be positive")
    torch.set_num_threads(options.threads)
    print(f"torch {torch.__version__}, {options.threads} threads")
    rows = [one_process(name, p, options.rounds) for name in options.models for p in options.tasks]
    print_table("One process", rows)
    rows = []
    for size in options.ranks:
        cluster = Cluster(size)
        rows += [cluster.run(one_rank, name, options.tasks[0])[0] for name in options.models]
        cluster.close()
    print_table("The first rank of several", rows)


if __name__ == "__main__":
    main()
