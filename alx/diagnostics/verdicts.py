"""Whether each constraint holds."""

from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from alx._trees import unpack
from alx.diagnostics.readings import default_tolerance, excess_of, measured_rows, value_of
from alx.multipliers.ledger import Ledger, past_rate, recent_rate
from alx.multipliers.state import DualState, cells_of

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
    """What is known about each cell of a dual state, as NumPy arrays."""

    ledger: Any
    multiplier: Any
    violation: Any
    error: Any
    tolerance: Any
    status: Any


def _standard_error(ledger: Any, rate: Any) -> Any:
    return np.maximum(ledger.spread, ledger.jitter / np.sqrt(2)) * np.sqrt(rate / (2 - rate))


def is_diverging(ledger: Any) -> Any:
    """Whether |v| is near its record and far above its past. Its spread is then not noise."""
    swelling = np.hypot(ledger.mean, ledger.spread) > 1.5 * ledger.past_size
    return swelling & (abs(ledger.last) >= ledger.peak / 2) & (ledger.observations >= FEW)


def is_creeping(ledger: Any, multiplier: Any) -> Any:
    """Whether λ keeps pushing on a violation that only a long mean can tell from noise."""
    count = np.maximum(ledger.observations, 1)
    lasting = abs(ledger.past_mean) > 3 * _standard_error(ledger, past_rate(count))
    error = _standard_error(ledger, recent_rate(count))
    present = abs(ledger.mean - ledger.past_mean) < 2 * error
    clear = abs(ledger.mean) > 2 * error
    growing = abs(multiplier) > 1.15 * ledger.past_multiplier
    return lasting & present & (np.sign(ledger.past_mean) == np.sign(multiplier)) & (growing | clear)


def recent_violation(ledger: Any, multiplier: Any) -> tuple[Any, Any]:
    """The best estimate of the present violation, and its standard error."""
    count = np.maximum(ledger.observations, 1)
    error = _standard_error(ledger, recent_rate(count))
    # Noise would have crossed the bound by now, so whatever v is doing, it is on this side.
    one_sided = abs(ledger.streak) >= np.clip(count / 2, np.minimum(count, 8), FEW)
    cases = [
        (is_diverging(ledger) & (abs(ledger.last) == ledger.peak), ledger.last, 0 * error),
        (ledger.spread > 3 * ledger.jitter, ledger.last, ledger.jitter / np.sqrt(2)),  # A mean would lag.
        (one_sided & (abs(ledger.mean) < 4 * error), ledger.last, error),
        (is_creeping(ledger, multiplier), ledger.past_mean, _standard_error(ledger, past_rate(count))),
    ]
    conditions, values, errors = zip(*cases, strict=True)
    violation, error = np.select(conditions, values, ledger.mean), np.select(conditions, errors, error)
    return violation, np.where(one_sided, np.minimum(error, abs(violation) / 4), error)


def weigh(name: str, state: DualState, given: Any, tolerance: Any) -> Evidence:
    """Judge the values given, or else the recent observations."""
    ledger: Any = unpack(Ledger, np.asarray(state.ledger))
    multiplier = np.asarray(cells_of(state).multiplier)
    tolerance = np.asarray(default_tolerance(state, ledger.peak) if tolerance is None else tolerance)
    violation, error = recent_violation(ledger, multiplier)
    # A constraint that λ is pushing on binds if it is as near its bound as the training noise let it get.
    play = 3 * np.where(multiplier != 0, error, 0)
    if given is None:
        # Too short or too wild a history gives no measure of noise to excuse anything with.
        excused = (abs(violation) <= tolerance + 3 * error) & (error > tolerance)
        unsure = excused & ((ledger.observations < FEW) | is_diverging(ledger))
        known = (ledger.observations > 0) & (ledger.misses < STALE) & ~unsure
    else:
        measured = measured_rows(name, state, given)
        violation, known = np.asarray(measured.value), np.asarray(measured.weight) > 0
        if measured.index is not None:
            violation, known = (_scatter(state, np.asarray(measured.index), rows) for rows in (violation, known))
        error = np.zeros_like(violation)
    excess, margin = excess_of(state, violation), tolerance + 3 * error
    inside = excess < -np.maximum(margin, play)
    status = np.select([~known, inside, excess <= margin], [UNKNOWN, SLACK, BINDING], VIOLATED)
    return Evidence(ledger, multiplier, violation, error, tolerance, status)


def _scatter(state: DualState, index: Any, rows: Any) -> Any:
    whole = np.zeros((len(state.bound) + 1, *rows.shape[1:]), rows.dtype)  # The extra row takes spare entries.
    whole[index] = rows
    return whole[:-1]


def judge_dual(state: DualState, evidence: Evidence) -> Verdict:
    status, error = evidence.status, evidence.error
    excess = np.nan_to_num(excess_of(state, evidence.violation), nan=np.inf)
    if state.kind == "between":
        # One side that holds says nothing if the other is unknown.
        status = np.where((status.min(-1) == UNKNOWN) & (status.max(-1) != VIOLATED), UNKNOWN, status.max(-1))
        error, excess = error.max(-1), excess.max(-1)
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
