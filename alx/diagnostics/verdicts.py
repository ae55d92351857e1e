"""Whether each constraint holds: an interval for each element's value, its status, and what would settle it.

docs/verdict.md states the rule. `python -m benchmarks.verdicts` measures what its constants achieve.
"""

import dataclasses
import decimal
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from scipy import special

from alx._arrays import PyTree
from alx.diagnostics.rule import sides_of, tolerance_of, values_of
from alx.measurement.measurement import Measurement, from_probabilities
from alx.measurement.uncertainty import interval, rows_needed
from alx.multipliers.history import FIFTH, History, level_rate, rate_of
from alx.multipliers.sides import excess_over, least_side
from alx.multipliers.state import DualState
from alx.projection import transformations
from alx.projection.transformations import ProjectionState, Row

Numbers = np.ndarray | Array

ALPHA = 0.023  # Each end's chance of error for one element: two standard deviations.
MEAN_ERRORS = 4  # The margin of `mean`, in standard errors. It is generous, since the error is itself estimated.
UNSEEN = 3  # The number of rare events that the last fifth of the run may be short of.
LEVEL_ERRORS = 6  # The margin of `level`, whose error is underestimated if the noise is very slow.
ROUGHNESSES = 24  # The margin of `latest`. It is four deviations of noise with a correlation of 0.99.
OUTLIER = 4  # A value is an outlier if it is this many times the noise from the level.
SHORT_RUN = 60  # A run of this many steps has hardly shown its noise, so some margins are doubled.

Status = Literal["slack", "binding", "unknown", "violated"]
STATUSES: tuple[Status, ...] = ("slack", "binding", "unknown", "violated")  # An array has the last that it holds.
SLACK, BINDING, UNKNOWN, VIOLATED = range(4)

FEWEST = 5  # The observations that it takes to see whether they are noisy.
CONVERGED = 0.02  # A last change within this share of the default tolerance shows that the values are exact.
STALE = 5  # After this many steps in a row with a value that is not finite, earlier values say nothing of the present.
ONE_CLASS_STEPS = 30  # In so many batches of 32, a class of 1% goes unpredicted once in 15,000 runs.
MEASURE = "Measure it on all the data, and call report(duals, values)."


class Estimate(NamedTuple):
    """A value with its standard error and its interval. Where nothing is known, they are NaN and (−∞, ∞)."""

    value: Numbers
    error: Numbers
    low: Numbers
    high: Numbers

    @classmethod
    def around(cls, value: Numbers, error: Numbers, margin: Numbers) -> "Estimate":
        return cls(value, error, value - margin, value + margin)

    @classmethod
    def exactly(cls, value: Numbers) -> "Estimate":
        return cls(value, np.zeros_like(value), value, value)

    def where(self, condition: Numbers, other: tuple = (np.nan, np.nan, -np.inf, np.inf)) -> "Estimate":
        return Estimate(*(np.where(condition, *pair) for pair in zip(self, other, strict=True)))

    def narrowed_by(self, recent: "Estimate") -> "Estimate":
        """What both intervals allow; or the more recent one alone, if it shows that the value has moved."""
        low, high = np.maximum(self.low, recent.low), np.minimum(self.high, recent.high)
        value, error, _, _ = recent.where(recent.error <= self.error, self)
        agree = (recent.low <= self.value) & (self.value <= recent.high)
        return Estimate(np.clip(value, low, high), error, low, high).where(agree, recent)


