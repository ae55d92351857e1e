"""Whether each constraint holds, and if that is not known, what would settle it."""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np

from alx.diagnostics import estimates
from alx.diagnostics.estimates import Estimate, either, outside
from alx.diagnostics.rule import sides_of
from alx.multipliers.history import FEWEST, History
from alx.multipliers.state import DualState

Status = Literal["slack", "binding", "unknown", "violated"]
STATUSES: tuple[Status, ...] = ("slack", "binding", "unknown", "violated")  # An array has the last that it holds.
SLACK, BINDING, UNKNOWN, VIOLATED = range(4)

MEASURE = "Measure it on all the data, and call report(duals, values)."


@dataclass(frozen=True)
class Verdict:
    """One constraint's line in a report. For an array, the numbers are those of its worst element.

    Attributes:
        status: "slack" or "binding" if it is shown to hold, "violated" if shown to be broken, else "unknown".
        value: The constrained value, or NaN if it has not been measured; for a projection, the worst residual.
        uncertainty: The standard error of `value`: 0 if it is exact; with `confidence`, half its interval.
        bound: The bound, as text.
        multiplier: The present λ; None for a projection, as are the next four.
        interval: The ends between which the value is taken to lie.
        price: λ, averaged over the last tenth of the run: the loss that a unit of the bound costs.
        peak: The greatest violation of any element at any step, against the bound at that step.
        cumulative: The sum over the steps of the worst element's violation, where there was one.
        index: Where the worst element is.
        label: Its name, if the elements have names.
        counts: How many elements have each status.
        reason: For "unknown", why, and what would settle it.
    """

    status: Status
    value: float
    uncertainty: float
    bound: str
    multiplier: float | None = None
    index: tuple[int, ...] = ()
    counts: dict[Status, int] = field(default_factory=dict)
    label: str | None = None
    interval: tuple[float, float] | None = None
    price: float | None = None
    peak: float | None = None
    cumulative: float | None = None
    reason: str = ""


class Evidence(NamedTuple):
    """Each element's estimate and status. `doubts` maps why a status may be unknown to where that applies."""

    estimate: Estimate
    status: Any
    doubts: dict[str, Any]


def _status(state: DualState, estimate: Estimate, tolerance: Any) -> Any:
    """An element holds if its whole interval does, and is violated if none of it does."""
    most, least = outside(state, estimate.low, estimate.high), outside(state, estimate.high, estimate.low)
    broken = ~(least <= tolerance) | (np.isinf(estimate.low) & (estimate.low == estimate.high))
    return np.select([broken, most > tolerance, most >= -tolerance], [VIOLATED, UNKNOWN, BINDING], SLACK)


def by_values(state: DualState, estimate: Estimate, tolerance: Any) -> Evidence:
    doubts = {
        "It has no measurement. Use data that covers every row and group.": np.isnan(estimate.value),
        "It lies from {low:.5g} to {high:.5g}. A sample cannot show an exact equality: "
        "say how near will do, with tolerance=.": state.kind == "equal_to",
        "It lies from {low:.5g} to {high:.5g}. Use more held-out data, or move further inside with "
        "finish(..., confidence=).": True,
    }
    return Evidence(estimate, _status(state, estimate, tolerance), doubts)


def by_history(state: DualState, tolerance: Any) -> Evidence:
    history, count = estimates.readings_of(state)
    # To be feasible every element must pass, so they cannot be lucky one at a time; to be violated, they can.
    alone, among_all = (estimates.of_history(history, count, chances) for chances in (1, sides_of(state)))
    estimate = either(_status(state, alone, tolerance) < UNKNOWN, alone, among_all)
    status = _status(state, estimate, tolerance)
    too_few = count < FEWEST
    in_turns = (status < UNKNOWN) & _outside_in_turns(state, history.latest, count > 0, tolerance)
    doubts = {
        f"It has never been observed. {MEASURE}": count == 0,
        f"It has lately not been finite. {MEASURE}": history.misses >= estimates.STALE,
        f"It has had too few observations to show its noise. {MEASURE}": too_few,
        f"It is inside on average, but on a typical step some element is outside. {MEASURE}": in_turns,
        "It is within noise of its bound: from {low:.5g} to {high:.5g}. " + MEASURE: True,
    }
    status = np.where(too_few | in_turns, UNKNOWN, status)
    # Where there is no level to be noisy about, a reading that is outside counts as it stands.
    latest = estimates.exactly(history.latest)
    as_it_stands = (int(state.clock.steps) < FEWEST) | runs_away(state, history, count)
    broken = as_it_stands & np.isfinite(estimate.value) & (_status(state, latest, tolerance) == VIOLATED)
    return Evidence(either(broken, latest, estimate), np.where(broken, VIOLATED, status), doubts)


def runs_away(state: DualState, history: History, count: Any) -> Any:
    """Whether the last reading is the furthest ever, far beyond recent ones, and the one before led up to it."""
    latest, previous = outside(state, history.latest), abs(outside(state, history.latest - history.change))
    is_record = latest.astype(state.bound.dtype) >= np.asarray(state.summary.reach)
    is_far = latest > 1.5 * np.hypot(outside(state, history.mean), history.spread)
    return is_record & is_far & (latest / 2 < previous) & (previous < latest) & (count >= estimates.FEW)


def _outside_in_turns(state: DualState, latest: Any, seen: Any, tolerance: Any) -> Any:
    """The elements that are outside now, if some element usually is.

    Elements that take turns outside, or that stand for freshly drawn points, look just like noise on their own.
    """
    excess = np.where(seen, outside(state, latest), -np.inf)
    usual_worst = excess.max() + float(state.summary.usual_worst - state.summary.worst)  # Under the present bound.
    return (excess > tolerance) & (usual_worst > 0) & (excess.size > 1)


def worst_of(state: DualState, estimate: Estimate, among: Any) -> tuple[int, ...]:
    """The index of the element that is furthest outside, or has no value."""
    excess = np.nan_to_num(outside(state, estimate.value), nan=np.inf, posinf=np.inf)
    return tuple(map(int, np.unravel_index(np.argmax(np.where(among, excess, -np.inf)), state.shape)))


def label_of(names: Any, shape: tuple[int, ...], index: tuple[int, ...]) -> str | None:
    return None if names is None else str(np.reshape(np.asarray(names, object), shape)[index])


def verdict_of(state: DualState, evidence: Evidence, names: Any) -> Verdict:
    status = evidence.status
    worst = worst_of(state, evidence.estimate, status == status.max())

    def at_worst(array: Any) -> Any:
        return np.broadcast_to(array, state.shape)[worst].item()

    value, error, low, high = map(at_worst, evidence.estimate)
    doubt = next(text for text, applies in evidence.doubts.items() if at_worst(applies))
    bound, symbol = np.asarray(state.bound)[worst], {"at_most": "<=", "at_least": ">=", "equal_to": "=="}
    return Verdict(
        status=STATUSES[status.max()],
        value=value,
        uncertainty=error,
        bound=f"{symbol[state.kind]} {bound:.6g}" if state.kind in symbol else f"[{bound[0]:.6g}, {bound[1]:.6g}]",
        multiplier=at_worst(state.multiplier),
        index=worst,
        counts={label: int(count) for i, label in enumerate(STATUSES) if (count := np.sum(status == i))},
        label=label_of(names, state.shape, worst),
        interval=(low, high),
        price=at_worst(state.history.price),
        peak=float(state.summary.peak),
        cumulative=float(state.summary.cumulative.high),
        reason=doubt.format(low=low, high=high) if status.max() == UNKNOWN else "",
    )
