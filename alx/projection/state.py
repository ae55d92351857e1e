"""The state of a projection, and how a step is recorded in it."""

from typing import Literal, NamedTuple, Self, get_args

import jax.numpy as jnp
import numpy as np
import optax
from flax import struct
from jax import Array

from alx.projection.linear_algebra import Vector
from alx.projection.linearization import Linearization
from alx.projection.problem import Problem

ROWS = 32
BYTES = 1024
OTHERS = "others"  # Shares one row among the names that do not fit.
Status = Literal["slack", "binding", "violated"]
STATUSES: tuple[Status, ...] = get_args(Status)


class StatusRow(NamedTuple):
    name: str  # Empty for residuals that have none.
    bound: str
    residual: float
    status: Status


class StatusTable(NamedTuple):
    """How each named constraint fared on the last step.

    An optimizer's `init` is not given the constraints' arguments, so it cannot learn their names, and a state may not
    change its structure later. So the table has a fixed size, and holds the names as bytes.
    """

    text: Array  # A line of UTF-8 for each row: its name, a tab and its bound.
    residuals: Array
    statuses: Array  # Positions in STATUSES.

    def entries(self) -> list[StatusRow]:
        """The rows, on the host. Of a batch of states, as from `vmap`, the worst of each row."""
        text = np.asarray(self.text, np.uint8).reshape(-1, BYTES)[0].tobytes().rstrip(b"\0").decode()
        residuals, statuses = (np.reshape(array, (-1, ROWS)).max(0) for array in (self.residuals, self.statuses))
        labels = [line.rpartition("\t") for line in text.split("\n")]
        return [
            StatusRow(n, bound, float(residuals[i]), STATUSES[statuses[i]]) for i, (n, _, bound) in enumerate(labels)
        ]


def status_table(names: list[str], is_inequality: list[bool], residuals: Array, statuses: Array) -> StatusTable:
    """From a name, a kind, a residual and a status for each part of the residuals. Parts may share a name."""
    shown = list(dict.fromkeys(names))
    while True:
        rows = [name if name in shown else OTHERS for name in names]
        members = {row: np.array(rows) == row for row in rows}
        text = "\n".join(f"{row}\t{_bound(np.array(is_inequality)[own])}" for row, own in members.items()).encode()
        if len(members) <= ROWS and len(text) <= BYTES:
            break
        shown = shown[: min(len(shown), ROWS) - 1]
    table = np.pad(list(members.values()), ((0, ROWS - len(members)), (0, 0)))
    worst = (jnp.where(table, values[None], 0).max(1) for values in (residuals, statuses))
    return StatusTable(jnp.asarray(np.frombuffer(text.ljust(BYTES, b"\0"), np.uint8)), *worst)


def _bound(is_inequality: np.ndarray) -> str:
    return ", ".join("<= 0" if kind else "== 0" for kind in np.unique(is_inequality))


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
    roster: StatusTable
    inner_state: optax.OptState

    def _replace(self, **changes: Array | StatusTable | optax.OptState) -> Self:
        """As in every Optax state."""
        return self.replace(**changes)


def initial_state(inner_state: optax.OptState, is_inequality: list[bool]) -> ProjectionState:
    sizes = {name: jnp.zeros((), jnp.float32) for name in ("residual", "step_length", "force", "fingerprint")}
    counts = {n: jnp.zeros((), jnp.int32) for n in ("steps", "skipped", "unconverged", "unmet", "altered", "kinked")}
    zeros = (jnp.zeros(len(is_inequality), dtype) for dtype in (jnp.float32, jnp.int32))
    roster = status_table([""] * len(is_inequality), is_inequality, *zeros)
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
    violations = linear.split(abs(linear.violated(linear.rows(residuals))))
    worst = jnp.stack([part.max() for part in violations.parts])
    binds = jnp.ones_like(unmet) if binding is None else jnp.stack([p.any() for p in linear.split(binding).parts])
    statuses = jnp.where(unmet, 2, binds.astype(jnp.int32))
    return state.replace(
        residual=worst.max(),
        steps=optax.safe_increment(state.steps),
        unconverged=counted(state.unconverged, ~converged),
        binding=statuses.max() > 0,
        unmet=jnp.where(unmet.any(), optax.safe_increment(state.unmet), 0),
        roster=status_table(problem.names, problem.is_inequality, worst, statuses),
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
        fingerprint=_fingerprint(problem.moved(step)),
    )


def _fingerprint(point: Vector) -> Array:
    return jnp.sum((max(point.parts, key=jnp.size) + 0.5) ** 2)  # Constant on neither a sphere nor a simplex.
