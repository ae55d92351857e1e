"""Trouble that a report can recognise, each kind with its remedy."""

from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np

from alx.diagnostics.verdicts import VIOLATED, Evidence, is_creeping, is_diverging
from alx.multipliers.state import DualState

PATIENCE = 200  # Observations before a lasting violation is more than a start from outside.


def dual_findings(state: DualState, evidence: Evidence) -> Iterator[str]:
    ledger = evidence.ledger
    multiplier = abs(evidence.multiplier)
    always_out = abs(ledger.streak) >= 0.9 * ledger.observations
    # A run that starts inside needs time to cross the bound before λ even begins.
    mature = (ledger.observations >= np.where(always_out, PATIENCE, 3 * PATIENCE)) & (ledger.updates >= 5)
    # No new low for a third of the run. After a crossing the low is 0, so then v must also have stopped falling.
    level = (abs(ledger.mean) > 0.9 * ledger.past_size) | always_out
    stays = (ledger.since_least > ledger.observations / 3) & level | is_creeping(ledger, evidence.multiplier)
    if np.any(stuck := mature & (evidence.status == VIOLATED) & stays & (ledger.past_multiplier > 0)):
        cap = np.inf if state.method.max_multiplier is None else np.min(state.method.max_multiplier)
        growing = np.any(stuck & (multiplier > 1.05 * ledger.past_multiplier))
        course = "is at its cap" if multiplier.max() >= cap else "keeps growing" if growing else "has grown"
        yield (
            f"the multiplier {course} while the violation stays. The constraint may be infeasible: loosen the "
            "bound. Or it has no gradient: check that the penalty is in the loss, and give a hard value a surrogate."
        )
    if np.any(is_diverging(ledger) & (evidence.status == VIOLATED) & (abs(ledger.last) > 4 * ledger.past_size)):
        yield "the violation is growing fast. If that goes on, the run has diverged: lower the learning rate."
    if np.any(mature & _oscillates(ledger, evidence.tolerance)):
        yield (
            "the value oscillates around the bound. Lower or decay the learning rate; with a method other than "
            "auto, lower its dual step or add a proportional term."
        )
    never_falls = np.all(state.method.admit(-jnp.ones(())) >= 0)
    if never_falls and np.any(mature & (evidence.status != VIOLATED) & (multiplier > 1.05 * ledger.past_multiplier)):
        yield "the multiplier keeps rising though the constraint holds: relax=False ratchets on noise. Use relax=True."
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


def _oscillates(ledger: Any, tolerance: Any) -> Any:
    amplitude = np.hypot(ledger.mean, ledger.spread)
    crossing = (ledger.swings >= 4) & (abs(ledger.streak) < ledger.observations / 3)
    smooth = ledger.spread > 1.5 * ledger.jitter  # Noise alone gives spread = jitter / √2.
    lasting = amplitude > np.maximum(10 * tolerance, 0.3 * ledger.past_size)
    return crossing & smooth & lasting & (ledger.past_multiplier > 0)


def skipped_steps(skipped: Any) -> Iterator[str]:
    if count := np.max(skipped):
        yield (
            f"skipped {count} steps on which the constraint or a gradient was not finite. "
            "Look for NaNs there, as from sqrt, log or a norm at 0."
        )
