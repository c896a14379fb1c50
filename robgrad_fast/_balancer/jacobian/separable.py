"""Proves from the graph that each entry of a vector of losses reads its own outputs of one layer.

The proof follows a `stride` down from the vector: element i of a tensor, counted in row-major
order, is read by entry (i // stride) % p alone. An operation that is not listed here ends it.
"""

import math
from typing import Any

from torch.autograd.graph import GradientEdge, Node

_RESHAPES = {"View", "UnsafeView", "ReshapeAlias", "Squeeze", "Unsqueeze"}
_REDUCTIONS = {"Mean", "Sum", "Nansum", "Logsumexp", "Amax", "Amin"}
_ELEMENTWISE = {
    *("Abs", "Add", "Alias", "Clamp", "ClampMax", "ClampMin", "Clone", "Div", "Exp", "Expm1"),
    *("Log", "Log1P", "LogSigmoid", "MaskedFill", "Maximum", "Minimum", "Mul", "Neg", "Pow"),
    *("Reciprocal", "Relu", "Rsub", "Sigmoid", "Softplus", "Sqrt", "Sub", "Tanh", "ToCopy"),
    *("BinaryCrossEntropy", "BinaryCrossEntropyWithLogits", "HuberLoss", "MseLoss"),
    *("SmoothL1Loss", "SoftMarginLoss", "Where"),
}

Shape = tuple[int, ...]


def operation(node: Node | None) -> str | None:
    """As in "Mean", for PyTorch's own nodes. A custom function may have any name."""
    name = type(node).__name__
    return name.rpartition("Backward")[0] if type(node).__module__ == "builtins" else None


def shape_of(edge: GradientEdge) -> Shape:
    output = edge.node._input_metadata[edge.output_nr]
    return (0,) if output.is_nested_tensor else tuple(output.shape)


def find_layer(vector: GradientEdge) -> tuple[list[Node], int] | None:
    """The nodes from `vector` to the matrix product that all its paths end in, which comes last,
    and the stride of that product's output. `vector` has at least two entries."""
    (tasks,) = shape_of(vector)
    strides: dict[Node, int] = {}
    layers: list[Node] = []
    pending = [(vector, 1)]
    while pending:
        edge, stride = pending.pop()
        node, shape = edge.node, shape_of(edge)
        if 0 in shape:
            return None
        if node in strides:
            if strides[node] != stride:
                return None
            continue
        strides[node] = stride
        if operation(node) in ("Addmm", "Mm"):
            if layers or shape[1] % (tasks * stride):
                return None
            layers.append(node)
            continue
        children = [GradientEdge(child, nr) for child, nr in node.next_functions if child]
        if not children:  # a leaf
            return None
        for child in children:
            if not (below := _stride_below(node, shape, shape_of(child), tasks, stride)):
                return None
            pending.append((child, below))
    stride = strides.pop(layers[0])
    return [*strides, layers[0]], stride


def _stride_below(node: Any, output: Shape, below: Shape, tasks: int, stride: int) -> int | None:
    """The stride of an input of `node`, whose shape is `below`."""
    name = operation(node)
    if name in _RESHAPES or (name in _ELEMENTWISE and below == output):
        return stride
    if name == "NllLoss" and below[:-1] == output:
        return stride * below[-1]
    if name in ("LogSoftmax", "Softmax"):
        # Each run of `stride` elements may be mixed, and so may whole rounds of all the tasks.
        axis = signed(node._saved_dim) % len(output)
        within = stride % math.prod(output[axis:]) == 0
        return stride if within or math.prod(output[axis + 1 :]) % (tasks * stride) == 0 else None
    axes = list(range(len(below)))  # the input's axis behind each of the output's
    if name in _REDUCTIONS and getattr(node, "_saved_dim", None):
        reduced = {signed(axis) % len(below) for axis in node._saved_dim}
        axes = axes if node._saved_keepdim else [axis for axis in axes if axis not in reduced]
    elif name == "NllLoss2D":
        del axes[1]
    elif name == "Transpose":
        first, second = signed(node._saved_dim0), signed(node._saved_dim1)
        axes[first], axes[second] = axes[second], axes[first]
    elif name == "Permute":
        axes = [axes[signed(axis)] for axis in node._saved_dims]
    elif name == "T":
        axes.reverse()
    else:
        return None
    for place, axis in enumerate(axes):
        if output[place] == tasks and math.prod(output[place + 1 :]) == stride:
            return math.prod(below[axis + 1 :])
    return None


def signed(axis: int) -> int:
    """Autograd reports a negative axis as an unsigned number."""
    return axis - 2**64 if axis >= 2**63 else axis