def of_history(h: History, count: np.ndarray, chances: int, sides: int) -> Estimate:
    """The interval of the mean, narrowed by those of the level and of the latest value. `h` holds NumPy arrays.

    The margins grow with the number of `chances` that there are to be wrong. It also takes more to show a move
    among many `sides` of constraints, since some level is then always far from its mean.
    """
    widening, among_sides = special.ndtri(ALPHA / np.array([chances, sides])) / special.ndtri(ALPHA)
    slow, fast, spread = rate_of(FIFTH, count), level_rate(count), np.hypot(h.noise, h.wander)
    caution = 1 + SHORT_RUN / np.maximum(count, SHORT_RUN / 2)
    # For independent Gaussian noise this is the noise itself. It is more for noise that persists, and for rare events
    # it is half the size of one.
    swing = h.noise * np.maximum(quotient(2 * h.noise, h.roughness), 1)

    # The first error is for independent noise, and the second for noise whose correlation decays exponentially.
    error = np.maximum(h.noise * np.sqrt(slow / 2), h.wander * np.sqrt(slow / fast) * quotient(spread, h.noise))
    # The present value may be wherever the level wanders, however well the mean is known.
    margin = np.maximum(widening * MEAN_ERRORS * error, 2 * h.wander) + widening * caution * UNSEEN * slow * 2 * swing
    mean = Estimate.around(h.mean, error, np.maximum(margin, abs(h.level - h.mean)))

    error = swing * np.sqrt(fast / 2)
    level = Estimate.around(h.level, error, widening**2 * caution * LEVEL_ERRORS * error)
    # A level that has left the mean's margin may not have caught up with the value yet, so allow for twice the move.
    has_moved, ahead = abs(h.level - h.mean) > among_sides * margin, 2 * (h.level - h.mean)
    moving = level._replace(low=level.low + np.minimum(ahead, 0), high=level.high + np.maximum(ahead, 0))
    estimate = moving.where(has_moved, mean.narrowed_by(level))

    # An outlier may be a rare event, or the start of a jump that the level does not show yet. So allow for both.
    jumping = estimate._replace(low=np.minimum(estimate.low, h.latest), high=np.maximum(estimate.high, h.latest))
    latest = Estimate.around(h.latest, h.roughness, widening**2 * ROUGHNESSES * h.roughness)
    return jumping.where(abs(h.latest - h.level) > among_sides * OUTLIER * h.noise, estimate.narrowed_by(latest)).where(
        count > 0
    )


def quotient(numerator: Numbers, denominator: Numbers) -> np.ndarray:
    return np.divide(numerator, denominator, out=np.zeros_like(numerator), where=denominator > 0)


def of_values(name: str, state: DualState, given: PyTree, alpha: float | None) -> Estimate:
    """The values as exact or, given `alpha`, as a sample. A repeated row has the mean of its entries' ends."""
    value, measured = map(np.asarray, values_of(name, state, given))
    if alpha is None:
        return Estimate.exactly(value).where(measured)
    low, high = interval(given, alpha, name)
    if given.index is not None:
        low, high = (np.asarray(values_of(name, state, given.replace(value=end))[0]) for end in (low, high))
    return Estimate(value, (high - low) / 2, low, high).where(measured)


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
        price: λ, averaged over the last tenth of the run: the loss that a unit of the bound costs. With a surrogate,
            it is the cost of a unit of the surrogate, which may be several times less.
        peak: The greatest violation of any element at any step, against the bound at that step.
        cumulative: The sum over the steps of the worst element's violation, where there was one.
        index: Where the worst element is.
        label: Its name, if the elements have names.
        counts: How many elements have each status.
        reason: For "unknown", why, and what would settle it. With `confidence`, also for "violated".
        certified: With `confidence`, the range that holds every element: the tightest bound that the sample certifies.
        rows_needed: With `confidence`, how many more rows each group needs before the bound can be certified.
        elements: The columns of `Report.audit`, as arrays in the state's shape.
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
    certified: tuple[float, float] | None = None
    rows_needed: dict[str, int] = field(default_factory=dict)
    elements: dict[str, Any] = field(default_factory=dict, repr=False, compare=False)


class Evidence(NamedTuple):
    """Each element's estimate, status and count. `doubts` maps each reason for "unknown" to where it applies."""

    estimate: Estimate
    status: np.ndarray
    counts: ArrayLike
    doubts: dict[str, ArrayLike]


def outside(state: DualState, low: Numbers, high: Numbers | None = None) -> np.ndarray:
    """The excess of a value, or of the worst point from `low` to `high`."""
    return excess_over(state.kind, np.asarray(state.bound, float), low, high)


def history_of(state: DualState) -> tuple[History, np.ndarray]:
    """The history in float64, and how many observations each element has had."""
    count = least_side(state.kind, state.window.observations)
    return jax.tree.map(lambda array: np.asarray(array, float), (state.history, count))


def _status(state: DualState, estimate: Estimate, tolerance: Numbers) -> np.ndarray:
    """An element holds if its whole interval does, and is violated if none of it does."""
    most, least = outside(state, estimate.low, estimate.high), outside(state, estimate.high, estimate.low)
    broken = ~(least <= tolerance) | (np.isinf(estimate.low) & (estimate.low == estimate.high))
    return np.select([broken, most > tolerance, most >= -tolerance], [VIOLATED, UNKNOWN, BINDING], SLACK)


