"""One Gauss-Newton step, for callers that run a loop of their own."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from alx._trees import PyTree
from alx.projection.active_set import nearest
from alx.projection.geometry import MAX_ITERATIONS, distances, linearize
from alx.projection.problem import ConstraintFn, freeze, movable_of_kind, problem_at
from alx.projection.pull_back import distance


class LeastStep(NamedTuple):
    update: PyTree  # For `optax.apply_updates`. Zero where masked, and everywhere unless `finite`.
    distance: Array  # About how far the parameters are from the constraints.
    conflict: Array  # The part of that distance which the step leaves, to first order.
    finite: Array
    converged: Array


def least_step(
    params: PyTree,
    equality: ConstraintFn | None = None,
    inequality: ConstraintFn | None = None,
    args: tuple[Any, ...] = (),
    *,
    mask: Any = None,
    damping: Array | float = 0.0,
    toward: PyTree = None,
) -> LeastStep:
    """The shortest step d with c + Jd = 0 for the equalities and c + Jd ≤ 0 for the inequalities.

    With `toward`, it is the step that ends nearest to those parameters. `damping` is Levenberg and Marquardt's,
    for rows of unit length. Rows that contradict each other leave the least sum of squared distances.
    """
    movable = movable_of_kind(mask, params, jnp.inexact)
    with jax.default_matmul_precision("highest"):
        problem = problem_at(params, movable, equality, inequality, args, None)
        linear = linearize(problem, MAX_ITERATIONS)
        back = None if toward is None else problem.take(toward) - problem.point
        target = None if back is None else linear.coordinates(back)
        solution, _ = nearest(linear, target, distances(linear, linear.residuals), damping)
        step = linear.step(solution.change) if back is None else linear.step(solution.change) + back
    step = jax.tree.map(lambda part: jnp.where(linear.finite, part, 0), step)
    update = problem.put(optax.tree.zeros_like(freeze(params, movable)), step)
    away = distance(linear, linear.residuals)
    return LeastStep(update, away, solution.residual.norm(), linear.finite, solution.converged)
