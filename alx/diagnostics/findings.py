"""Trouble that a report can recognise, each kind with its remedy."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from alx.diagnostics.verdicts import Evidence
from alx.multipliers.state import DualState


def dual_findings(state: DualState, evidence: Evidence) -> Iterator[str]:
    ledger = state.window
    if ledger.observations.any() and not ledger.updates.any():
        yield (
            f"observed {ledger.observations.max():.0f} times but never updated. "
            "Give observe an update_examples that the run reaches, or force=True."
        )
    if skipped := np.max(state.skipped):
        yield (
            f"skipped {skipped:.0f} observations that were not finite or had an index out of range. "
            "If the run has diverged, lower the learning rate. If a batch lacks a group, give it a weight of 0."
        )


def skipped_steps(skipped: Any) -> Iterator[str]:
    if count := np.max(skipped):
        yield (
            f"skipped {count} steps on which the constraint or a gradient was not finite. "
            "Look for NaNs there, as from sqrt, log or a norm at 0."
        )