def by_values(state: DualState, estimate: Estimate, measured: Measurement, tolerance: Numbers) -> Evidence:
    is_meaningless, status = bool(from_probabilities(measured)), _status(state, estimate, tolerance)
    doubts = {
        "Its logits all lie from 0 to 1, as probabilities do. Pass the scores before the sigmoid.": is_meaningless,
        "It has no measurement. Use data that covers every row and group.": np.isnan(estimate.value),
        "The sample is too small for its skew, or does not vary. Give alx.mean the values' range, with within=.": (
            outside(state, estimate.low, estimate.high) == np.inf
        ),
        "It lies from {low:.5g} to {high:.5g}. A sample cannot show an exact equality: "
        "say how near will do, with tolerance=.": state.kind == "equal_to",
        "It lies from {low:.5g} to {high:.5g}.": True,
    }
    count = np.nan if measured.weight is None or measured.index is not None else measured.weight
    if measured.tally is not None and (moments := jax.device_get(measured.tally.moments)):
        count = np.round(moments.rows / moments.unit).sum(-1).min(-1)
    return Evidence(estimate, np.where(is_meaningless, UNKNOWN, status), count, doubts)


def by_history(state: DualState, tolerance: Numbers) -> Evidence:
    history, count = history_of(state)
    latest = Estimate.exactly(history.latest)
    # To be feasible every element must pass, so they cannot be lucky one at a time; to be violated, they can.
    alone, among_all = (
        latest.where(_has_converged(state, history, chances), of_history(history, count, chances, sides_of(state)))
        for chances in (1, sides_of(state))
    )
    is_stale = state.summary.misses >= STALE
    estimate = alone.where(_status(state, alone, tolerance) < UNKNOWN, among_all).where(~is_stale)
    status = _status(state, estimate, tolerance)
    # Elements that take turns outside, or that stand for freshly drawn points, look like noise one at a time.
    usual_worst = np.max(outside(state, history.level), where=count > 0, initial=-np.inf) + state.summary.scatter
    in_turns = (outside(state, history.latest) > tolerance) & (usual_worst > 0) & (count.size > 1)
    is_constant = predicts_one_class(state)
    doubts = {
        f"It has never been observed. {MEASURE}": count == 0,
        f"It has lately not been finite. {MEASURE}": is_stale,
        f"It has had too few observations to show its noise. {MEASURE}": count < FEWEST,
        f"It has lately been measured on predictions of one class. {MEASURE}": is_constant,
        f"It may be inside on average, but on a typical step some element is outside. {MEASURE}": in_turns,
        "It is within noise of its bound: from {low:.5g} to {high:.5g}. " + MEASURE: True,
    }
    status = np.where(count < FEWEST, UNKNOWN, np.where(is_constant | in_turns, np.maximum(status, UNKNOWN), status))
    # At the very start, and in a run that diverges, there is no noise to allow for. A value outside is then violated.
    as_it_stands = (state.clock.steps < FEWEST) | diverges(state)
    broken = as_it_stands & np.isfinite(estimate.value) & (_status(state, latest, tolerance) == VIOLATED)
    return Evidence(latest.where(broken, estimate), np.where(broken, VIOLATED, status), count, doubts)


def _has_converged(state: DualState, h: History, chances: int) -> np.ndarray:
    """Whether the last two different values are closer than noise that matters would often leave them.

    Values away from the bound must also share four digits, since the tiny values between rare events do not.
    """
    tolerance, change = np.asarray(tolerance_of(state)), abs(h.change)
    is_settled = (abs(outside(state, h.latest)) <= tolerance) | (change <= 1e-4 * abs(h.latest))
    return is_settled & (change > 0) & (change <= CONVERGED * tolerance / chances)


def predicts_one_class(state: DualState) -> bool:
    return bool(state.summary.one_class >= np.clip(state.clock.steps, 1, ONE_CLASS_STEPS))


def diverges(state: DualState) -> np.ndarray:
    """Whether the latest value is the furthest ever, far beyond recent ones, and the one before led up to it."""
    h, count = history_of(state)
    latest, previous = outside(state, h.latest), abs(outside(state, h.latest - h.change))
    is_record = latest.astype(state.bound.dtype) >= state.summary.reach
    is_far = latest > 1.5 * np.hypot(outside(state, h.mean), np.hypot(h.noise, h.wander))
    return is_record & is_far & (latest / 2 < previous) & (previous < latest) & (count >= 4 * FEWEST)


