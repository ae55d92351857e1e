"""The nearest point p to x that meets the constraints, by sequential quadratic programming, and its derivative.

At the answer, p − x + Jᵀλ = 0 and c = 0 on the rows that bind, λ ≥ 0 on inequalities, and the Hessian
H = I + Σ λᵢ∇²cᵢ is positive along the binding rows. A point counts as converged only once all of that is checked.

References:
    Nocedal and Wright, Numerical Optimization, 2nd edition, 2006, chapter 18.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from alx._numerics import ratio
from alx._trees import all_finite, select
from alx.projection import norms
from alx.projection.linear_algebra import Operator, Vector, each, irregular, projected_conjugate_gradients, where
from alx.projection.linearization import FAR, Affine, Linearization, Solution, linearize
from alx.projection.problem import Problem
from alx.projection.retraction import evaluation_error, unmet_parts

MAX_OUTER_ITERATIONS = 200
PATIENCE = 20  # It gives up after this many steps in a row that are negligible, yet do not pass the checks.
TRUST = 0.3  # The longest step along the constraints, as a share of ‖p − x‖. Longer ones jump to other minima.
REFINEMENT = 8  # By this factor each pass over affine constraints is more precise than the last.


class Found(NamedTuple):
    point: Vector
    multipliers: Vector  # λ, in the layout of the residuals.
    binding: Vector  # Likewise.
    reach: Array  # See `norms.smoothed`.
    converged: Array


def _unsolved(problem: Problem) -> Found:
    rows = problem.evaluate(problem.point).zeros()
    return Found(problem.point, rows, rows > 0, rows.sum(), rows.sum() > 0)


def _binding(linear: Linearization, working: Vector | None) -> Vector:
    return linear.split(where(True if working is None else working, linear.inverse_norms, 0) > 0)


def _weights(linear: Linearization, found: Found) -> Vector:
    """The multipliers of the unit rows."""
    return each(ratio, linear.rows(found.multipliers), linear.inverse_norms)


def _is_feasible(problem: Problem, linear: Linearization, point: Vector, rounding: Array) -> Array:
    return ~unmet_parts(linear, problem.evaluate(point), rounding, functools.partial(evaluation_error, point)).any()


def nearest_on_affine(problem: Problem) -> Found:
    """One quadratic program gives the answer, but with an error in proportion to ‖p − x‖.

    Every point between x and the answer has the same projection. So each further pass projects a much nearer one.
    """
    linear, start = linearize(problem, affine=True), problem.point

    def refine(last: tuple[Found, Array, Array]) -> tuple[Found, Array, Array]:
        found, share, _ = last
        target, floor = (start - found.point) * share, start.eps * found.point.norm() / 16
        offset, guess = linear.distances(problem.evaluate(found.point)), _weights(linear, found) * share
        solution, working = linear.nearest(linear.coordinates(target), offset, guess=guess, floor=floor)
        step = target + linear.step(solution.change)
        point, size = found.point + step, target.norm() + step.norm()
        solved = solution.converged & (solution.residual.norm() <= linear.precision * size + 64 * floor)
        # The first pass knows the multipliers best. Those of a later one are smaller, beside the same rounding.
        multipliers = linear.split(solution.multipliers * linear.inverse_norms)
        first = found._replace(multipliers=multipliers, binding=_binding(linear, working), converged=solved)
        found = select(share == 1, first, found._replace(converged=found.converged & solved))
        return found._replace(point=point), share / REFINEMENT, (size > point.norm() / 16) & (share > start.eps**0.7)

    blank = _unsolved(problem)
    found = lax.while_loop(lambda last: last[-1], refine, (blank, blank.reach + 1, linear.finite))[0]
    rounding = start.eps * (found.point.norm() + start.eps**0.5 * (start - found.point).norm())
    return found._replace(converged=found.converged & _is_feasible(problem, linear, found.point, rounding))


def normal_force(problem: Problem, multipliers: Vector, point: Vector) -> Vector:
    """Jᵀλ at `point`."""
    return jax.vjp(problem.evaluate, point)[1](multipliers)[0]


def _hessian(problem: Problem, multipliers: Vector) -> Operator:
    """The product with H. It needs reverse mode only."""
    second_derivative = jax.vjp(lambda point: normal_force(problem, multipliers, point), problem.point)[1]
    return lambda vector: vector + second_derivative(vector)[0]


def _decompose(active: Linearization, vector: Vector) -> tuple[Vector, Solution]:
    """The part of `vector` that is tangent to the rows, and the solve whose multipliers make up the rest."""
    solution = active.solve(active.coordinates(vector), active.inverse_norms.zeros(), 0.0)
    return vector + active.step(solution.change), solution


class OuterIterate(NamedTuple):
    found: Found
    relaxation: list[Array]  # See `norms.smoothed`.
    stiffness: Array  # The size of H along the last step.
    price: Array  # Of a violation, in the line search.
    share: Array  # Of the last step, that the line search took.
    stationary: Array  # How many steps in a row found the point stationary.
    waited: Array  # How many steps in a row were negligible.
    number: Array


def nearest_on_curved(problem: Problem) -> Found:
    """Each iteration picks the binding rows with a multiple of I for H, and takes Newton's step on those rows."""
    start, eps = problem.point, problem.point.eps

    def advance(last: OuterIterate) -> OuterIterate:
        point, back = last.found.point, start - last.found.point
        travelled = back.norm()
        # An apex at the origin has no size but the distance from x. A ball is solved before that could blunt it.
        reach = point.norm() + jnp.where(last.number < 8, 0, travelled / 8)
        here = norms.smoothed(problem, point, reach, last.relaxation).differentiable()
        linear = linearize(here)
        offset, rounding = linear.distances(linear.residuals), here.resolution() + eps * travelled
        weights = _weights(linear, last.found)
        # Under a greater stiffness, rounding in the residuals would outweigh the multipliers in choosing the rows.
        stiffness = jnp.clip(last.stiffness, eps**0.5, 1 + ratio(1e-4 * travelled, here.resolution()))
        target, floor = linear.coordinates(back) / stiffness, eps * point.norm() / 4
        program, working = linear.nearest(target, offset, guess=weights / stiffness, floor=floor)

        # The multipliers are those that best explain x − p. Correcting the last ones loses less to rounding.
        active = linear.restricted(working)
        weights = where(active.inverse_norms > 0, weights, 0)
        tangent, correction = _decompose(active, back - linear.step(linear.transpose(weights)))
        weights += correction.multipliers
        wrong_sign = where((weights < 0) & linear.is_inequality, weights, 0)
        admissible = where(wrong_sign < 0, program.multipliers * stiffness, weights)
        multipliers = linear.split(admissible * linear.inverse_norms)
        hessian = _hessian(here, multipliers)

        # Between rows that cannot both be met, the undamped step is long and useless.
        normal = linear.step(active.solve(None, offset, jnp.where(last.share < 1 / 64, 0.3, 0)).change)
        force = tangent - _decompose(active, hessian(normal))[0]
        force = where(force.norm() > 8 * eps * (travelled + weights.norm()), force, 0)
        # At a stationary point, a solve for an arbitrary right-hand side finds any direction of negative curvature.
        # With norms, a step with no relaxation must first confirm that the point is stationary.
        probing = last.stationary > min(len(last.relaxation), 1)
        project = lambda vector: _decompose(active, vector)[0]  # noqa: E731
        newton = projected_conjugate_gradients(hessian, project, where(probing, irregular(point), force))
        longest = TRUST * travelled + normal.norm()
        escape = newton.direction * ratio(longest, newton.direction.norm())
        along = where(newton.singular, escape, 0) + where(probing, 0, newton.solution)
        step = normal + along * jnp.minimum(ratio(longest, along.norm()), 1)

        # The price makes the step a descent direction. It may only fall slowly, or steps could undo each other.
        needed = ratio(normal.dot(normal) / 2 - step.dot(back), linear.violated(offset).norm() + here.resolution())
        price = jnp.maximum(2 * jnp.maximum(weights.norm() + travelled, needed), 0.98 * last.price)
        share, move = _line_search(here, linear, active, back, step, price)
        moved, negligible = point + move, step.norm() <= 16 * rounding

        # Where the normals turn within a negligible step, as at the apex of a squared cone, there are no multipliers.
        stationary = negligible & ((hessian(step) - step).norm() <= 0.05 * travelled)
        stationary &= program.converged & correction.converged & newton.converged
        stationary &= wrong_sign.norm() <= eps**0.5 * travelled
        converged = probing & stationary & _is_feasible(here, linear, moved, rounding)
        sound = linear.finite & all_finite((moved, multipliers))
        curvature = abs(ratio(along.dot(hessian(along)), along.dot(along)))
        return OuterIterate(
            select(sound, Found(moved, multipliers, _binding(linear, working), reach, converged), last.found),
            [jnp.where(stationary, 0, r) for r in norms.relaxed(problem, last.relaxation, point, moved, share)],
            jnp.where(stationary | (curvature == 0), stiffness, curvature),
            price,
            share,
            jnp.where(stationary, last.stationary + 1, 0),
            jnp.where(sound, jnp.where(negligible | (move.norm() == 0), last.waited + 1, 0), PATIENCE),
            last.number + 1,
        )

    def go_on(last: OuterIterate) -> Array:
        return ~last.found.converged & (last.waited < PATIENCE) & (last.number < MAX_OUTER_ITERATIONS)

    blank, relaxation = _unsolved(problem), [jnp.ones_like(root) for root in norms.roots(problem, start)]
    zero, count = blank.multipliers.sum(), blank.converged.astype(jnp.int32)
    first = OuterIterate(blank, relaxation, zero + 1, zero, zero + 1, count, count, count)
    return lax.while_loop(go_on, advance, first).found


