"""The kernels of AutoRobGrad's rule for aim="all", step by step as in `reference/_auto.py`.

`auto_gram_kernel` is the fused launch: the program that completes G updates the averages and
solves the QP. It is a kernel of its own so that RobGrad's keeps its registers and arguments.
"""

import triton
import triton.language as tl

from ...reference import _auto as rule
from .active_set import diagonal_of, minimize
from .launch import kernel
from .solve import program_gram, store_gram
from .tree import sum_over_programs
from .values import all_finite, load_gram, read

_DECAY = tl.constexpr(rule.DECAY)
_SPIKE = tl.constexpr(rule.SPIKE)
_LEAST_REMAINING = tl.constexpr(rule.LEAST_REMAINING)
_AVERAGE_FLOOR = tl.constexpr(rule.AVERAGE_FLOOR)
_PEAK_FLOOR = tl.constexpr(rule.PEAK_FLOOR)
_DEMAND_POWER = tl.constexpr(rule.DEMAND_POWER)
_MOMENTUM = tl.constexpr(rule.MOMENTUM)
_BETA = tl.constexpr(rule.BETA)
_RIDGE = tl.constexpr(rule.RIDGE)
_LEAST_RIDGE = tl.constexpr(rule.LEAST_RIDGE)
_LENGTH_RATE = tl.constexpr(rule.LENGTH_RATE)


@kernel
def auto_gram_kernel(
    table,
    tickets,
    partials,
    earlier,
    gram,
    resumes: tl.int32,
    blocks: tl.int32,
    tasks: tl.int32,
    span: tl.int64,
    address: tl.int64,
    row_bytes: tl.int64,
    stride: tl.int64,
    size: tl.int64,
    dense_layout: tl.int32,
    weights,
    new_averages,
    new_length,
    averages,
    length,
    losses: tl.int64,
    losses_form: tl.int64,
    priority: tl.int64,
    priority_form: tl.int64,
    scale: tl.int64,
    scale_form: tl.int64,
    DTYPE: tl.constexpr,
    P: tl.constexpr,
    WIDTH: tl.constexpr,
    NARROW: tl.constexpr,
    DOTS: tl.constexpr,
):
    dense = address, row_bytes.to(tl.int64), stride, size, dense_layout
    total = program_gram(table, blocks, tasks, span, dense, DTYPE, P, WIDTH, NARROW, DOTS)
    total, holder = sum_over_programs(total, partials, tickets, tasks)
    if holder:
        matrix = store_gram(total, earlier, resumes, gram, tasks)
        operands = losses, losses_form, priority, priority_form, scale, scale_form
        _solve_auto(matrix, tasks, weights, new_averages, new_length, averages, length, operands)


@kernel
def auto_kernel(
    gram,
    tasks: tl.int32,
    weights,
    new_averages,
    new_length,
    averages,
    length,
    losses: tl.int64,
    losses_form: tl.int64,
    priority: tl.int64,
    priority_form: tl.int64,
    scale: tl.int64,
    scale_form: tl.int64,
    P: tl.constexpr,
):
    matrix = load_gram(gram, tasks, P)
    operands = losses, losses_form, priority, priority_form, scale, scale_form
    _solve_auto(matrix, tasks, weights, new_averages, new_length, averages, length, operands)


