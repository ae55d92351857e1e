"""`project`: the nearest point p to x that meets the constraints, by sequential quadratic programming.

At the answer, p − x + Jᵀλ = 0 and c = 0 on the rows that bind, λ ≥ 0 on inequalities, and the Hessian
H = I + Σ λᵢ∇²cᵢ is positive along the binding rows. A point counts as converged only once all of that is checked.

References:
    Nocedal and Wright, Numerical Optimization, 2nd edition, 2006, chapter 18.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend import core

from alx import _wrappers
from alx._arrays import PyTree, all_finite, ratio, select
from alx.projection.linear_algebra import (
    MAX_ITERATIONS,
    Iterate,
    Operator,
    Vector,
    conjugate_residuals,
    each,
    noise,
    solving,
    where,
)
from alx.projection.linearization import FAR, Affine, Linearization, Solution, linearize
from alx.projection.problem import ConstraintFn, Mask, Problem, given_constraints, movable_of_kind, problem_at

MAX_OUTER_ITERATIONS = 200
PATIENCE = 20  # It gives up after this many steps in a row that are negligible, yet do not pass the checks.
SHARP_ITERATIONS = 16  # After this many, norms are smoothed in proportion to ‖p − x‖ as well as to ‖p‖.
TRUST = 0.3  # The longest step along the constraints, as a share of ‖p − x‖. Longer ones jump to other minima.
REFINEMENT = 8  # By this factor each pass over affine constraints is more precise than the last.


class Found(NamedTuple):
    point: Vector
    multipliers: Vector  # λ, for the rows in their own units.
    binding: Vector
    reach: Array  # See `_smoothed`.
    converged: Array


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
    constraints = given_constraints(equality=equality, inequality=inequality)
    with jax.default_matmul_precision("highest"):
        problem = problem_at(x, movable_of_kind(mask, x, jnp.number), constraints, args, None).joined()
        traced = jax.make_jaxpr(problem.evaluate)(problem.point)  # `jax.closure_convert` would miss traced integers.
        affine = problem.is_affine()

    def given(start: Vector, constants: list[Array]) -> Problem:
        evaluate = lambda point: Vector(jax.core.eval_jaxpr(traced.jaxpr, constants, *point.parts))  # noqa: E731
        return dataclasses.replace(problem, point=start, evaluate=evaluate)

    def forward(start: Vector, constants: list[Array]) -> tuple[tuple[Vector, Outcome], PyTree]:
        with solving((start, constants)):
            found = (_nearest_on_affine if affine else _nearest_on_curved)(given(start, constants))
            there = given(found.point, constants)
            residuals = there.evaluate(there.moved(start.zeros()))
        worst = abs(where((residuals < 0) & problem.is_inequality, 0, residuals)).max()
        return (found.point, Outcome(worst, found.converged)), (found, constants)

    def backward(saved: PyTree, cotangents: tuple[Vector, Outcome]) -> tuple[Vector, list[Array]]:
        found, constants = saved
        with solving((saved, cotangents)):
            there = _smoothed(given(found.point, constants), found.point, found.reach).differentiable()

            def conditions(constants: list[Array]) -> tuple[Vector, Vector]:
                varied = _smoothed(given(found.point, constants), found.point, found.reach)
                return _normal_force(varied, found.multipliers, there.point), varied.evaluate(there.point)

            along, across = _adjoint(there, found, cotangents[0], affine)
            return along, jax.vjp(conditions, constants)[1]((-along, -across))[0]

    solve = jax.custom_vjp(lambda start, constants: forward(start, constants)[0])
    solve.defvjp(forward, backward)
    point, outcome = solve(problem.point, list(traced.consts))
    return problem.put(x, point), lax.stop_gradient(outcome)


def _unsolved(problem: Problem) -> Found:
    rows = problem.evaluate(problem.point).zeros()
    return Found(problem.point, rows, rows > 0, rows.sum(), rows.sum() > 0)


def _nearest_on_affine(problem: Problem) -> Found:
    """One quadratic program gives the answer, but with an error in proportion to ‖p − x‖.

    Every point between x and the answer has the same projection. So each further pass projects a much nearer one.
    """
    linear, start = linearize(problem, affine=True), problem.point

    def refine(last: tuple[Found, Array, Array]) -> tuple[Found, Array, Array]:
        found, share, _ = last
        target, floor = (start - found.point) * share, start.eps * found.point.norm() / 16
        offset = linear.distances(problem.evaluate(found.point))
        guess = each(ratio, found.multipliers, linear.inverse_norms) * share
        solution, binding = linear.nearest(target, offset, guess=guess, floor=floor)
        step = target + solution.change
        point, size = found.point + step, target.norm() + step.norm()
        solved = solution.converged & (solution.residual.norm() <= linear.precision * size + 64 * floor)
        # The first pass knows the multipliers best. Those of a later one are smaller, beside the same rounding.
        first = Found(point, solution.multipliers * linear.inverse_norms, binding, found.reach, solved)
        # Once a pass has met the rows, a later one fails only because rounding makes dependent rows contradict.
        is_dropped = found.converged & ~solved
        found = select(share == 1, first, found._replace(point=where(is_dropped, found.point, point)))
        return found, share / REFINEMENT, (size > point.norm() / 16) & (share > start.eps**0.7)

    blank = _unsolved(problem)
    found = lax.while_loop(lambda last: last[-1], refine, (blank, blank.reach + 1, linear.finite))[0]
    rounding = start.eps * (found.point.norm() + start.eps**0.5 * (start - found.point).norm())
    unmet = linear.unmet(problem.evaluate(found.point), rounding, found.point)
    return found._replace(converged=found.converged & ~unmet.any())


def _normal_force(problem: Problem, multipliers: Vector, point: Vector) -> Vector:
    """Jᵀλ at `point`."""
    return jax.vjp(problem.evaluate, point)[1](multipliers)[0]


def _hessian(problem: Problem, multipliers: Vector) -> Operator:
    """The product with H. It needs reverse mode only."""
    second_derivative = jax.vjp(lambda point: _normal_force(problem, multipliers, point), problem.point)[1]
    return lambda vector: vector + second_derivative(vector)[0]


def _decompose(active: Linearization, vector: Vector) -> tuple[Vector, Solution]:
    """The part of `vector` that is tangent to the rows, and the solve whose multipliers make up the rest."""
    solution = active.solve(vector, active.residuals.zeros())
    return vector + solution.change, solution


def _solve_along(active: Linearization, hessian: Operator, b: Vector) -> Iterate:
    """Hy = b, along the rows. It does not converge unless H is positive there."""
    return conjugate_residuals(hessian, b, 16 * b.eps, 16 * b.eps, MAX_ITERATIONS, lambda v: _decompose(active, v)[0])


class OuterIterate(NamedTuple):
    found: Found
    relaxation: list[Array]  # See `_smoothed`.
    stiffness: Array  # The size of H along the last step.
    price: Array  # Of a violation, in the line search.
    share: Array  # Of the last step, that the line search took.
    stationary: Array  # How many steps in a row found the point stationary.
    waited: Array  # How many steps in a row were negligible.
    number: Array


class ActiveSet(NamedTuple):
    """The rows that bind at a point p, and the multipliers with which they best explain x − p."""

    binding: Vector
    linear: Linearization  # Of those rows alone.
    multipliers: Vector  # λ, with no negative one on an inequality.
    weight: Array  # The norm of the multipliers of the unit rows.
    tangent: Vector  # The part of x − p that the rows do not explain.
    is_valid: Array  # Whether the solves converged, and no multiplier had the wrong sign.


def _nearest_on_curved(problem: Problem) -> Found:
    """Each iteration picks the binding rows, takes Newton's step on them with a line search, and checks the point."""
    start = problem.point

    def advance(last: OuterIterate) -> OuterIterate:
        point, back = last.found.point, start - last.found.point
        # An apex at the origin has no size but the distance from x. A ball is solved before that could blunt it.
        reach = point.norm() + jnp.where(last.number < SHARP_ITERATIONS, 0, back.norm() / 8)
        here = _smoothed(problem, point, reach, last.relaxation).differentiable()
        linear, rounding = linearize(here), here.resolution() + start.eps * back.norm()
        # Under a greater stiffness, rounding in the residuals would outweigh the multipliers in choosing the rows.
        stiffness = jnp.clip(last.stiffness, start.eps**0.5, 1 + ratio(1e-4 * back.norm(), here.resolution()))
        active = _active_set(linear, back, last.found.multipliers, stiffness)
        hessian = _hessian(here, active.multipliers)

        # With norms, a step with no relaxation must confirm that the point is stationary before it is probed.
        probing = last.stationary > min(len(last.relaxation), 1)
        normal, along, solved = _newton_step(active, hessian, back, probing, is_stuck=last.share < 1 / 64)
        step = normal + along
        # The price makes the step a descent direction. It may only fall slowly, or steps could undo each other.
        violation = linear.violated(linear.distances(linear.residuals)).norm() + here.resolution()
        needed = ratio(normal.dot(normal) / 2 - step.dot(back), violation)
        price = jnp.maximum(2 * jnp.maximum(active.weight + back.norm(), needed), 0.98 * last.price)
        share, move = _line_search(here, linear, active.linear, back, step, price)
        moved, negligible = point + move, step.norm() <= 16 * rounding

        # Where the normals turn within a negligible step, as at the apex of a squared cone, there are no multipliers.
        stationary = negligible & active.is_valid & solved & ((hessian(step) - step).norm() <= 0.05 * back.norm())
        converged = probing & stationary & ~linear.unmet(here.evaluate(moved), rounding, moved).any()
        sound = linear.finite & all_finite((moved, active.multipliers))
        curvature = abs(ratio(along.dot(hessian(along)), along.dot(along)))
        waited = jnp.where(negligible | (move.norm() == 0), last.waited + 1, 0)
        return OuterIterate(
            select(sound, Found(moved, active.multipliers, active.binding, reach, converged), last.found),
            [jnp.where(stationary, 0, r) for r in _relaxed(problem, last.relaxation, point, moved, share)],
            jnp.where(stationary | (curvature == 0), stiffness, curvature),
            price,
            share,
            jnp.where(stationary, last.stationary + 1, 0),
            jnp.where(sound, waited, PATIENCE),
            last.number + 1,
        )

    def go_on(last: OuterIterate) -> Array:
        return ~last.found.converged & (last.waited < PATIENCE) & (last.number < MAX_OUTER_ITERATIONS)

    blank, relaxation = _unsolved(problem), [jnp.ones_like(root) for root in _roots(problem, start)]
    zero, count = blank.multipliers.sum(), blank.converged.astype(jnp.int32)
    first = OuterIterate(blank, relaxation, zero + 1, zero, zero + 1, count, count, count)
    return lax.while_loop(go_on, advance, first).found


