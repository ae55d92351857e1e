"""Whether each constraint holds."""

from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from alx.diagnostics.readings import default_tolerance, excess, measured_rows
from alx.multipliers.history import recent_rate
from alx.multipliers.sides import least_side
from alx.multipliers.state import DualState

Status = Literal["slack", "binding", "violated", "unknown"]
STATUSES: tuple[Status, ...] = ("unknown", "slack", "binding", "violated")
UNKNOWN, SLACK, BINDING, VIOLATED = range(4)
FEW = 20  # Observations that it takes to measure noise.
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
    """What is known about each element of a dual state, as NumPy arrays."""

    value: Any
    error: Any
    status: Any


def weigh(name: str, state: DualState, given: Any, tolerance: Any) -> Evidence:
    """Judge the values given, or else the recent observations."""
    history, count = state.history, np.asarray(least_side(state.kind, state.window.observations), np.float32)
    tolerance = np.asarray(default_tolerance(state) if tolerance is None else tolerance)
    rate = recent_rate(np.maximum(count, 1))  # type: ignore[arg-type]
    value, error = np.asarray(history.mean), np.asarray(history.spread) * np.sqrt(rate / (2 - rate))
    known = (count > 0) & (np.asarray(history.misses) < STALE)
    if given is not None:
        measured = measured_rows(name, state, given)
        value, known = np.asarray(measured.value), np.asarray(measured.weight) > 0
        if measured.index is not None:
            value, known = (_scatter(state, np.asarray(measured.index), rows) for rows in (value, known))
        error = np.zeros_like(value)
    outside, margin = np.asarray(excess(state, value)), tolerance + 3 * error  # type: ignore[arg-type]
    return Evidence(value, error, np.select([~known, outside < -margin, outside <= margin], [0, 1, 2], VIOLATED))


def _scatter(state: DualState, index: Any, rows: Any) -> Any:
    whole = np.zeros((len(state.bound) + 1, *rows.shape[1:]), rows.dtype)  # The extra row takes spare entries.
    whole[index] = rows
    return whole[:-1]


def judge_dual(state: DualState, evidence: Evidence) -> Verdict:
    status, error = evidence.status, evidence.error
    outside = np.nan_to_num(excess(state, evidence.value), nan=np.inf)
    worst = np.unravel_index(np.argmax(np.where(status == status.max(), outside, -np.inf)), state.shape)
    bound = np.asarray(state.bound)[worst]
    symbol = {"at_most": "<=", "at_least": ">=", "equal_to": "=="}.get(state.kind)
    known = status.max() != UNKNOWN
    return Verdict(
        status=STATUSES[status.max()],
        value=float(evidence.value[worst]) if known else np.nan,
        uncertainty=float(error[worst]) if known else np.nan,
        bound=f"{symbol} {bound:.6g}" if symbol else f"[{bound[0]:.6g}, {bound[1]:.6g}]",
        multiplier=float(np.asarray(state.multiplier)[worst]),
        index=tuple(map(int, worst)),
        counts={label: int(count) for i, label in enumerate(STATUSES) if (count := np.sum(status == i))},
    )
