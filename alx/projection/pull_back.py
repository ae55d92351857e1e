"""From where a step lands back onto the constraints, with the Jacobian of where it started."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from alx._numerics import ratio
from alx._trees import all_finite, select
from alx.projection.active_set import nearest, violated
from alx.projection.geometry import Aim, distances, slack
from alx.projection.linear import Linearization
from alx.projection.problem import Problem
from alx.projection.vectors import Vector, where

MAX_CORRECTIONS = 30
MAX_HALVINGS = 20
DRIFT = 1e-4  # The share of its length by which a step may end further out than it began.


class Landing(NamedTuple):
    """The step taken is `share` of the step given, plus the correction. Loops carry no copy of it."""

    share: Array
    correction: Vector  # In coordinates.
    residuals: Vector
    rounding: Array  # The distance that rounding the parameters alone could leave.
    converged: Array
    overshoot: Array  # How far from the constraints the whole step ended, before any correction.

    def taken(self, linear: Linearization, step: Vector) -> Vector:
        # Exact, as `share` is a power of 2. In this order XLA needs one buffer for it, and hoists none out of a loop.
        return (step + linear.step(self.correction / self.share)) * self.share


class Attempt(NamedTuple):
    landing: Landing
    miss: Array  # About how far the landing is from the aim.
    damping: Array
    go_on: Array
    iteration: Array


def distance(linear: Linearization, residuals: Vector, aim: Aim | None = None) -> Array:
    """About how far `residuals` are from the constraints, or from `aim`. Infinite if they are not finite."""
    rows = distances(linear, residuals)
    rows = violated(linear, rows) if aim is None else violated(linear, rows + aim.room, aim.held)
    return jnp.where(all_finite(residuals), rows.norm(), jnp.inf)


def land(
    problem: Problem,
    linear: Linearization,
    step: Vector,
    change: Vector,
    length: Array,
    aim: Aim | None,
    accept: Callable[[Landing], Array] | None = None,
) -> Landing:
    """Take `step` plus the coordinates `change`, and correct that. `length` is about that of `step`.

    It is halved until `accept`: by default, until it ends no further out than it began.
    """
    start = distance(linear, linear.residuals)

    def no_further(landing: Landing) -> Array:
        return distance(linear, landing.residuals) <= start + DRIFT * landing.share * length + landing.rounding

    def attempt(last: tuple[Landing, Array]) -> tuple[Landing, Array]:
        share = last[0].share / 2
        partial = aim and aim._replace(room=where(aim.held, slack(linear) * (1 - share) + aim.room * share, aim.room))
        blank = last[0]._replace(share=share, correction=change * share)
        landing = _corrected(problem, linear, step, length, blank, partial)
        landing = landing._replace(overshoot=jnp.where(share == 1, landing.overshoot, last[0].overshoot))
        return landing, ~(accept or no_further)(landing) & (share > 2.0**-MAX_HALVINGS)

    zero = jnp.zeros_like(length)
    untried = Landing(zero + 2, linear.origin, linear.residuals, zero, linear.finite, zero)
    return lax.while_loop(lambda last: last[1], attempt, (untried, linear.finite & jnp.isfinite(length)))[0]


def _corrected(
    problem: Problem, linear: Linearization, step: Vector, length: Array, blank: Landing, aim: Aim | None
) -> Landing:
    """Gauss-Newton corrections for as long as they help, damped as in Levenberg-Marquardt until one does."""

    def correct(attempt: Attempt) -> Attempt:
        best, rows = attempt.landing, distances(linear, attempt.landing.residuals)
        solution, _ = nearest(linear, None, rows + aim.room if aim else rows, attempt.damping, aim and aim.held)
        trial = best._replace(correction=best.correction + solution.change)
        point = problem.landing(trial.taken(linear, step))
        residuals = problem.evaluate(point)
        size, miss = solution.change.norm(), distance(linear, residuals, aim)
        rounding = ratio(linear.bound(functools.partial(problem.rounding, point), solution.change), size)
        rounding += 1.5 * float(jnp.finfo(point.dtype).eps) * (length * best.share + trial.correction.norm())
        promised = attempt.miss - solution.residual.norm()
        helped = attempt.miss - miss > jnp.maximum(0.1 * promised, 0)
        landing, miss = select(helped, (trial._replace(residuals=residuals), miss), (best, attempt.miss))
        landing = landing._replace(rounding=rounding, converged=best.converged & solution.converged)
        go_on = jnp.where(helped, miss < 0.9 * attempt.miss, attempt.miss == away)
        go_on &= (jnp.minimum(size, miss) > rounding) & solution.converged & (attempt.iteration < MAX_CORRECTIONS)
        damping = jnp.where(helped, attempt.damping, jnp.maximum(8 * attempt.damping, 1e-4))
        return Attempt(landing, miss, damping, go_on, attempt.iteration + 1)

    residuals = problem.evaluate(problem.landing(blank.taken(linear, step)))
    away, zero = distance(linear, residuals, aim), jnp.zeros_like(blank.share)
    first = Landing(blank.share, blank.correction, residuals, zero, linear.finite, distance(linear, residuals))
    start = Attempt(first, away, zero, (away > 0) & jnp.isfinite(away), jnp.ones((), jnp.int32))
    return lax.while_loop(lambda attempt: attempt.go_on, correct, start).landing
