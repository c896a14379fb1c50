"""The quick solver of the QP on the simplex: pivots in float32, then refinement in float64.

It minimises x·Hx/2 + c·x for H = α·diag(u)·G·diag(u) + ridge·I, in three stages:

1. Guess the free coordinates from H's diagonal.
2. Find the true ones by block principal pivoting. A tableau holds the inverse of their block of H,
   and a coordinate enters or leaves by one rank-one update, so nothing is eliminated twice.
3. Refine the point with float64 residuals, until the optimality conditions hold to rounding.

The last test uses nothing from the tableau, so float32 can cost time but never accuracy. A problem
that fails it is singular, ill-conditioned, degenerate or not finite, and goes to `active_set.py`.

The tableau is that of the sweep operator, for H scaled to a diagonal in [1, 4). With F the free
coordinates, its block FF is 2I − inverse. That 2I lets one formula sweep in both directions.
"""

import triton
import triton.language as tl

from . import matrix
from .active_set import any_of

_ROUNDING = tl.constexpr(2.0**-50)  # 4 ε, relative to the terms that a value was summed from
_LEAST_PIVOT = tl.constexpr(2.0**-17)  # below this, float32 leaves too few digits to refine with
_ROUNDS = tl.constexpr(12)  # block pivoting can cycle, and usually ends within 5
_REFINEMENTS = tl.constexpr(8)

# What can be wrong with a coordinate, from the least grave. Only an inexact point can improve.
_WRONG_SIGN = tl.constexpr(1)
_INEXACT = tl.constexpr(2)
_NOT_FINITE = tl.constexpr(3)


@triton.jit
def try_simplex(gram, tasks, alpha, units, ridge, linear, SYMMETRIC: tl.constexpr):
    """Returns a point, and whether it is the minimiser. `gram` is G's address."""
    P: tl.constexpr = linear.shape[0]
    index = tl.arange(0, P)
    valid = index < tasks
    entries = matrix.load(gram, tasks, P, SYMMETRIC)
    squares = tl.load(gram + index * (tasks + 1), valid, other=0)
    diagonal = alpha * (squares * units * units) + ridge

    # Powers of two scale without rounding or division. With x = normal × y, the constraint is
    # normal·y = 1 and the shortest row's entry of `normal` is 1.
    exponents = ((diagonal.to(tl.int64, bitcast=True) >> 52).to(tl.int32) - 1023) >> 1
    least = tl.min(tl.where(valid, exponents, 1023), 0)
    exponents = tl.where(valid, exponents, least)
    factors, slope_factors = _power_of_two(-exponents), _power_of_two(-exponents - least)
    normal = tl.where(valid, _power_of_two(least - exponents), 0).to(tl.float32)
    pivots = tl.where(valid, diagonal * factors * factors, 1).to(tl.float32)
    slopes = (linear * slope_factors).to(tl.float32)
    tableau = matrix.scaled(entries, alpha * units * factors, units * factors, pivots)
    norms = tl.sqrt_rn(pivots).to(tl.float64) * _power_of_two(exponents)

    guess = _guess(pivots, normal, slopes, valid)
    tableau, support, response, start, height, stiffness, hopeful = _pivot(
        tableau, normal, slopes, guess
    )
    free = _mask(support, P)
    point = normal.to(tl.float64) * start.to(tl.float64)
    level_factor = _power_of_two(2 * least)
    level = height.to(tl.float64) * level_factor

    steps = tl.zeros((), tl.int32)
    refining = hopeful & (steps == 0)
    solved = steps < 0
    while refining:
        gradient = alpha * (units * matrix.times(entries, units * point)) + ridge * point + linear
        residual = gradient - level
        total, extent = _sums(point, norms * point)
        noise = (norms * extent + tl.abs(linear) + tl.abs(level)) * _ROUNDING
        inexact = (tl.abs(residual) > noise) | (tl.abs(1 - total) > _ROUNDING)
        wrong_sign = (point < 0) | (residual < -noise)
        faults = tl.where(free & inexact, _INEXACT, tl.where(wrong_sign, _WRONG_SIGN, 0))
        faults = tl.where(0 * (residual + noise) == 0, faults, _NOT_FINITE)
        worst = tl.max(tl.where(valid, faults, 0), 0)
        steps += 1
        solved = worst == 0
        refining = (worst == _INEXACT) & (steps < _REFINEMENTS)
        if refining:
            errors = (residual * slope_factors).to(tl.float32)
            step = tl.where(free, -_swept(tableau, free, errors), 0)
            rise = ((1 - total).to(tl.float32) - tl.sum(normal * step, 0)) * stiffness
            point += normal.to(tl.float64) * (step + rise * response).to(tl.float64)
            level += rise.to(tl.float64) * level_factor
        else:
            point = point / total
    return point, solved


