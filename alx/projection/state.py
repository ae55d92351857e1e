"""The state of a projection, and how a step is recorded in it."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from alx.projection.active_set import violated
from alx.projection.geometry import distances
from alx.projection.linear import Linearization
from alx.projection.problem import Problem
from alx.projection.vectors import Vector, each

NEAR = 1e-4  # A point this close to a boundary, in the parameters' own units, is on it.


class ProjectionState(NamedTuple):
    """The state of `projected` and `project_gradient`. Its size does not depend on the constraints.

    Attributes:
        residual: The worst violation, in the constraint's own units: after the last step for `projected`,
            and before it for `project_gradient`.
        steps: Steps taken.
        skipped: Steps skipped because the constraint or a gradient was not finite.
        unconverged: Steps on which a solve ran out of iterations.
        binding: Whether any constraint was on its boundary, or beyond it, after the last step.
        unmet: Steps in a row that ended away from the constraints.
        altered: Steps that did not start where the one before should have ended.
        step_length: The length of the last step.
        fingerprint: A checksum of where the last step should have ended.
        inner_state: The inner optimizer's state.
    """

    residual: Array
    steps: Array
    skipped: Array
    unconverged: Array
    binding: Array
    unmet: Array
    altered: Array
    step_length: Array
    fingerprint: Array
    inner_state: optax.OptState


def initial_state(inner_state: optax.OptState) -> ProjectionState:
    residual, step_length, fingerprint = (jnp.zeros((), jnp.float32) for _ in range(3))
    steps, skipped, unconverged, unmet, altered = (jnp.zeros((), jnp.int32) for _ in range(5))
    binding = jnp.zeros((), bool)
    return ProjectionState(
        residual, steps, skipped, unconverged, binding, unmet, altered, step_length, fingerprint, inner_state
    )


def counted(count: Array, event: Array) -> Array:
    return jnp.where(event, optax.safe_increment(count), count)


def with_outcome(
    state: ProjectionState, linear: Linearization, residuals: Vector, beyond_rounding: Array, converged: Array
) -> ProjectionState:
    """Record a step that ended with `residuals`, at a distance of `beyond_rounding` from the constraints."""
    violation = abs(violated(linear, linear.rows(residuals)))
    out_of_reach = ((violation > 0) & ~(linear.inverse_norms > 0)).any()
    unmet = out_of_reach | (beyond_rounding > NEAR)
    return state._replace(
        residual=violation.max(),
        steps=optax.safe_increment(state.steps),
        unconverged=counted(state.unconverged, ~converged),
        binding=(
            (distances(linear, residuals) > -NEAR) & (linear.inverse_norms > 0)
            | each(np.logical_not, linear.is_inequality)
        ).any(),
        unmet=jnp.where(unmet, optax.safe_increment(state.unmet), 0),
    )


def with_step(state: ProjectionState, problem: Problem, step: Vector, length: Array) -> ProjectionState:
    """Remember where `step` leads, and notice if the step before did not lead here."""
    here = _fingerprint(problem.point)
    precision = max(float(jnp.finfo(dtype).eps) for dtype in (jnp.float32, *problem.storage))
    margin = 100 * precision * here + 0.02 * state.step_length * jnp.sqrt(here)  # The update may be bfloat16.
    altered = (state.fingerprint > 0) & (abs(here - state.fingerprint) > margin)
    return state._replace(
        altered=counted(state.altered, altered),
        step_length=length,
        fingerprint=_fingerprint(problem.landing(step)),
    )


def _fingerprint(point: Vector) -> Array:
    return jnp.sum((max(point.parts, key=jnp.size) + 0.5) ** 2)  # Constant on neither a sphere nor a simplex.
