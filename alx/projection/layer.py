"""`project`, and its derivative."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from alx import _wrappers
from alx._trees import PyTree
from alx.projection.linear_algebra import MAX_ITERATIONS, Vector, where
from alx.projection.linearization import linearize
from alx.projection.problem import ConstraintFn, Problem, check_constraints, movable_of_kind, problem_at, solving, trace
from alx.projection.sqp import Curvature, Found, force, nearest_point


class Outcome(NamedTuple):
    """How `project` fared. It has no derivative.

    Attributes:
        residual: The worst violation at the point, in the constraint's own units.
        converged: Whether the point meets the constraints and no nearer one lies beside it, both to within
            rounding. It is False for constraints that contradict each other, and may be at a kink.
    """

    residual: Array
    converged: Array


def project(
    x: PyTree,
    equality: ConstraintFn | None = None,
    *,
    inequality: ConstraintFn | None = None,
    constraint_args: tuple[Any, ...] = (),
    mask: Any = None,
) -> tuple[PyTree, Outcome]:
    """The nearest point to `x` that meets smooth constraints, and an `Outcome`. Locally, if they are not convex.

    It runs under `jit` and `vmap`. In reverse mode it is differentiable in `x`, in `constraint_args` and in whatever
    the constraints close over, by the implicit function theorem. If the constraints cannot all be met, the point
    is finite and about the least far from them.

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
    check_constraints(equality, inequality)
    args = _wrappers.constraint_args(x, {"constraint_args": constraint_args})
    with jax.default_matmul_precision("highest"):
        problem = problem_at(x, movable_of_kind(mask, x, jnp.number), equality, inequality, args, None)
        program = trace(problem.evaluate, problem.point)

    def at(point: Vector, constants: list[Any]) -> Problem:
        return dataclasses.replace(problem, point=point, evaluate=lambda p: program.run(constants, p))

    def forward(start: Vector, constants: list[Any]) -> tuple[tuple[Vector, Outcome], tuple[Found, list[Any]]]:
        with solving((start, constants)):
            found = nearest_point(at(start, constants))
            residual = _worst_violation(at(found.point, constants))
        return (found.point, Outcome(residual, found.converged)), (found, constants)

    def backward(saved: tuple[Found, list[Any]], cotangents: tuple[Vector, Outcome]) -> tuple[Vector, list[Any]]:
        found, constants = saved

        def conditions(constants: list[Any]) -> tuple[Vector, Vector]:
            there = at(found.point, constants)
            return force(there, found.multipliers, found.point), there.evaluate(found.point)

        with solving((saved, cotangents)):
            along, across = _adjoint(at(found.point, constants), found, cotangents[0])
            return along, jax.vjp(conditions, constants)[1]((-along, -across))[0]

    solve = jax.custom_vjp(lambda start, constants: forward(start, constants)[0])
    solve.defvjp(forward, backward)
    point, outcome = solve(problem.point, program.constants)
    return problem.put(x, point), jax.lax.stop_gradient(outcome)


def _worst_violation(problem: Problem) -> Array:
    residuals = problem.evaluate(problem.moved(problem.point.zeros()))
    return abs(where((residuals < 0) & Vector(problem.is_inequality), 0, residuals)).max()


def _adjoint(problem: Problem, found: Found, cotangent: Vector) -> tuple[Vector, Vector]:
    """The a and b with (I + C)a + Jᵀb = cotangent and Ja = 0, on the binding rows, where C = Σ λᵢ∇²cᵢ.

    This is the derivative of p − x + Jᵀλ = 0 and c = 0. Repeated rows share b, as they share λ.
    """
    linear = linearize(problem, MAX_ITERATIONS)
    working = linear.rows(found.binding)
    curvature = Curvature(problem, linear, working, found.multipliers)
    tangent, weights = curvature.resolve(cotangent)
    along = curvature.newton(tangent).step
    weights -= curvature.resolve(curvature.bend(along))[1]
    return along, linear.split(where(working, weights * linear.inverse_norms, 0))
