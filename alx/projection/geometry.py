"""The linear projections of a step: of the gradient before the optimizer, and of its update after."""

import jax.numpy as jnp
from jax import Array

from alx._numerics import ratio
from alx.projection.active_set import has_inequalities, nearest
from alx.projection.dense import Dense
from alx.projection.linear import FAR, Linearization
from alx.projection.matrix_free import MatrixFree
from alx.projection.problem import Problem
from alx.projection.vectors import Vector, each, where

MAX_ITERATIONS = 500  # Of one matrix-free solve.


def linearize(problem: Problem, max_iterations: int) -> Linearization:
    """Dense while factoring the Jacobian is cheap, and matrix-free after that."""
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
    return MatrixFree(problem, max_iterations)


def distances(linear: Linearization, residuals: Vector) -> Vector:
    """Each residual over the length of its normal: about how far that boundary is."""
    return each(jnp.clip, linear.rows(residuals) * linear.inverse_norms, -FAR, FAR)


def slack(linear: Linearization) -> Vector:
    """How far inside each inequality the point is; 0 for a broken one and for an equality."""
    distance = distances(linear, linear.residuals)
    return where((distance < 0) & linear.is_inequality, -distance, 0)


def blocked_descent(linear: Linearization, gradient: Vector, reach: Array) -> tuple[Vector, Array]:
    """The part of −gradient that the constraints block, and whether the solves converged.

    An inequality blocks if it is broken, or if a step of length `reach` down the gradient would end on it.
    """
    descent, zero = linear.coordinates(-gradient), linear.inverse_norms.zeros()
    working, converged = None, jnp.array(True)
    if has_inequalities(linear):
        room = slack(linear)
        room = where(room > 0, each(jnp.minimum, room * (gradient.norm() / reach), FAR), 0)
        search, working = nearest(linear, descent, where(room > 0, -room, 0))
        converged = search.converged
    solution = linear.solve(working, descent, zero, 0.0)
    return linear.step(-solution.change), converged & solution.converged


def margin(step: Vector) -> Array:
    """How far inside an inequality a step aims: its own rounding error, so that x ≥ 0 does not end at −1e-9."""
    return 32 * float(jnp.finfo(step.dtype).eps) * abs(step).max()


def effective_rate(force: Vector, response: Vector) -> Array:
    """The optimizer's step per unit of `force`: a harmonic mean over coordinates, which errs on the low side."""
    slowness = each(ratio, abs(force), abs(response))
    weight = where(slowness > 0, each(jnp.square, force * ratio(1, abs(force).max())), 0)
    return ratio(weight.sum(), weight.dot(slowness))


def allowed_step(linear: Linearization, step: Vector) -> tuple[Vector, Array]:
    """The nearest step that, to first order, adds to no violation and crosses no boundary."""
    offset = where(linear.is_inequality, -slack(linear) + margin(step), 0)
    solution, _ = nearest(linear, linear.coordinates(step), offset)
    return step + linear.step(solution.change), solution.converged
