"""One step of `projected`, and one of `project_gradient`.

References:
    Rosen, The gradient projection method for nonlinear programming. Part I. Linear constraints, Journal of the
    Society for Industrial and Applied Mathematics 8(1), 1960.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from alx._numerics import ratio
from alx._trees import PyTree
from alx.projection.linear_algebra import Vector, each, where
from alx.projection.linearization import FAR, Linearization, Solution
from alx.projection.problem import Problem, trace
from alx.projection.retraction import DRIFT, Retraction, Target, distance, evaluation_error, retract, unmet_parts
from alx.projection.state import ProjectionState, with_outcome, with_step

Optimize = Callable[[PyTree, PyTree], tuple[PyTree, optax.OptState]]  # Of a gradient and the parameters.

MOMENTUM = 0.9  # How much of a gradient is taken to last to the next step, as in the usual momentum.
KINK_MISS = 0.02  # A kink is suspected when a step misses its linearisation by this share of its length,
KINK_CURVATURE = 5  # and by this many times what a sphere about the origin would cause.
# The share of the room to a boundary that a step leaves, as in an interior-point method. A loss with a logarithm is
# steep there, and one gradient from the very edge would stall Adam for good.
KEPT_ROOM = 0.1


def gradient_step(
    problem: Problem, linear: Linearization, grads: PyTree, params: PyTree, state: ProjectionState, optimize: Optimize
) -> tuple[PyTree, ProjectionState, optax.OptState]:
    gradient = problem.take(grads)
    blocking, _ = _blocking_rows(linear, gradient, 0.0)

    def allowance(normal: Vector) -> Array:
        return abs(normal * problem.point).sum() * DRIFT  # Nothing removes the rounding of earlier steps.

    unmet = unmet_parts(linear, linear.residuals, problem.resolution(), allowance)
    state = with_outcome(state, problem, linear, linear.residuals, None, unmet, blocking.converged)
    return problem.put(grads, gradient - linear.step(blocking.change)), state, optax.EmptyState()


def projected_step(
    problem: Problem, linear: Linearization, grads: PyTree, params: PyTree, state: ProjectionState, optimize: Optimize
) -> tuple[PyTree, ProjectionState, optax.OptState]:
    gradient = problem.take(grads)
    reach = 2 * linear.precision * state.step_length.astype(gradient.dtype)
    reach += problem.resolution() if linear.has_inequalities else 0
    blocking, held = _blocking_rows(linear, gradient, reach)
    blocked = linear.step(-blocking.change)
    allowed = problem.put(grads, gradient + blocked)
    force = state.force.astype(gradient.dtype)
    if held is None:
        updates, inner_state = optimize(allowed, params)
        step = problem.take(updates)
    else:
        optimizer = trace(optimize, allowed, params)
        updates, inner_state = optimizer.run(optimizer.jaxpr.consts, allowed, params)
        step = problem.take(updates)
        force = jnp.maximum((gradient + blocked).norm(), MOMENTUM * force)
        if any(jax.tree.leaves(optimizer.reads[1])):
            unblocked = lambda: problem.take(optimizer.run(optimizer.jaxpr.consts, grads, params)[0])  # noqa: E731
            step, held = _against_decay(linear, gradient, blocked, step, held, unblocked)
        else:
            # Momentum may carry the point off a boundary whose push is weak beside the gradients that built it.
            held &= ~(blocking.multipliers * step.norm() + linear.apply(linear.coordinates(step)) * force < 0)

    # The step adds to no violation, to first order, and stops short of each boundary by at least its own error, so
    # that x ≥ 0 does not end at −1e-9.
    error = 0.0 if held is None else linear.precision * abs(step).max()
    room = where(linear.is_inequality, each(jnp.maximum, linear.slack() * KEPT_ROOM, error), 0)
    allowing, binding = linear.nearest(linear.coordinates(step), room - linear.slack(), held=held)
    # From outside, a row held as an equality could stand in the way back.
    target = None if binding is None else Target(binding & (distance(linear, linear.residuals) <= reach), room)
    length = step.norm()
    end = retract(problem, linear, step, allowing.change, length, target)
    taken = end.taken(linear, step)

    def allowance(normal: Vector) -> Array:
        drift = abs(normal * end.taken(linear, step)).sum() * DRIFT  # `taken` would stay in memory.
        return evaluation_error(problem.point, normal) + drift

    unmet = unmet_parts(linear, end.residuals, end.rounding, allowance)
    converged = blocking.converged & allowing.converged & end.converged
    state = with_outcome(state, problem, linear, end.residuals, binding, unmet, converged)
    state = with_step(state, problem, taken, length, _is_kinked(problem, linear, end, length))
    finite = jnp.isfinite(distance(linear, end.residuals) + length)
    residual = jnp.where(finite, state.residual, jnp.inf)
    return problem.put(updates, taken), state.replace(residual=residual, force=force), inner_state


def _against_decay(
    linear: Linearization,
    gradient: Vector,
    blocked: Vector,
    step: Vector,
    held: Vector,
    unblocked: Callable[[], Vector],
) -> tuple[Vector, Vector]:
    """Let a pull of the optimizer's own, such as weight decay, take the point off a boundary if it is the stronger.

    The optimizer has not seen the gradient's push against the boundary. Its step shows a least rate for that push.
    Only if the pull beats the push at that rate is the optimizer asked again, for its true rate.
    """
    least_rate = ratio(jnp.maximum(-(gradient + blocked).dot(step), 0), gradient.dot(gradient))
    leaving = (held & linear.is_inequality & (linear.apply(linear.coordinates(step + blocked * least_rate)) < 0)).any()
    rate = lax.cond(leaving, lambda: _effective_rate(blocked, unblocked() - step), lambda: 0 * least_rate)
    return step + blocked * rate, held & ~leaving


def _is_kinked(problem: Problem, linear: Linearization, end: Retraction, length: Array) -> Array:
    """On a smooth constraint of radius R a step ends length²/2R outside. At a kink that goes as the length itself."""
    miss = end.overshoot - 2 * distance(linear, linear.residuals) - 4 * end.rounding
    suspected = (miss > KINK_MISS * length) & jnp.isfinite(miss)
    return lax.cond(suspected, lambda: 2 * miss * problem.point.norm() > KINK_CURVATURE * length**2, lambda: suspected)


def _blocking_rows(linear: Linearization, gradient: Vector, reach: Array | float) -> tuple[Solution, Vector | None]:
    """The change that leaves of −gradient what the constraints allow, and the rows that block it.

    An inequality can block if it is broken, or if its boundary is within `reach`.
    """
    offset = where(linear.slack() > reach, -FAR, linear.inverse_norms.zeros())
    return linear.nearest(-linear.coordinates(gradient), offset)


def _effective_rate(force: Vector, response: Vector) -> Array:
    """The optimizer's step per unit of `force`: a harmonic mean over coordinates, which errs on the low side."""
    slowness = each(ratio, abs(force), abs(response))
    weight = where(slowness > 0, each(jnp.square, force * ratio(1, abs(force).max())), 0)
    return ratio(weight.sum(), weight.dot(slowness))