def _active_set(linear: Linearization, back: Vector, last_multipliers: Vector, stiffness: Array) -> ActiveSet:
    """The rows that bind in the quadratic program with stiffness·I in place of H. `back` is x − p."""
    offset, floor = linear.distances(linear.residuals), back.eps * linear.problem.point.norm() / 4
    weights = each(ratio, last_multipliers, linear.inverse_norms)
    program, binding = linear.nearest(back / stiffness, offset, guess=weights / stiffness, floor=floor)
    active = linear.restricted(binding)
    # Correcting the last multipliers loses less to rounding than solving for new ones.
    weights = where(active.inverse_norms > 0, weights, 0)
    tangent, correction = _decompose(active, back - linear.vjp(weights))
    weights += correction.multipliers
    wrong_sign = where((weights < 0) & linear.problem.is_inequality, weights, 0)
    multipliers = where(wrong_sign < 0, program.multipliers * stiffness, weights) * linear.inverse_norms
    is_valid = program.converged & correction.converged & (wrong_sign.norm() <= back.eps**0.5 * back.norm())
    return ActiveSet(binding, active, multipliers, weights.norm(), tangent, is_valid)


def _newton_step(
    active: ActiveSet, hessian: Operator, back: Vector, probing: Array, is_stuck: Array
) -> tuple[Vector, Vector, Array]:
    """Newton's step in two parts, onto the binding rows and along them, and whether H was positive along them.

    When `probing` a stationary point, a solve for an arbitrary right-hand side finds any direction of negative
    curvature. When the search `is_stuck`, as between rows that cannot both be met, the first part is damped.
    """
    linear = active.linear
    normal = linear.solve(None, linear.distances(linear.residuals), jnp.where(is_stuck, 0.3, 0)).change
    force = active.tangent - _decompose(linear, hessian(normal))[0]
    force = where(force.norm() > 8 * back.eps * (back.norm() + active.weight), force, 0)
    newton = _solve_along(linear, hessian, where(probing, noise(back), force))
    longest = TRUST * back.norm() + normal.norm()
    escape = newton.residual * ratio(longest, newton.residual.norm())
    along = where(newton.singular, escape, 0) + where(probing, 0, newton.solution)
    return normal, along * jnp.minimum(ratio(longest, along.norm()), 1), newton.converged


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
            change = active.solve(None, miss).change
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


