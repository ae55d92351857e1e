"""The Hessian H = I + Σ λᵢ∇²cᵢ of ½‖p − x‖² + λ·c(p), along the constraints that bind."""

from typing import NamedTuple

import jax
from jax import Array

from alx._numerics import ratio
from alx.projection.geometry import MAX_ITERATIONS
from alx.projection.linear import Linearization
from alx.projection.matrix_free import conjugate_residuals
from alx.projection.problem import Problem
from alx.projection.vectors import Vector


class Newton(NamedTuple):
    step: Vector  # The tangent s for which Hs has the given tangent part.
    stiffness: Array  # The size of H along that part.
    soft: Vector  # A tangent along which H is not positive, or zero if none was met.
    converged: Array


class Curvature:
    """It needs reverse mode only. `multipliers` has the layout of the residuals, and None for `working` is all rows."""

    def __init__(self, problem: Problem, linear: Linearization, working: Vector | None, multipliers: Vector) -> None:
        self.linear, self.working = linear, working
        _, self._second_derivative = jax.vjp(lambda point: force(problem, multipliers, point), problem.point)

    def bend(self, vector: Vector) -> Vector:
        """(H − I)·vector."""
        return self._second_derivative(vector)[0]

    def resolve(self, vector: Vector) -> tuple[Vector, Vector]:
        """The tangent part of `vector`, and the weights of the unit rows that make up the rest."""
        linear = self.linear
        solution = linear.solve(self.working, linear.coordinates(vector), linear.inverse_norms.zeros(), 0.0)
        return vector + linear.step(solution.change), solution.multipliers

    def newton(self, tangent: Vector) -> Newton:
        size = abs(tangent).max()
        unit = tangent * ratio(1, size)
        stiffness = abs(1 + ratio(unit.dot(self.bend(unit)), unit.dot(unit)))
        softness = ratio(1, stiffness)

        def scaled_hessian(vector: Vector) -> Vector:
            # Written so that what is projected is 0 for flat constraints, and about 0 for a sphere.
            return vector + self.resolve(self.bend(vector) + vector * (1 - stiffness))[0] * softness

        found = conjugate_residuals(scaled_hessian, unit, None, MAX_ITERATIONS)
        soft = found.residual * found.stalled.astype(size.dtype)
        return Newton(found.solution * (size * softness), stiffness, soft, found.converged)


def force(problem: Problem, multipliers: Vector, point: Vector) -> Vector:
    """Jᵀλ at `point`."""
    return jax.vjp(problem.evaluate, point)[1](multipliers)[0]
