"""Gauss-Newton steps onto the constraints, and the test of whether a point meets them."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from alx._numerics import ratio
from alx._trees import PyTree, all_finite, select
from alx.projection.active_set import nearest, violated
from alx.projection.linear_algebra import MAX_ITERATIONS, Vector, each, where
from alx.projection.linearization import Linearization, distances, linearize, slack
from alx.projection.problem import ConstraintFn, Problem, freeze, movable_of_kind, problem_at

MAX_CORRECTIONS = 30
MAX_HALVINGS = 20
DRIFT = 1e-4  # The share of its length by which a step may end further out than it began.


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
    landing: Retraction
    miss: Array  # About how far the landing is from the aim.
    damping: Array
    go_on: Array
    iteration: Array


def distance(linear: Linearization, residuals: Vector, aim: Target | None = None) -> Array:
    """About how far `residuals` are from the constraints, or from `aim`. Infinite if they are not finite."""
    rows = distances(linear, residuals)
    rows = violated(linear, rows) if aim is None else violated(linear, rows + aim.room, aim.held)
    return jnp.where(all_finite(residuals), rows.norm(), jnp.inf)


def retract(
    problem: Problem,
    linear: Linearization,
    step: Vector,
    change: Vector,
    length: Array,
    aim: Target | None,
    accept: Callable[[Retraction], Array] | None = None,
) -> Retraction:
    """Take `step` plus the coordinates `change`, and correct that. `length` is about that of `step`.

    It is halved until `accept`: by default, until it ends no further out than it began.
    """
    start = distance(linear, linear.residuals)

    def no_further(landing: Retraction) -> Array:
        return distance(linear, landing.residuals) <= start + DRIFT * landing.share * length + landing.rounding

    def attempt(last: tuple[Retraction, Array]) -> tuple[Retraction, Array]:
        share = last[0].share / 2
        partial = aim and aim._replace(room=where(aim.held, slack(linear) * (1 - share) + aim.room * share, aim.room))
        blank = last[0]._replace(share=share, correction=change * share)
        landing = _corrected(problem, linear, step, length, blank, partial)
        landing = landing._replace(overshoot=jnp.where(share == 1, landing.overshoot, last[0].overshoot))
        return landing, ~(accept or no_further)(landing) & (share > 2.0**-MAX_HALVINGS)

    zero = jnp.zeros_like(length)
    untried = Retraction(zero + 2, linear.origin, linear.residuals, zero, linear.finite, zero)
    return lax.while_loop(lambda last: last[1], attempt, (untried, linear.finite & jnp.isfinite(length)))[0]


def _corrected(
    problem: Problem, linear: Linearization, step: Vector, length: Array, blank: Retraction, aim: Target | None
) -> Retraction:
    """Gauss-Newton corrections for as long as they help, damped as in Levenberg-Marquardt until one does."""

    def correct(attempt: Attempt) -> Attempt:
        best, rows = attempt.landing, distances(linear, attempt.landing.residuals)
        solution, _ = nearest(linear, None, rows + aim.room if aim else rows, attempt.damping, aim and aim.held)
        trial = best._replace(correction=best.correction + solution.change)
        point = problem.moved(trial.taken(linear, step))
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

    residuals = problem.evaluate(problem.moved(blank.taken(linear, step)))
    away, zero = distance(linear, residuals, aim), jnp.zeros_like(blank.share)
    first = Retraction(blank.share, blank.correction, residuals, zero, linear.finite, distance(linear, residuals))
    start = Attempt(first, away, zero, (away > 0) & jnp.isfinite(away), jnp.ones((), jnp.int32))
    return lax.while_loop(lambda attempt: attempt.go_on, correct, start).landing


ARITHMETIC = 64  # The units of rounding that evaluating a constraint may lose.


def evaluation_error(point: Vector, direction: Vector) -> Array:
    """The move along `direction` that the constraints' own arithmetic could hide, times the direction's length."""
    return abs(direction * point).sum() * (ARITHMETIC * float(jnp.finfo(point.dtype).eps))


def unmet_parts(
    linear: Linearization, residuals: Vector, rounding: Array, allowance: Callable[[Vector], Array]
) -> Array:
    """For each part of the residuals, whether its worst row is further out than `rounding` plus `allowance`.

    `allowance` is taken along the row's normal, so only the parameters that a row reads excuse it. A broken row with no
    normal has no excuse.
    """
    rows = linear.split(violated(linear, distances(linear, residuals)))
    worst = jnp.stack([abs(part).max() for part in rows.parts])
    stranded = linear.split((abs(violated(linear, linear.rows(residuals))) > 0) & ~(linear.inverse_norms > 0))

    def examine(search: tuple[Array, Array]) -> tuple[Array, Array]:
        pending, unmet = search
        index = jnp.argmax(pending)
        chosen = Vector([(index == i) & (abs(part) == worst[i]) for i, part in enumerate(rows.parts)])
        normal = linear.transpose(linear.rows(where(chosen, each(jnp.sign, rows), 0)))
        allowed = rounding + ratio(linear.bound(allowance, normal), normal.norm())
        return pending.at[index].set(False), unmet.at[index].set(worst[index] > allowed)

    suspects = worst > rounding
    # The condition keeps XLA from hoisting the body of a loop that seldom runs.
    search = lambda: lax.while_loop(lambda search: search[0].any(), examine, (suspects, suspects))[1]  # noqa: E731
    unmet = lax.cond(suspects.any(), search, lambda: suspects)
    return unmet | jnp.stack([part.any() for part in stranded.parts])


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