@triton.jit
def _guess(pivots, normal, slopes, valid):
    """The free coordinates if H were diagonal, by Michelot's projection onto the simplex."""
    response = tl.div_rn(normal, pivots)
    free = valid
    shrinking = tl.zeros((), tl.int32) == 0
    while shrinking:
        moving = tl.where(free, response, 0)
        pull, compliance = _sums(tl.where(free, moving * slopes, 0), moving * normal)
        kept = free & (slopes * compliance <= (1 + pull) * normal)
        shrinking = any_of(free & ~kept)
        free = kept
    return free


@triton.jit
def _pivot(tableau, normal, slopes, guess):
    """Swaps every coordinate that has the wrong sign, until none has.

    Returns the tableau, the free coordinates, how they move with the constraint's multiplier,
    their values, that multiplier, how it moves with the constraint's value, and whether it ended.
    """
    P: tl.constexpr = normal.shape[0]
    index = tl.arange(0, P)
    response, values = tl.zeros((P,), tl.float32), tl.zeros((P,), tl.float32)
    height, stiffness = tl.zeros((), tl.float32), tl.zeros((), tl.float32)
    support, swaps = tl.zeros((), tl.int64), _bits(guess)
    rounds = tl.zeros((), tl.int32)
    while (swaps != 0) & (rounds < _ROUNDS):
        while swaps != 0:
            lowest = swaps & -swaps
            place = ((lowest.to(tl.float32).to(tl.int32, bitcast=True) >> 23) & 255) - 127
            row = matrix.row_of(tableau, place, P)
            pivot = matrix.entry(row, place)
            # Without curvature, the optimality conditions could hold at a saddle.
            curvature = tl.where(pivot > _LEAST_PIVOT, pivot, float("nan"))
            pivot = tl.where((support & lowest) != 0, pivot - 2, curvature)
            row -= (index == place).to(tl.float32)
            tableau = matrix.plus_outer(tableau, row, row * tl.div_rn(-1.0, pivot))
            support ^= lowest
            swaps ^= lowest
        free = _mask(support, P)
        response, drift = _swept(tableau, free, normal), _swept(tableau, free, slopes)
        pull, compliance = _sums(
            tl.where(free, normal * drift, 0), tl.where(free, normal * response, 0)
        )
        stiffness = tl.div_rn(1.0, compliance)
        height = (1 + pull) * stiffness
        # A free coordinate's value, or the negative of a fixed one's multiplier.
        values = height * response - drift
        swaps = _bits(tl.where(free, values < 0, (values > 0) & (normal > 0)))
        rounds += 1
    free = _mask(support, P)
    response, values = tl.where(free, response, 0), tl.where(free, values, 0)
    return tableau, support, response, values, height, stiffness, (swaps == 0) & (support != 0)


@triton.jit
def _swept(tableau, free, vector):
    """On the free coordinates, inverse × vector. On the others, what that leaves of `vector`."""
    return tl.where(free, 2 * vector, vector) - matrix.times(tableau, tl.where(free, vector, 0))


@triton.jit
def _sums(first, second):
    """Two sums for the barriers of one."""
    return tl.reduce((first, second), 0, _add_both)


@triton.jit
def _add_both(first, second, other_first, other_second):
    return first + other_first, second + other_second


@triton.jit
def _bits(mask):
    """A set of coordinates as one integer, which every thread can go through by itself."""
    return tl.sum(mask.to(tl.int64) << tl.arange(0, mask.shape[0]).to(tl.int64), 0)


@triton.jit
def _mask(bits, P: tl.constexpr):
    return ((bits >> tl.arange(0, P).to(tl.int64)) & 1) != 0


@triton.jit
def _power_of_two(exponents):
    return ((exponents + 1023).to(tl.int64) << 52).to(tl.float64, bitcast=True)
