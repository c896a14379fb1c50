"""The rules that stand in for PyTorch's double backward give the products that J gives."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from robgrad_fast._balancer.autograd.graph import Graph
from robgrad_fast._balancer.steps.matrix_free import tangents
from robgrad_fast._balancer.steps.matrix_free.products import Products, Traits
from tests.balancer.many import needs_products
from tests.balancer.models import assert_close, jacobian

pytestmark = needs_products

LAYERS = {
    "convolution": lambda: nn.Conv2d(4, 6, 3),
    "geometry": lambda: nn.Conv2d(4, 6, (3, 2), (2, 1), (1, 2), (1, 2), groups=2),
    "no bias": lambda: nn.Conv2d(4, 4, 3, padding=1, padding_mode="reflect", bias=False),
    "transposed": lambda: nn.ConvTranspose2d(4, 6, 3, 2, 1, output_padding=1, groups=2),
    "one axis": lambda: nn.Sequential(nn.Flatten(2), nn.Conv1d(4, 2, 3)),
    "unbatched": lambda: nn.Conv3d(3, 2, 2),
    "batch norm": lambda: nn.BatchNorm2d(4, eps=0.1),
    "batch norm, evaluating": lambda: nn.BatchNorm2d(4, eps=0.1).eval(),
    "batch norm, bare": lambda: nn.BatchNorm2d(4, affine=False, track_running_stats=False),
    "instance norm": lambda: nn.InstanceNorm2d(4, affine=True),
    "layer norm": lambda: nn.LayerNorm((5, 5), eps=0.1),
    "layer norm, bare": lambda: nn.LayerNorm(5, elementwise_affine=False),
}
# Which of the layer's inputs have a tangent.
COMPARED = {"all": "", "input": "0.", "weight": ("1.weight", "1.1.weight"), "bias": ("0.b", "1.b")}


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("compared", COMPARED)
def test_a_product_is_that_of_the_jacobian(name, compared, monkeypatch):
    used = []
    for kind, rule in tangents.RULES.items():
        monkeypatch.setitem(tangents.RULES, kind, lambda *a, rule=rule: used.append(1) or rule(*a))
    model = nn.Sequential(nn.Linear(5, 5), LAYERS[name]()).double()
    for tensor in (*model.parameters(), *model.buffers()):
        if tensor.is_floating_point():
            nn.init.uniform_(tensor, 0.2, 1.0)
    params = [p for key, p in model.named_parameters() if key.startswith(COMPARED[compared])]
    params = params or [model[0].weight]
    inputs = torch.randn(3, 4, 5, 5, dtype=torch.float64)
    outputs = model(inputs) if compared != "all" else checkpoint(model, inputs, use_reentrant=False)
    losses = list((outputs.flatten() @ torch.randn(outputs.numel(), 6).double()).sin())
    J, buffers = jacobian(losses, params), [buffer.clone() for buffer in model.buffers()]
    graph, seeds = (
        Graph(dict(enumerate(losses)), params, None, False),
        torch.rand(6, dtype=torch.float64),
    )
    products = Products(graph, Traits(graph, inputs.device), range(6), seeds, params)
    expected = J @ (J.T @ seeds)
    assert_close(products.jvp(products.row, seeds.sum()), expected, 1e-12 * expected.norm())
    assert used
    assert compared == "all" or all(map(torch.equal, buffers, model.buffers()))