def _adjoint(problem: Problem, found: Found, cotangent: Vector, affine: bool) -> tuple[Vector, Vector]:
    """The a and b with Ha + Jᵀb = cotangent and Ja = 0 on the binding rows, or NaN if they cannot be found.

    This is the transposed derivative of p − x + Jᵀλ = 0 and c = 0. Repeated rows share b, as they share λ.
    """
    linear = linearize(problem, affine=affine)
    size, active = abs(cotangent).max(), linear.restricted(found.binding)
    unit = cotangent * ratio(1, size)
    if isinstance(linear, Affine) and problem.has_inequalities:  # `active` is factored anew for each member of a batch.
        solution, _ = linear.nearest(unit, where(found.binding, 0.0, -FAR), held=found.binding)
        along = unit + solution.change
    else:
        along, solution = _decompose(active, unit)
    weights, solved = solution.multipliers, solution.converged
    if not affine:
        hessian = _hessian(problem, found.multipliers)
        tangent = where(along.norm() > 8 * along.eps * weights.norm(), along, 0)  # At a vertex it is only rounding.
        newton = _solve_along(active, hessian, tangent)
        along, solved = newton.solution, solved & newton.converged
        weights -= _decompose(active, hessian(along) - along)[1].multipliers
    # The root of −1 is NaN. A literal NaN would trip `jax.debug_nans` even where it is not chosen.
    scale = size * jnp.sqrt(jnp.where(solved & linear.finite | (size == 0), 1, -1).astype(size.dtype))
    return along * scale, where(found.binding, weights * linear.inverse_norms, 0) * scale


