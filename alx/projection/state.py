"""The state of a projection, and how a step is recorded in it."""

from typing import Any, Self

import jax.numpy as jnp
import optax
from flax import struct
from jax import Array

from alx.projection.active_set import violated
from alx.projection.linear import Linearization
from alx.projection.problem import Problem
from alx.projection.roster import Roster, roster_of
from alx.projection.vectors import Vector


class ProjectionState(struct.PyTreeNode):
    """The state of `projected` and `project_gradient`. Its size does not depend on the constraints.

    Attributes:
        residual: The worst violation, in the constraint's own units: after the last step for `projected`,
            and before it for `project_gradient`.
        steps: Steps taken.
        skipped: Steps skipped because the constraint or a gradient was not finite.
        unconverged: Steps on which a solve ran out of iterations.
        binding: Whether any constraint is an equality, is broken, or held the last step back.
        unmet: Steps in a row that ended away from the constraints.
        altered: Steps that did not start where the one before should have ended.
        kinked: Steps within which a constraint bent sharply.
        step_length: The length of the optimizer's last step.
        force: With inequalities, the greatest recent length of the projected gradient.
        fingerprint: A checksum of where the last step should have ended.
        roster: The residual and status of each named constraint, which `report` shows.
        inner_state: The inner optimizer's state.
    """

    residual: Array
    steps: Array
    skipped: Array
    unconverged: Array
    binding: Array
    unmet: Array
    altered: Array
    kinked: Array
    step_length: Array
    force: Array
    fingerprint: Array
    roster: Roster
    inner_state: optax.OptState

    def _replace(self, **changes: Any) -> Self:
        """As in every Optax state."""
        return self.replace(**changes)


def initial_state(inner_state: optax.OptState, is_inequality: list[bool]) -> ProjectionState:
    sizes = {name: jnp.zeros((), jnp.float32) for name in ("residual", "step_length", "force", "fingerprint")}
    counts = {n: jnp.zeros((), jnp.int32) for n in ("steps", "skipped", "unconverged", "unmet", "altered", "kinked")}
    zeros = (jnp.zeros(len(is_inequality), dtype) for dtype in (jnp.float32, jnp.int32))
    roster = roster_of([""] * len(is_inequality), is_inequality, *zeros)
    return ProjectionState(**sizes, **counts, binding=jnp.zeros((), bool), roster=roster, inner_state=inner_state)


def counted(count: Array, event: Array) -> Array:
    return jnp.where(event, optax.safe_increment(count), count)


def with_outcome(
    state: ProjectionState,
    problem: Problem,
    linear: Linearization,
    residuals: Vector,
    binding: Vector | None,
    unmet: Array,
    converged: Array,
) -> ProjectionState:
    """Record a step that ended with `residuals`. `binding` marks rows, None meaning all; `unmet` marks parts."""
    violations = linear.split(abs(violated(linear, linear.rows(residuals))))
    worst = jnp.stack([part.max() for part in violations.parts])
    binds = jnp.ones_like(unmet) if binding is None else jnp.stack([p.any() for p in linear.split(binding).parts])
    statuses = jnp.where(unmet, 2, binds.astype(jnp.int32))
    return state.replace(
        residual=worst.max(),
        steps=optax.safe_increment(state.steps),
        unconverged=counted(state.unconverged, ~converged),
        binding=statuses.max() > 0,
        unmet=jnp.where(unmet.any(), optax.safe_increment(state.unmet), 0),
        roster=roster_of(problem.names, problem.is_inequality, worst, statuses),
    )


def with_step(state: ProjectionState, problem: Problem, step: Vector, length: Array, kinked: Array) -> ProjectionState:
    """Remember where `step` leads, and notice if the step before did not lead here."""
    here = _fingerprint(problem.point)
    precision = max(float(jnp.finfo(dtype).eps) for dtype in (jnp.float32, *problem.storage))
    expected, last_length = state.fingerprint.astype(here.dtype), state.step_length.astype(here.dtype)
    margin = 100 * precision * here + 0.02 * last_length * jnp.sqrt(here)  # The update may be bfloat16.
    return state.replace(
        altered=counted(state.altered, (expected > 0) & (abs(here - expected) > margin)),
        kinked=counted(state.kinked, kinked),
        step_length=length,
        fingerprint=_fingerprint(problem.landing(step)),
    )


def _fingerprint(point: Vector) -> Array:
    return jnp.sum((max(point.parts, key=jnp.size) + 0.5) ** 2)  # Constant on neither a sphere nor a simplex.
