"""The verdict on a projection, and the trouble that its state can show."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from alx.diagnostics.findings import skipped_steps
from alx.diagnostics.verdicts import Verdict
from alx.projection.state import ProjectionState


def judge_projection(state: ProjectionState, tolerance: Any) -> Verdict:
    residual = float(np.max(state.residual))
    # The residual is that of where the step should have ended, so it says nothing if steps are altered.
    if not np.any(state.steps) or is_altered(state) or np.max(state.skipped) > np.max(state.steps):
        return Verdict("unknown", np.nan, np.nan, "== 0")
    violated = np.any(state.unmet) if tolerance is None else residual > tolerance
    return Verdict("violated" if violated else "binding" if np.any(state.binding) else "slack", residual, 0.0, "== 0")


def is_altered(state: ProjectionState) -> bool:
    """Whether the parameters often fail to follow the updates. A rare reset is the user's own business."""
    return bool(np.max(state.altered) >= max(3, 0.05 * np.max(state.steps)))


def projection_findings(state: ProjectionState, verdict: Verdict) -> Iterator[str]:
    yield from skipped_steps(state.skipped)
    if is_altered(state):
        yield (
            "the parameters do not end where the projection sends them, so something changes the update afterwards. "
            "Put the learning rate, and everything else, inside projected's optimizer."
        )
    if count := np.max(state.unconverged):
        yield f"the solve did not converge on {count} steps. Raise max_iterations, or drop near-duplicate constraints."
    if verdict.status == "violated" and (count := np.max(state.unmet)) >= 5:
        remedy = "The constraints may be contradictory, or have no gradient here: check that they can all be met."
        if not np.any(state.fingerprint):
            remedy = "project_gradient never corrects the residual: use projected."
        yield f"not met for the last {count} steps. {remedy}"
