"""From where a step lands back onto the constraints, with the Jacobian of where it started."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from alx._numerics import ratio
from alx._trees import all_finite, select
from alx.projection.active_set import nearest, violated
from alx.projection.geometry import distances
from alx.projection.linear import Linearization
from alx.projection.problem import Problem
from alx.projection.vectors import Vector

MAX_CORRECTIONS = 30
MAX_HALVINGS = 20


class Landing(NamedTuple):
    step: Vector
    residuals: Vector
    distance: Array  # About how far from meeting the constraints; infinite if they are not finite there.
    rounding: Array  # The distance that rounding the parameters alone could leave.
    converged: Array


class Attempt(NamedTuple):
    landing: Landing
    damping: Array
    go_on: Array
    iteration: Array


def distance(linear: Linearization, residuals: Vector) -> Array:
    return jnp.where(all_finite(residuals), violated(linear, distances(linear, residuals)).norm(), jnp.inf)


def land(problem: Problem, linear: Linearization, step: Vector) -> Landing:
    """Take `step` and correct it. Halve it if the constraints curve too much for that, or are not finite."""
    start = distance(linear, linear.residuals)
    length = step.norm()

    def attempt(last: tuple[Landing, Array, Array]) -> tuple[Landing, Array, Array]:
        share = last[1]
        landing = _corrected(problem, linear, step * share)
        too_far = ~(landing.distance <= start + 1e-4 * share * length + landing.rounding)
        return landing, share / 2, too_far & (share > 2.0**-MAX_HALVINGS)

    untried = Landing(step, linear.residuals, start, 0 * start, linear.finite)
    go_on = linear.finite & jnp.isfinite(length)
    return lax.while_loop(lambda last: last[2], attempt, (untried, jnp.ones_like(start), go_on))[0]


def _corrected(problem: Problem, linear: Linearization, step: Vector) -> Landing:
    """Gauss-Newton corrections for as long as they help, damped as in Levenberg-Marquardt until one does."""

    def correct(attempt: Attempt) -> Attempt:
        best = attempt.landing
        solution, _ = nearest(linear, None, distances(linear, best.residuals), attempt.damping)
        change = linear.step(solution.change)
        residuals = problem.evaluate(problem.landing(best.step + change))
        length, remaining = solution.change.norm(), distance(linear, residuals)
        rounding = ratio(abs(change).dot(problem.resolution(best.step)), length)
        promised = best.distance - solution.residual.norm()
        helped = best.distance - remaining > jnp.maximum(0.1 * promised, 0)
        landing = select(helped, best._replace(step=best.step + change, residuals=residuals, distance=remaining), best)
        landing = landing._replace(rounding=rounding, converged=best.converged & solution.converged)
        go_on = jnp.where(helped, remaining < 0.9 * best.distance, best.distance == first.distance)
        go_on &= (jnp.minimum(length, landing.distance) > rounding) & solution.converged
        damping = jnp.where(helped, attempt.damping, jnp.maximum(8 * attempt.damping, 1e-4))
        return Attempt(landing, damping, go_on & (attempt.iteration < MAX_CORRECTIONS), attempt.iteration + 1)

    residuals = problem.evaluate(problem.landing(step))
    away = distance(linear, residuals)
    first = Landing(step, residuals, away, jnp.zeros_like(away), jnp.ones_like(linear.finite))
    start = Attempt(first, jnp.zeros_like(away), (away > 0) & jnp.isfinite(away), jnp.ones((), jnp.int32))
    return lax.while_loop(lambda attempt: attempt.go_on, correct, start).landing