def _line_search(
    problem: Problem, linear: Linearization, active: Linearization, back: Vector, step: Vector, price: Array
) -> tuple[Array, Vector]:
    """Halve `step` until it lowers ½‖p − x‖² + price·‖violation‖. Returns that share of it, and the move.

    The move includes second-order corrections for the constraints' curvature. Each must be under half as long as the
    one before, so that they cannot carry the point across the set.
    """
    before, resolution = linear.distances(linear.residuals), problem.resolution()

    def attempt(last: tuple[Array, Vector, Array]) -> tuple[Array, Vector, Array]:
        share = last[0] / 2

        def correct(state: tuple[Vector, Array]) -> tuple[Vector, Array]:
            move, limit = state
            miss = linear.distances(problem.evaluate(problem.point + move)) - before * (1 - share)
            change = linear.step(active.solve(None, miss, 0.0).change)
            shrinks = change.norm() < limit
            return where(shrinks, move + change, move), jnp.where(shrinks, change.norm() / 2, 0)

        first = step * share, step.norm() * share / 2
        move = lax.while_loop(lambda state: state[1] > resolution / 4, correct, first)[0]
        move = (problem.point + move) - problem.point
        after = linear.distances(problem.evaluate(problem.point + move))
        gain = move.dot(back - move * 0.5) + price * (linear.violated(before).norm() - linear.violated(after).norm())
        return share, move, gain >= -price * resolution

    untried = 0 * price + 2, step, price < 0
    share, move, accepted = lax.while_loop(lambda last: ~last[2] & (last[0] > step.eps), attempt, untried)
    return share, where(accepted, move, 0)


