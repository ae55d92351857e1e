"""The linear projections of a step: of the gradient before the optimizer, and of its update after."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from alx._numerics import ratio
from alx.projection.active_set import nearest
from alx.projection.dense import Dense
from alx.projection.linear import FAR, Linearization, Solution
from alx.projection.matrix_free import MatrixFree
from alx.projection.problem import Problem
from alx.projection.vectors import Vector, each, where

MAX_ITERATIONS = 500  # Of one matrix-free solve.
# The share of the room to a boundary that a step leaves. A loss with a logarithm is steep there, and one gradient
# from the very edge would stall Adam for good.
KEPT_ROOM = 0.1


class Aim(NamedTuple):
    """Where a step should end, for each row."""

    held: Vector  # Whether to end at exactly `room` inside the boundary, rather than at least that far.
    room: Vector


def linearize(problem: Problem, max_iterations: int, to_rounding: bool = False) -> Linearization:
    """Dense while factoring the Jacobian is cheap, and matrix-free after that.

    With `to_rounding`, a move is solved for no more finely than the point as a whole is stored. That is too coarse for
    a step that must keep a tiny coordinate above 0.
    """
    rows, columns = problem.residual_types.size, problem.point.size
    rank = min(rows, columns)
    if (rows <= 8 and rows * columns <= 2**28) or rows == 1 or (rank <= 64 and rows * columns * rank <= 2**26):
        return Dense(problem)
    if rows > max(2**26, 4 * columns):
        gibibytes = 16 * rows * problem.point.dtype.itemsize / 2**30
        raise ValueError(
            f"{rows:,} constraints on {columns:,} parameters are too many to project onto: the solve would "
            f"take about {gibibytes:,.0f} GiB. Return fewer residuals, or hold them with multipliers."
        )
    return MatrixFree(problem, max_iterations, to_rounding)


def distances(linear: Linearization, residuals: Vector) -> Vector:
    """Each residual over the length of its normal: about how far that boundary is."""
    return each(jnp.clip, linear.rows(residuals) * linear.inverse_norms, -FAR, FAR)


def slack(linear: Linearization) -> Vector:
    """How far inside each inequality the point is; 0 for a broken one and for an equality."""
    distance = distances(linear, linear.residuals)
    return where((distance < 0) & linear.is_inequality, -distance, 0)


def blocking(linear: Linearization, gradient: Vector, reach: Array | float) -> tuple[Solution, Vector | None]:
    """The change that leaves of −gradient what the constraints allow, and the rows that block it.

    An inequality can block if it is broken, or if its boundary is within `reach`.
    """
    offset = where(slack(linear) > reach, -FAR, linear.inverse_norms.zeros())
    return nearest(linear, -linear.coordinates(gradient), offset)


def margin(linear: Linearization, size: Array) -> Array:
    """How far inside an inequality a step aims: its own error, so that x ≥ 0 does not end at −1e-9."""
    return max(32 * float(jnp.finfo(size.dtype).eps), linear.precision) * size


def effective_rate(force: Vector, response: Vector) -> Array:
    """The optimizer's step per unit of `force`: a harmonic mean over coordinates, which errs on the low side."""
    slowness = each(ratio, abs(force), abs(response))
    weight = where(slowness > 0, each(jnp.square, force * ratio(1, abs(force).max())), 0)
    return ratio(weight.sum(), weight.dot(slowness))


def allowing(
    linear: Linearization, step: Vector, held: Vector | None, least_room: Array
) -> tuple[Vector, Aim | None, Array]:
    """The least change to `step` after which, to first order, it adds to no violation and stops short of boundaries."""
    room = where(linear.is_inequality, each(jnp.maximum, slack(linear) * KEPT_ROOM, least_room), 0)
    solution, working = nearest(linear, linear.coordinates(step), room - slack(linear), held=held)
    return solution.change, None if working is None else Aim(working, room), solution.converged
