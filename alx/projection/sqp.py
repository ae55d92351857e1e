"""The nearest point that meets the constraints, by sequential quadratic programming.

Each round finds the rows that bind with one number standing for the Hessian, turns that step into Newton's along
those rows, and lands it as `projected` does. For flat constraints the first round is the answer, and the second
confirms it.
"""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from alx._numerics import ratio
from alx._trees import all_finite, select
from alx.projection.active_set import nearest
from alx.projection.gauss_newton import Retraction, Target, distance, evaluation_error, retract, unmet_parts
from alx.projection.linear_algebra import MAX_ITERATIONS, Vector, conjugate_residuals, each, where
from alx.projection.linearization import Linearization, distances, linearize
from alx.projection.problem import Problem

MAX_OUTER_ITERATIONS = 200
PATIENCE = 4  # Rounds with no progress before it gives up. Every other one leaves out Newton's turn.
STRIDE = 0.3  # What Newton's turn may add, as a share of the distance from x. Longer ones jump to other minima.
SETTLED = 16  # A Newton step within this many roundings of the point is the last.


class Found(NamedTuple):
    point: Vector
    multipliers: Vector  # λ, in the layout of the residuals.
    binding: Vector  # Likewise.
    converged: Array


class OuterIterate(NamedTuple):
    found: Found
    stiffness: Array
    least_slope: Array
    waited: Array
    number: Array
    done: Array


class Proposal(NamedTuple):
    step: Vector
    working: Vector | None
    weights: Vector  # The multipliers of the unit rows, after the step.
    slope: Array  # What is left of the conditions for a nearest point, as a length.
    stiffness: Array
    solved: Array  # Whether the linear solves converged.
    is_newton: Array


def nearest_point(problem: Problem) -> Found:
    start = problem.point
    problem = dataclasses.replace(problem, storage=[start.dtype] * len(start.parts))

    def advance(last: OuterIterate) -> OuterIterate:
        here = dataclasses.replace(problem, point=last.found.point)
        linear, back, resolution = (
            linearize(here, MAX_ITERATIONS, to_rounding=True),
            start - here.point,
            here.resolution(),
        )
        travelled, away = back.norm(), distance(linear, linear.residuals)
        step, working, weights, slope, stiffness, solved, is_newton = _propose(here, linear, back, last)
        error = linear.precision * (travelled + weights.norm())  # Of a solve. Nearly dependent rows have great weights.
        step = where(step.norm() * stiffness > error, step, 0)
        price = 2 * (weights.norm() + travelled + away)

        def move(landing: Retraction) -> Vector:
            return here.moved(landing.taken(linear, step)) - here.point

        def gain(landing: Retraction) -> Array:
            """The fall in ½‖p − x‖² + price·distance, which is least at the answer."""
            nearer = move(landing).dot(back - move(landing) * 0.5)
            return nearer + price * (away - distance(linear, landing.residuals))

        def accept(landing: Retraction) -> Array:
            """A correction that more than undoes the step has crossed to the far side of the constraint."""
            return (gain(landing) >= -price * resolution) & (move(landing).dot(step) >= -resolution * length)

        length, aim = step.norm(), None if working is None else Target(working, weights.zeros())
        landing = retract(here, linear, step, linear.origin, length, aim, accept)
        point, gained = here.moved(landing.taken(linear, step)), gain(landing) > price * resolution
        old = last.found.multipliers
        multipliers = old + (linear.split(weights * linear.inverse_norms) - old) * landing.share
        binding = linear.split(where(True if working is None else working, linear.inverse_norms, 0) > 0)

        level = (slope <= error) | is_newton & (length <= SETTLED * resolution)
        allowance = functools.partial(evaluation_error, point)
        unmet = unmet_parts(linear, landing.residuals, landing.rounding, allowance)
        # Between curved constraints that do not meet, λ grows until the distance from x is lost in its rounding.
        bounded = weights.norm() * float(jnp.finfo(start.dtype).eps) <= travelled + away
        sound = linear.finite & bounded & all_finite((point, multipliers, stiffness))
        converged = level & ~gained & ~unmet.any() & solved & sound
        found = select(sound, Found(point, where(binding, multipliers, 0), binding, converged), last.found)
        waited = jnp.where(gained | (slope < last.least_slope / 2), 0, last.waited + 1)
        least_slope = jnp.where(gained, jnp.inf, jnp.minimum(slope, last.least_slope))
        done = converged | ~sound | (waited >= PATIENCE) | (last.number >= MAX_OUTER_ITERATIONS)
        return OuterIterate(found, stiffness, least_slope, waited, last.number + 1, done)

    rows = problem.evaluate(start).zeros()
    zero = rows.sum()
    count = zero.astype(jnp.int32)
    first = OuterIterate(Found(start, rows, rows > 0, zero > 0), zero + 1, zero + jnp.inf, count, count, zero > 0)
    return lax.while_loop(lambda last: ~last.done, advance, first).found


def _propose(problem: Problem, linear: Linearization, back: Vector, last: OuterIterate) -> Proposal:
    travelled, stiffness, zero = back.norm(), last.stiffness, linear.inverse_norms.zeros()
    # Without this trace of asymmetry, a start on an axis of symmetry could end at a farthest point.
    target = (back + _scatter(back) * (4 * float(jnp.finfo(back.dtype).eps) * travelled)) / stiffness
    guess = each(ratio, linear.rows(last.found.multipliers), linear.inverse_norms * stiffness)
    solution, working = nearest(linear, linear.coordinates(target), distances(linear, linear.residuals), guess=guess)
    plain = target + linear.step(solution.change)
    # The solution's own multipliers grow without bound where rows conflict.
    weights = linear.solve(working, -solution.change, zero, 0.0, solution.multipliers).multipliers * stiffness

    curvature = Curvature(problem, linear, working, last.found.multipliers)
    tangent, more_weights = curvature.resolve(plain * (stiffness - 1) - curvature.bend(plain))
    newton = curvature.newton(curvature.resolve(tangent)[0])
    slope = plain.norm() * stiffness
    longest = jnp.maximum(slope, plain.norm()) + STRIDE * travelled
    downhill = newton.soft * (ratio(longest, newton.soft.norm()) * jnp.sign(newton.soft.dot(tangent)))
    turn, is_turned = newton.step + downhill, last.waited % 2 == 0
    turn = turn * jnp.where(is_turned, jnp.minimum(ratio(longest, turn.norm()), 1), 0)
    weights += more_weights - curvature.resolve(curvature.bend(turn))[1]
    weights = where(True if working is None else working, weights, 0)
    stiffness = jnp.maximum(1 + ratio(plain.dot(curvature.bend(plain)), plain.dot(plain)), 1)
    return Proposal(plain + turn, working, weights, slope, stiffness, solution.converged, is_turned & newton.converged)


def _scatter(point: Vector) -> Vector:
    """A direction of about unit length with no symmetry: an irrational rotation, which costs less than a generator."""
    seeds = Vector([float(i + 1) for i in range(len(point.parts))])
    angles = each(lambda x, seed: seed + 2.4 * jnp.arange(x.size, dtype=x.dtype).reshape(x.shape), point, seeds)
    return each(jnp.sin, angles) * (2 / point.size) ** 0.5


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
