"""Whether each constraint holds."""

from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from alx._trees import unpack
from alx.diagnostics.readings import default_tolerance, excess_of, measured_rows, value_of
from alx.multipliers.ledger import Ledger, recent_rate
from alx.multipliers.state import DualState, cells_of
from alx.projection.state import ProjectionState

Status = Literal["slack", "binding", "violated", "unknown"]
STATUSES: tuple[Status, ...] = ("unknown", "slack", "binding", "violated")
UNKNOWN, SLACK, BINDING, VIOLATED = range(4)
STALE = 5  # Non-finite observations in a row after which the earlier ones say nothing about the present.


@dataclass(frozen=True)
class Verdict:
    """One constraint's line in a report. For an array, the numbers are those of its worst element.

    Attributes:
        status: "slack", "binding" or "violated"; "unknown" if there is nothing to judge.
        value: The constrained value; for a projection, the worst residual.
        uncertainty: The standard error of `value`; 0 for a value given to `report`.
        bound: The bound, as text.
        multiplier: λ; None for a projection.
        index: Where the worst element is.
        counts: How many elements have each status.
    """

    status: Status
    value: float
    uncertainty: float
    bound: str
    multiplier: float | None = None
    index: tuple[int, ...] = ()
    counts: dict[Status, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Evidence:
    """What is known about each cell of a dual state, as NumPy arrays."""

    ledger: Any
    violation: Any
    error: Any
    tolerance: Any
    status: Any


def recent_violation(ledger: Any) -> tuple[Any, Any]:
    """The best estimate of the present violation, and its standard error."""
    noise = ledger.jitter / np.sqrt(2)
    rate = recent_rate(np.maximum(ledger.observations, 1))
    error = np.maximum(ledger.spread, noise) * np.sqrt(rate / (2 - rate))
    # A mean lags. That matters when v moves by more than its noise, and then the last value is better.
    moving = ledger.spread > 3 * ledger.jitter
    # Noise would have crossed the bound by now, so whatever v is doing, it is on this side.
    one_sided = abs(ledger.streak) >= np.minimum(ledger.observations, 20)
    violation = np.where(moving | (one_sided & (abs(ledger.mean) < 4 * error)), ledger.last, ledger.mean)
    error = np.where(moving, noise, error)
    return violation, np.where(one_sided, np.minimum(error, abs(violation) / 4), error)


def weigh(name: str, state: DualState, given: Any, tolerance: Any) -> Evidence:
    """Judge the values given, or else the recent observations."""
    ledger: Any = unpack(Ledger, np.asarray(state.ledger))
    violation, error = recent_violation(ledger)
    known = (ledger.observations > 0) & (ledger.misses < STALE)
    # A constraint that λ is pushing on binds if it is as near its bound as the training noise let it get.
    play = 3 * np.where(np.asarray(cells_of(state).multiplier) != 0, error, 0)
    if given is not None:
        measured = measured_rows(name, state, given)
        violation, known = np.asarray(measured.value), np.asarray(measured.weight) > 0
        if measured.index is not None:
            violation, known = (
                _scatter(state, np.asarray(measured.index), rows) for rows in (violation, known)
            )
        error = np.zeros_like(violation)
    tolerance = np.asarray(default_tolerance(state, ledger.peak) if tolerance is None else tolerance)
    excess, margin = excess_of(state, violation), tolerance + 3 * error
    status = np.select(
        [~known, excess < -np.maximum(margin, play), excess <= margin], [UNKNOWN, SLACK, BINDING], VIOLATED
    )
    return Evidence(ledger, violation, error, tolerance, status)


def _scatter(state: DualState, index: Any, rows: Any) -> Any:
    whole = np.zeros(
        (len(state.bound) + 1, *rows.shape[1:]), rows.dtype
    )  # The extra row takes spare entries.
    whole[index] = rows
    return whole[:-1]


def judge_dual(state: DualState, evidence: Evidence) -> Verdict:
    status, error = evidence.status, evidence.error
    excess = np.nan_to_num(excess_of(state, evidence.violation), nan=np.inf)
    if state.kind == "between":
        status, error, excess = status.max(-1), error.max(-1), excess.max(-1)
    worst = np.unravel_index(np.argmax(np.where(status == status.max(), excess, -np.inf)), state.shape)
    bound = np.asarray(state.bound)[worst]
    symbol = {"at_most": "<=", "at_least": ">=", "equal_to": "=="}.get(state.kind)
    known = status.max() != UNKNOWN
    return Verdict(
        status=STATUSES[status.max()],
        value=float(np.asarray(value_of(state, evidence.violation))[worst]) if known else np.nan,
        uncertainty=float(error[worst]) if known else np.nan,
        bound=f"{symbol} {bound:.6g}" if symbol else f"[{bound[0]:.6g}, {bound[1]:.6g}]",
        multiplier=float(np.asarray(state.multiplier)[worst]),
        index=tuple(map(int, worst)),
        counts={label: int(count) for i, label in enumerate(STATUSES) if (count := np.sum(status == i))},
    )


def judge_projection(state: ProjectionState, tolerance: Any) -> Verdict:
    residual = float(np.max(state.residual))
    # The residual is that of where the step should have ended, so it says nothing if steps are altered.
    if not np.any(state.steps) or is_altered(state) or np.max(state.skipped) > np.max(state.steps):
        return Verdict("unknown", np.nan, np.nan, "== 0")
    violated = np.any(state.unmet) if tolerance is None else residual > tolerance
    return Verdict(
        "violated" if violated else "binding" if np.any(state.binding) else "slack", residual, 0.0, "== 0"
    )


def is_altered(state: ProjectionState) -> bool:
    """Whether the parameters often fail to follow the updates. A rare reset is the user's own business."""
    return bool(np.max(state.altered) >= max(3, 0.05 * np.max(state.steps)))