def adjoint(problem: Problem, found: Found, cotangent: Vector, affine: bool) -> tuple[Vector, Vector]:
    """The a and b with Ha + Jᵀb = cotangent and Ja = 0 on the binding rows, or NaN if they cannot be found.

    This is the transposed derivative of p − x + Jᵀλ = 0 and c = 0. Repeated rows share b, as they share λ.
    """
    linear = linearize(problem, affine=affine)
    working = linear.rows(found.binding) if any(problem.is_inequality) else None
    size, active = abs(cotangent).max(), linear.restricted(working)
    unit = cotangent * ratio(1, size)
    if isinstance(linear, Affine) and working is not None:  # `active` is factored anew for each member of a batch.
        solution, _ = linear.nearest(linear.coordinates(unit), where(working, 0.0, -FAR), held=working)
        along = unit + linear.step(solution.change)
    else:
        along, solution = _decompose(active, unit)
    weights, solved = solution.multipliers, solution.converged
    if not affine:
        hessian = _hessian(problem, found.multipliers)
        tangent = where(along.norm() > 8 * along.eps * weights.norm(), along, 0)  # At a vertex it is only rounding.
        newton = projected_conjugate_gradients(hessian, lambda vector: _decompose(active, vector)[0], tangent)
        along, solved = newton.solution, solved & newton.converged
        weights -= _decompose(active, hessian(along) - along)[1].multipliers
    # The root of −1 is NaN. A literal NaN would trip `jax.debug_nans` even where it is not chosen.
    scale = size * jnp.sqrt(jnp.where(solved & linear.finite | (size == 0), 1, -1).astype(size.dtype))
    return along * scale, where(found.binding, linear.split(weights * linear.inverse_norms), 0) * scale