def worst_of(state: DualState, estimate: Estimate, among: Numbers | bool) -> tuple[int, ...]:
    """The index of the element that is furthest outside, or has no value."""
    excess = np.nan_to_num(outside(state, estimate.value), nan=np.inf, posinf=np.inf)
    return tuple(map(int, np.unravel_index(np.argmax(np.where(among, excess, -np.inf)), state.shape)))


def verdict_of(state: DualState, evidence: Evidence, names: Any) -> Verdict:
    status = evidence.status
    worst = worst_of(state, evidence.estimate, status == status.max())

    def at_worst(array: ArrayLike) -> Any:
        return np.broadcast_to(array, state.shape)[worst].item()

    value, error, low, high = map(at_worst, evidence.estimate)
    doubt = next(text for text, applies in evidence.doubts.items() if at_worst(applies))
    labels = None if names is None else np.reshape(np.asarray(names, object), state.shape)
    elements = evidence.estimate._asdict() | {"count": evidence.counts, "multiplier": state.multiplier}
    return Verdict(
        status=STATUSES[status.max()],
        value=value,
        uncertainty=error,
        bound=_bound_text(state.kind, *np.broadcast_to(np.asarray(state.bound)[worst], 2)),
        multiplier=at_worst(state.multiplier),
        index=worst,
        counts={label: int(count) for i, label in enumerate(STATUSES) if (count := np.sum(status == i))},
        label=None if labels is None else str(labels[worst]),
        interval=(low, high),
        price=at_worst(state.history.price),
        peak=float(state.summary.peak),
        cumulative=float(state.summary.cumulative),
        reason=doubt.format(low=low, high=high) if status.max() == UNKNOWN else "",
        elements=elements | {"element": labels, "status": np.array(STATUSES, object)[status]},
    )


def _bound_text(kind: str, low: float, high: float) -> str:
    texts = {"at_most": f"<= {high:.6g}", "at_least": f">= {low:.6g}", "equal_to": f"== {low:.6g}"}
    return texts.get(kind, f"[{low:.6g}, {high:.6g}]")


def with_what_a_sample_shows(
    verdict: Verdict, state: DualState, evidence: Evidence, measured: Measurement, tolerance: Numbers, alpha: float
) -> Verdict:
    """Add the tightest bound that the sample certifies and, if the claim cannot be made, the rows that it lacks."""
    value, _, low, high = evidence.estimate
    if from_probabilities(measured):
        return verdict
    certified, needed, text = (float(low.min()), float(high.max())), {}, [verdict.reason]
    if evidence.status.max() >= UNKNOWN and np.isfinite(outside(state, *np.array(certified))).all():
        down, up = (decimal.Context(3, rounding) for rounding in (decimal.ROUND_FLOOR, decimal.ROUND_CEILING))
        rounded = float(down.create_decimal(certified[0])), float(up.create_decimal(certified[1]))
        kind = "between" if state.kind == "equal_to" else state.kind
        text.append(f"The tightest bound that this sample can certify is {_bound_text(kind, *rounded)}.")
    is_open, is_outside = (evidence.status == UNKNOWN) & np.isfinite(value), outside(state, value) > tolerance
    if verdict.status == "unknown" and measured.tally is not None and measured.standard_error is None:
        # The allowed range. For a value that is outside a range with two ends, it is moved to have that at its middle.
        ends = np.moveaxis(np.reshape(np.asarray(state.bound), (*state.shape, -1)), -1, 0)
        shift = np.where(is_outside & (state.kind in ("between", "equal_to")), value - np.mean(ends, 0), 0)
        floor = np.where(state.kind == "at_most", -np.inf, ends[0] + shift - tolerance)
        ceiling = np.where(state.kind == "at_least", np.inf, ends[-1] + shift + tolerance)
        needed = rows_needed(measured, alpha, is_open, floor, ceiling)
    if needed:
        lacks = ", ".join(f"{rows:,} in {group}" for group, rows in list(needed.items())[:5])
        text.append(f"The claim needs more held-out data, about this many more rows: {lacks}.")
    if np.any(is_open & is_outside):
        text.append("The value on this sample is outside, so more rows alone will not do.")
    return dataclasses.replace(verdict, reason=" ".join(text).strip(), certified=certified, rows_needed=needed)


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
        if status == transformations.VIOLATED if tolerance is None else np.greater(residual, tolerance):
            return Verdict("violated", residual, 0.0, bound)
        return Verdict("slack" if status == transformations.SLACK else "binding", residual, 0.0, bound)

    rows = projection_rows({name: state})
    return {key: verdict(tolerances[name if tolerances[key] is None else key], *row) for key, row in rows.items()}