def _smoothed(problem: Problem, point: Vector, reach: Array, relaxation: list[Array] | None = None) -> Problem:
    """The problem at `point`, with each root's floor a tiny share of its value `reach` away from there.

    A norm r = √s is the least value of (s/t + t)/2, taken at t = r. Keeping t above a floor gives Huber's function,
    which is the norm itself above the floor and a parabola below it. So the search can end at the apex of a cone.

    A norm has no curvature towards its zero, so Newton's step overshoots that. `relaxation` gives each root that share
    of the curvature of the parabola with t fixed, whose minimum is the zero. It changes no value and no gradient.

    References:
        Chan, Golub and Mulet, A nonlinear primal-dual method for total variation-based image restoration, SIAM Journal
        on Scientific Computing 20(6), 1999, for why Newton's method needs more curvature than a norm has.
    """
    direction = noise(point)
    typical = zip(_roots(problem, point), _roots(problem, point + direction * (reach / direction.norm())), strict=True)
    floors = [lax.stop_gradient(jnp.fmax(point.eps**0.7 * jnp.fmax(*pair), 1e-10)) for pair in typical]

    def evaluate(point: Vector) -> Vector:
        settings = zip(floors, relaxation or [0 * floor for floor in floors], strict=True)
        return _evaluate_with(problem, point, sqrt=lambda square: _huber(square, *next(settings)))

    return dataclasses.replace(problem, point=point, evaluate=evaluate)


def _relaxed(problem: Problem, last: list[Array], old: Vector, new: Vector, share: Array) -> list[Array]:
    """The relaxation under which the step from `old` to `new`, taken whole, would have ended at each root's zero."""
    pairs = zip(_roots(problem, old), _roots(problem, new), strict=True)
    changes = [ratio(abs(after - before), before * share.astype(before.dtype)) for before, after in pairs]
    return [jnp.fmin((relaxation + 1e-3) * change, 1) for relaxation, change in zip(last, changes, strict=True)]


def _huber(square: Array, floor: Array, relaxation: Array) -> Array:
    below = abs(square) < floor**2
    root = jnp.sqrt(jnp.where(below, floor**2, square))
    fixed = lax.stop_gradient(root)
    return root + jnp.where(below, 1, relaxation) * ((square / fixed + fixed) / 2 - root)


def _roots(problem: Problem, point: Vector) -> list[Array]:
    """Every square root that the constraints take at `point`, in order."""
    found = []

    def record(square: Array) -> Array:
        found.append(jnp.sqrt(square))
        return found[-1]

    _evaluate_with(problem, point, sqrt=record)
    return found


def _evaluate_with(problem: Problem, point: Vector, sqrt: Callable[[Array], Array]) -> Vector:
    """The residuals at `point`, with `sqrt` in place of every square root."""

    def interpret(closed: core.ClosedJaxpr, inputs: list[Array]) -> list[Array]:
        values = dict(zip([*closed.jaxpr.constvars, *closed.jaxpr.invars], [*closed.consts, *inputs], strict=True))

        def read(variables: Sequence[core.Var | core.Literal]) -> list[Array]:
            return [v.val if isinstance(v, core.Literal) else values[v] for v in variables]

        for equation in closed.eqns:
            if equation.primitive.name == "sqrt":
                results = [sqrt(*read(equation.invars))]
            elif equation.primitive.name == "jit":  # As in `jnp.linalg.norm`.
                results = interpret(equation.params["jaxpr"], read(equation.invars))
            else:
                variables = list(dict.fromkeys(v for v in equation.invars if isinstance(v, core.Var)))
                alone = closed.jaxpr.replace(constvars=[], invars=variables, outvars=equation.outvars, eqns=[equation])
                results = jax.core.eval_jaxpr(alone, [], *read(variables))
            values |= zip(equation.outvars, results, strict=True)
        return read(closed.jaxpr.outvars)

    return Vector(interpret(jax.make_jaxpr(problem.evaluate)(point), point.parts))
