"""The nearest point that meets the constraints, by sequential quadratic programming.

Each round finds the rows that bind with one number standing for the Hessian, turns that step into Newton's along
those rows, and lands it as `projected` does. For flat constraints the first round is the answer, and the second
confirms it.
"""

import dataclasses
import functools
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from alx._numerics import ratio
from alx._trees import all_finite, select
from alx.projection import pull_back, tolerance
from alx.projection.active_set import nearest
from alx.projection.curvature import Curvature
from alx.projection.geometry import MAX_ITERATIONS, Aim, distances, linearize
from alx.projection.linear import Linearization
from alx.projection.problem import Problem
from alx.projection.vectors import Vector, each, where

MAX_ROUNDS = 200
PATIENCE = 4  # Rounds with no progress before it gives up. Every other one leaves out Newton's turn.
STRIDE = 0.3  # What Newton's turn may add, as a share of the distance from x. Longer ones jump to other minima.
SETTLED = 16  # A Newton step within this many roundings of the point is the last.


class Found(NamedTuple):
    point: Vector
    multipliers: Vector  # λ, in the layout of the residuals.
    binding: Vector  # Likewise.
    converged: Array


class Round(NamedTuple):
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

    def advance(last: Round) -> Round:
        here = dataclasses.replace(problem, point=last.found.point)
        linear, back, blur = linearize(here, MAX_ITERATIONS, to_rounding=True), start - here.point, here.blur()
        travelled, away = back.norm(), pull_back.distance(linear, linear.residuals)
        step, working, weights, slope, stiffness, solved, is_newton = _propose(here, linear, back, last)
        error = linear.precision * (travelled + weights.norm())  # Of a solve. Nearly dependent rows have great weights.
        step = where(step.norm() * stiffness > error, step, 0)
        price = 2 * (weights.norm() + travelled + away)

        def move(landing: pull_back.Landing) -> Vector:
            return here.landing(landing.taken(linear, step)) - here.point

        def gain(landing: pull_back.Landing) -> Array:
            """The fall in ½‖p − x‖² + price·distance, which is least at the answer."""
            nearer = move(landing).dot(back - move(landing) * 0.5)
            return nearer + price * (away - pull_back.distance(linear, landing.residuals))

        def accept(landing: pull_back.Landing) -> Array:
            """A correction that more than undoes the step has crossed to the far side of the constraint."""
            return (gain(landing) >= -price * blur) & (move(landing).dot(step) >= -blur * length)

        length, aim = step.norm(), None if working is None else Aim(working, weights.zeros())
        landing = pull_back.land(here, linear, step, linear.origin, length, aim, accept)
        point, gained = here.landing(landing.taken(linear, step)), gain(landing) > price * blur
        old = last.found.multipliers
        multipliers = old + (linear.split(weights * linear.inverse_norms) - old) * landing.share
        binding = linear.split(where(True if working is None else working, linear.inverse_norms, 0) > 0)

        level = (slope <= error) | is_newton & (length <= SETTLED * blur)
        play = functools.partial(tolerance.play_around, point)
        unmet = tolerance.unmet_parts(linear, landing.residuals, landing.rounding, play)
        # Between curved constraints that do not meet, λ grows until the distance from x is lost in its rounding.
        bounded = weights.norm() * float(jnp.finfo(start.dtype).eps) <= travelled + away
        sound = linear.finite & bounded & all_finite((point, multipliers, stiffness))
        converged = level & ~gained & ~unmet.any() & solved & sound
        found = select(sound, Found(point, where(binding, multipliers, 0), binding, converged), last.found)
        waited = jnp.where(gained | (slope < last.least_slope / 2), 0, last.waited + 1)
        least_slope = jnp.where(gained, jnp.inf, jnp.minimum(slope, last.least_slope))
        done = converged | ~sound | (waited >= PATIENCE) | (last.number >= MAX_ROUNDS)
        return Round(found, stiffness, least_slope, waited, last.number + 1, done)

    rows = problem.evaluate(start).zeros()
    zero = rows.sum()
    count = zero.astype(jnp.int32)
    first = Round(Found(start, rows, rows > 0, zero > 0), zero + 1, zero + jnp.inf, count, count, zero > 0)
    return lax.while_loop(lambda last: ~last.done, advance, first).found


def _propose(problem: Problem, linear: Linearization, back: Vector, last: Round) -> Proposal:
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