@triton.jit
def _solve_auto(gram, tasks, weights, new_averages, new_length, averages, length, operands):
    losses_at, losses_form, priority_at, priority_form, scale_at, scale_form = operands
    index = tl.arange(0, gram.shape[0])
    valid = index < tasks
    # `tl.maximum` would round a bare constant to float32.
    one, count = tl.full((), 1, tl.float64), tasks.to(tl.float64)
    losses = tl.abs(read(losses_at, losses_form, index, valid, one))
    priority = tl.where(valid, read(priority_at, priority_form, index, valid, one), 0)
    gradient_scale = read(scale_at, scale_form, 0, tasks > 0, one)
    gram = gram / (gradient_scale * gradient_scale)
    squares = diagonal_of(gram)
    norms = tl.sqrt(squares)

    old, new = averages + index, new_averages + index
    mean_norms, peak_norms = _track(norms, old + tasks, new + tasks, tasks, valid)
    mean_losses, peak_losses = _track(losses, old + 3 * tasks, new + 3 * tasks, tasks, valid)
    remaining = tl.where(peak_losses > 0, mean_losses / peak_losses, 1)
    remaining = tl.maximum(remaining, one * _LEAST_REMAINING)
    floors = tl.maximum(mean_norms * _AVERAGE_FLOOR, peak_norms * _PEAK_FLOOR * remaining)
    scales = tl.maximum(norms, floors)
    inverse_scales = tl.where(scales > 0, 1 / scales, 0)
    scaled_gram = gram * inverse_scales[:, None] * inverse_scales[None, :]

    steps = tl.load(length + 1) + 1
    plain_length = tl.sqrt(tl.sum(tl.sum(gram, 1) + squares * _RIDGE, 0)) / count
    mean_length = tl.load(length)
    capped = tl.minimum(plain_length, mean_length * _SPIKE)
    plain_length = tl.where(mean_length > 0, capped, plain_length)
    mean_length += tl.maximum(1 / steps, one * _LENGTH_RATE) * (plain_length - mean_length)
    tl.store(new_length, mean_length)
    tl.store(new_length + 1, steps)

    finite = all_finite(gram, losses + norms)
    previous = tl.load(old, valid, other=0)
    shares = _solve_shares(scaled_gram, remaining, priority, previous, count, valid, finite)
    stretch = mean_length * tl.sum(priority, 0) / count / _direction_length(scaled_gram, shares)
    stretched = stretch * shares * inverse_scales
    tl.store(new, count * shares, valid)
    tl.store(weights + index, tl.where(finite & (scales == 0), 1 / count, stretched), valid)


@triton.jit
def _track(values, old, new, tasks, valid):
    """Updates a row of moving averages, and the row of their peaks that follows it."""
    means, peaks = tl.load(old, valid, other=0), tl.load(old + tasks, valid, other=0)
    capped = tl.minimum(values, peaks * _SPIKE)
    means = tl.where(peaks > 0, means * _DECAY + capped * (1 - _DECAY), values)
    peaks = tl.maximum(peaks, means)
    tl.store(new, means, valid)
    tl.store(new + tasks, peaks, valid)
    return means, peaks


@triton.jit
def _solve_shares(scaled_gram, remaining, priority, previous, count, valid, finite):
    index = tl.arange(0, scaled_gram.shape[0])
    anchor = previous * _MOMENTUM + priority * (1 - _MOMENTUM) / (tl.sum(priority, 0) / count)
    anchor /= tl.sum(anchor, 0)
    demands = priority * tl.exp(tl.log(remaining) * _DEMAND_POWER)
    demands *= _quadratic_form(scaled_gram, anchor) / tl.sum(anchor * demands, 0)

    identity = ((index[:, None] == index[None, :]) & valid[:, None]).to(tl.float64)
    hessian = scaled_gram + 2 * identity * _BETA
    linear = tl.where(valid, -demands - 2 * anchor * _BETA, 0)
    shares = tl.full(index.shape, float("nan"), tl.float64)
    if finite & all_finite(hessian, linear):
        shares = minimize(hessian, linear, 0.0, anchor, valid, True)[0]
    return shares


@triton.jit
def _direction_length(scaled_gram, shares):
    squares = diagonal_of(scaled_gram)
    longest, least = tl.max(squares, 0), tl.full((), _LEAST_RIDGE, tl.float64)
    ridges = tl.maximum(tl.where(longest > 0, squares / longest, 1), least) * _RIDGE
    return tl.sqrt(_quadratic_form(scaled_gram, shares) + tl.sum(ridges * shares * shares, 0))


@triton.jit
def _quadratic_form(matrix, vector):
    return tl.sum(tl.sum(matrix * vector[None, :], 1) * vector, 0)
