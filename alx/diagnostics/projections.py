"""The verdict on a projection, and the trouble that its state can show."""

from collections.abc import Iterator, Mapping

import numpy as np
from jax.typing import ArrayLike

from alx.diagnostics.findings import skipped_steps
from alx.diagnostics.verdicts import Verdict
from alx.projection.transformations import SLACK, VIOLATED, ProjectionState, Row


def projection_rows(states: Mapping[str, object]) -> dict[str, Row]:
    """The row of each named constraint of each projection, under the projection's own name."""
    tables = {name: state.roster for name, state in states.items() if isinstance(state, ProjectionState)}
    return {f"{name}/{key}" if key else name: row for name, table in tables.items() for key, row in table.entries()}


def judge_projection(
    name: str, state: ProjectionState, tolerances: Mapping[str, ArrayLike | None]
) -> dict[str, Verdict]:
    """A verdict for each named constraint. One with no tolerance of its own has the projection's."""
    # The residual is that of where the last step should have ended. A rare reset is the user's own business.
    is_altered = state.altered >= max(3, 0.05 * int(state.steps))
    doubts = {
        "It has taken no step.": state.steps == 0,
        "Most steps were skipped.": state.skipped > state.steps,
        "The update is changed afterwards. Put the learning rate, and all else, inside projected.": is_altered,
    }
    doubt = next((f"{doubt} Call the constraint on the parameters." for doubt, holds in doubts.items() if holds), None)

    def verdict(tolerance: ArrayLike | None, bound: str, residual: float, status: int) -> Verdict:
        if doubt:
            return Verdict("unknown", np.nan, np.nan, bound, reason=doubt)
        if status == VIOLATED if tolerance is None else np.greater(residual, tolerance):
            return Verdict("violated", residual, 0.0, bound)
        return Verdict("slack" if status == SLACK else "binding", residual, 0.0, bound)

    rows = projection_rows({name: state})
    return {key: verdict(tolerances[name if tolerances[key] is None else key], *row) for key, row in rows.items()}


def projection_findings(state: ProjectionState, verdicts: dict[str, Verdict]) -> Iterator[str]:
    yield from skipped_steps(state.skipped)
    if count := int(state.unconverged):
        yield f"the solve did not converge on {count} steps. Raise max_iterations, or drop near-duplicate constraints."
    if any(verdict.status == "violated" for verdict in verdicts.values()) and (count := int(state.unmet)) >= 5:
        remedy = "The constraints may be contradictory, or have no gradient here: check that they can all be met."
        if state.fingerprint == 0:
            remedy = "project_gradient never corrects the residual: use projected."
        yield f"not met for the last {count} steps. {remedy}"
