"""`project`, and its derivative."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from alx import _wrappers
from alx._trees import PyTree
from alx.projection import norms, sqp
from alx.projection.linear_algebra import Vector, where
from alx.projection.problem import ConstraintFn, Mask, Problem, movable_of_kind, problem_at, solving, trace

Saved = tuple[sqp.Found, list[Array]]  # The answer and the constraints' constants.


class Outcome(NamedTuple):
    """How `project` fared. It has no derivative.

    Attributes:
        residual: The worst violation at the point, in the constraint's own units.
        converged: Whether the point was checked to meet the constraints, and to be a strict local minimum of the
            distance. It is False for constraints that contradict each other, and at most kinks other than a norm's.
    """

    residual: Array
    converged: Array


def project(
    x: PyTree,
    equality: ConstraintFn | None = None,
    *,
    inequality: ConstraintFn | None = None,
    constraint_args: tuple[PyTree, ...] = (),
    mask: Mask = None,
) -> tuple[PyTree, Outcome]:
    """The nearest point to `x` that meets the constraints, and an `Outcome`. Locally, if they are not convex.

    It runs under `jit` and `vmap`. In reverse mode it is differentiable in `x`, in `constraint_args` and in whatever
    the constraints close over, by the implicit function theorem. A derivative that cannot be computed is NaN. If
    the constraints cannot all be met, the point is finite and about the least far from them.

    Args:
        x: A pytree of arrays. The point has its structure and its floating-point dtypes; integers become floats.
        equality: `equality(x, *constraint_args)` returns a pytree of arrays to hold at 0. It is evaluated in
            float32 or wider, at full matrix precision.
        inequality: Likewise, to hold at or below 0.
        constraint_args: The constraints' other arguments.
        mask: Which leaves may move, as in `projected`.

    Example:
        >>> point, outcome = alx.project(jnp.array([3.0, 4.0]), lambda w: w @ w - 1)
        >>> print(f"{point[0]:.4f} {point[1]:.4f} {outcome.converged}")
        0.6000 0.8000 True
    """
    args = _wrappers.constraint_args(x, {"constraint_args": constraint_args})
    with jax.default_matmul_precision("highest"):
        problem = problem_at(x, movable_of_kind(mask, x, jnp.number), equality, inequality, args, None)
        program = trace(problem.evaluate, problem.point)
        affine = problem.is_affine()

    def given(start: Vector, constants: list[Array]) -> Problem:
        return dataclasses.replace(problem, point=start, evaluate=functools.partial(program.run, constants))

    def forward(start: Vector, constants: list[Array]) -> tuple[tuple[Vector, Outcome], Saved]:
        with solving((start, constants)):
            found = (sqp.nearest_on_affine if affine else sqp.nearest_on_curved)(given(start, constants))
            residual = _worst_violation(given(found.point, constants))
        return (found.point, Outcome(residual, found.converged)), (found, constants)

    def backward(saved: Saved, cotangents: tuple[Vector, Outcome]) -> tuple[Vector, list[Array]]:
        found, constants = saved
        with solving((saved, cotangents)):
            there = norms.smoothed(given(found.point, constants), found.point, found.reach).differentiable()

            def conditions(constants: list[Array]) -> tuple[Vector, Vector]:
                varied = norms.smoothed(given(found.point, constants), found.point, found.reach)
                return sqp.normal_force(varied, found.multipliers, there.point), varied.evaluate(there.point)

            along, across = sqp.adjoint(there, found, cotangents[0], affine)
            return along, jax.vjp(conditions, constants)[1]((-along, -across))[0]

    solve = jax.custom_vjp(lambda start, constants: forward(start, constants)[0])
    solve.defvjp(forward, backward)
    point, outcome = solve(problem.point, list(program.jaxpr.consts))
    return problem.put(x, point), jax.lax.stop_gradient(outcome)


def _worst_violation(problem: Problem) -> Array:
    residuals = problem.evaluate(problem.moved(problem.point.zeros()))
    return abs(where((residuals < 0) & Vector(problem.is_inequality), 0, residuals)).max()
