"""The retraction from where a step ends back onto the constraints, and the test of whether a point meets them.

References:
    Rosen, The gradient projection method for nonlinear programming. Part II. Nonlinear constraints, Journal of the
    Society for Industrial and Applied Mathematics 9(4), 1961.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from alx._numerics import ratio
from alx._trees import all_finite, select
from alx.projection.linear_algebra import Vector, each, where
from alx.projection.linearization import Linearization
from alx.projection.problem import Problem

MAX_CORRECTIONS = 30
MAX_HALVINGS = 20
DRIFT = 1e-4  # The share of its length by which a step may end further out than it began.
ARITHMETIC = 64  # The units of rounding that evaluating a constraint may lose.


class Target(NamedTuple):
    """Where a step should end, for each row."""

    held: Vector  # Whether to end at exactly `room` inside the boundary, rather than at least that far.
    room: Vector


class Retraction(NamedTuple):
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
    end: Retraction
    miss: Array  # About how far its end is from the target.
    damping: Array
    go_on: Array
    iteration: Array


def distance(linear: Linearization, residuals: Vector, target: Target | None = None) -> Array:
    """About how far `residuals` are from the constraints, or from `target`. Infinite if they are not finite."""
    rows = linear.distances(residuals)
    rows = linear.violated(rows) if target is None else linear.violated(rows + target.room, target.held)
    return jnp.where(all_finite(residuals), rows.norm(), jnp.inf)


def retract(
    problem: Problem, linear: Linearization, step: Vector, change: Vector, length: Array, target: Target | None
) -> Retraction:
    """Take `step` plus the coordinates `change`, and correct that. `length` is about that of `step`.

    It is halved until it ends no further out than it began.
    """
    start = distance(linear, linear.residuals)

    def attempt(last: tuple[Retraction, Array]) -> tuple[Retraction, Array]:
        share = last[0].share / 2
        partial = target and target._replace(
            room=where(target.held, linear.slack() * (1 - share) + target.room * share, target.room)
        )
        blank = last[0]._replace(share=share, correction=change * share)
        end = _corrected(problem, linear, step, length, blank, partial)
        end = end._replace(overshoot=jnp.where(share == 1, end.overshoot, last[0].overshoot))
        no_further = distance(linear, end.residuals) <= start + DRIFT * share * length + end.rounding
        return end, ~no_further & (share > 2.0**-MAX_HALVINGS)

    zero = jnp.zeros_like(length)
    untried = Retraction(zero + 2, linear.origin, linear.residuals, zero, linear.finite, zero)
    return lax.while_loop(lambda last: last[1], attempt, (untried, linear.finite & jnp.isfinite(length)))[0]


def _corrected(
    problem: Problem, linear: Linearization, step: Vector, length: Array, blank: Retraction, target: Target | None
) -> Retraction:
    """Gauss-Newton corrections for as long as they help, damped as in Levenberg-Marquardt until one does."""

    def correct(attempt: Attempt) -> Attempt:
        best, rows = attempt.end, linear.distances(attempt.end.residuals)
        solution, _ = linear.nearest(
            None, rows + target.room if target else rows, attempt.damping, target and target.held
        )
        trial = best._replace(correction=best.correction + solution.change)
        point = problem.moved(trial.taken(linear, step))
        residuals = problem.evaluate(point)
        size, miss = solution.change.norm(), distance(linear, residuals, target)
        rounding = ratio(problem.rounding(point, linear.step(solution.change)), size)
        rounding += 1.5 * point.eps * (length * best.share + trial.correction.norm())
        promised = attempt.miss - solution.residual.norm()
        helped = attempt.miss - miss > jnp.maximum(0.1 * promised, 0)
        end, miss = select(helped, (trial._replace(residuals=residuals), miss), (best, attempt.miss))
        end = end._replace(rounding=rounding, converged=best.converged & solution.converged)
        go_on = jnp.where(helped, miss < 0.9 * attempt.miss, attempt.miss == away)
        go_on &= (jnp.minimum(size, miss) > rounding) & solution.converged & (attempt.iteration < MAX_CORRECTIONS)
        damping = jnp.where(helped, attempt.damping, jnp.maximum(8 * attempt.damping, 1e-4))
        return Attempt(end, miss, damping, go_on, attempt.iteration + 1)

    residuals = problem.evaluate(problem.moved(blank.taken(linear, step)))
    away, zero = distance(linear, residuals, target), jnp.zeros_like(blank.share)
    first = Retraction(blank.share, blank.correction, residuals, zero, linear.finite, distance(linear, residuals))
    start = Attempt(first, away, zero, (away > 0) & jnp.isfinite(away), jnp.ones((), jnp.int32))
    return lax.while_loop(lambda attempt: attempt.go_on, correct, start).end


def evaluation_error(point: Vector, direction: Vector) -> Array:
    """The move along `direction` that the constraints' own arithmetic could hide, times the direction's length."""
    return abs(direction * point).sum() * (ARITHMETIC * point.eps)


def unmet_parts(
    linear: Linearization, residuals: Vector, rounding: Array, allowance: Callable[[Vector], Array]
) -> Array:
    """For each part of the residuals, whether its worst row is further out than `rounding` plus `allowance`.

    `allowance` is taken along the row's normal, so only the parameters that a row reads excuse it. A broken row with no
    normal has no excuse.
    """
    rows = linear.split(linear.violated(linear.distances(residuals)))
    worst = jnp.stack([abs(part).max() for part in rows.parts])
    stranded = linear.split((abs(linear.violated(linear.rows(residuals))) > 0) & ~(linear.inverse_norms > 0))

    def examine(search: tuple[Array, Array]) -> tuple[Array, Array]:
        pending, unmet = search
        index = jnp.argmax(pending)
        chosen = Vector([(index == i) & (abs(part) == worst[i]) for i, part in enumerate(rows.parts)])
        normal = linear.transpose(linear.rows(where(chosen, each(jnp.sign, rows), 0)))
        allowed = rounding + ratio(allowance(linear.step(normal)), normal.norm())
        return pending.at[index].set(False), unmet.at[index].set(worst[index] > allowed)

    suspects = worst > rounding
    # The condition keeps XLA from hoisting the body of a loop that seldom runs.
    search = lambda: lax.while_loop(lambda search: search[0].any(), examine, (suspects, suspects))[1]  # noqa: E731
    unmet = lax.cond(suspects.any(), search, lambda: suspects)
    return unmet | jnp.stack([part.any() for part in stranded.parts])
