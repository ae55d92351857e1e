"""The verdict on a projection, and the trouble that its state can show."""

from collections.abc import Iterator, Mapping

import numpy as np
from jax.typing import ArrayLike

from alx.diagnostics.findings import skipped_steps
from alx.diagnostics.verdicts import Verdict
from alx.projection.state import ProjectionState, StatusRow


def projection_rows(states: Mapping[str, object]) -> dict[str, StatusRow]:
    """The row of each named constraint of each projection, under the projection's own name."""
    tables = {name: state.roster for name, state in states.items() if isinstance(state, ProjectionState)}
    return {f"{name}/{e.name}" if e.name else name: e for name, table in tables.items() for e in table.entries()}


def judge_projection(
    name: str, state: ProjectionState, tolerances: Mapping[str, ArrayLike | None]
) -> dict[str, Verdict]:
    """A verdict for each named constraint. One with no tolerance of its own has the projection's."""
    doubts = {
        "It has taken no step.": not np.any(state.steps),
        "Most steps were skipped.": np.max(state.skipped) > np.max(state.steps),
        # The residual is that of where the step should have ended.
        "The steps are changed after it.": is_altered(state),
    }
    doubt = next((doubt for doubt, applies in doubts.items() if applies), None)

    def verdict(entry: StatusRow, tolerance: ArrayLike | None) -> Verdict:
        if doubt:
            return Verdict(
                "unknown", np.nan, np.nan, entry.bound, reason=f"{doubt} Call the constraint on the parameters."
            )
        status = entry.status
        if tolerance is not None:
            status = (
                "violated" if np.greater(entry.residual, tolerance) else "slack" if status == "slack" else "binding"
            )
        return Verdict(status, entry.residual, 0.0, entry.bound)

    rows = projection_rows({name: state})
    return {row: verdict(e, tolerances[name if tolerances[row] is None else row]) for row, e in rows.items()}


def is_altered(state: ProjectionState) -> bool:
    """Whether the parameters often fail to follow the updates. A rare reset is the user's own business."""
    return int(np.max(state.altered)) >= max(3, 0.05 * int(np.max(state.steps)))


def is_kinked(state: ProjectionState) -> bool:
    """Whether the run stays at a kink. Crossing one on the way does no harm."""
    return int(np.max(state.kinked)) >= max(10, 0.05 * int(np.max(state.steps)))


def projection_findings(state: ProjectionState, verdicts: dict[str, Verdict]) -> Iterator[str]:
    yield from skipped_steps(state.skipped)
    if is_altered(state):
        yield (
            "the parameters do not end where the projection sends them, so something changes the update afterwards. "
            "Put the learning rate, and everything else, inside projected's optimizer."
        )
    if count := np.max(state.unconverged):
        yield f"the solve did not converge on {count} steps. Raise max_iterations, or drop near-duplicate constraints."
    if is_kinked(state):
        yield (
            f"the constraint bent sharply within {np.max(state.kinked)} steps, as at a kink of abs, max, or an L1 or "
            "spectral norm, and there the run stops short of its optimum. For an L1 ball, use "
            "optax.projections.projection_l1_ball after each step; for a spectral norm, clip the singular values; "
            "for max or abs, return each piece as an inequality; or use a multiplier. If the constraint is smooth, "
            "lower the learning rate."
        )
    if any(verdict.status == "violated" for verdict in verdicts.values()) and (count := np.max(state.unmet)) >= 5:
        remedy = "The constraints may be contradictory, or have no gradient here: check that they can all be met."
        if not np.any(state.fingerprint):
            remedy = "project_gradient never corrects the residual: use projected."
        yield f"not met for the last {count} steps. {remedy}"
