"""Where each element's value lies, by its history, by exact values, or by a held-out sample.

docs/verdict.md states the rule for a history. `python -m benchmarks.verdicts` measures what its constants achieve.
"""

from typing import NamedTuple

import numpy as np
from jax import Array
from scipy import special

from alx._trees import PyTree
from alx.diagnostics.rule import values_of
from alx.measurement.uncertainty import interval
from alx.multipliers.history import FIFTH, History, level_rate, rate_of
from alx.multipliers.state import DualState

Numbers = np.ndarray | Array

ALPHA = 0.023  # Each end's chance of error for one element: two standard deviations.
MEAN_ERRORS = 4  # The margin of `mean`, in standard errors. It is generous, since the error is itself estimated.
UNSEEN = 3  # The number of rare events that the last fifth of the run may be short of.
LEVEL_ERRORS = 6  # The margin of `level`, whose error is underestimated if the noise is very slow.
ROUGHNESSES = 24  # The margin of `latest`. It is four deviations of noise with a correlation of 0.99.
OUTLIER = 4  # A value is an outlier if it is this many times the noise from the level.
SHORT_RUN = 60  # A run of this many steps has hardly shown its noise, so some margins are doubled.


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
    """The values as exact or, given `alpha`, as a sample. A repeated row has the interval of its last entry."""
    value, measured = map(np.asarray, values_of(name, state, given))
    if alpha is None:
        return Estimate.exactly(value).where(measured)
    low, high = interval(given, alpha, name)
    if given.index is not None:
        rows, ends = np.asarray(given.index), np.full((2, *state.shape), np.nan)
        present = (np.isfinite(low) | np.isfinite(high)).reshape(*rows.shape, -1).any(-1)
        ends[:, rows[present]] = low[present], high[present]
        low, high = ends
    return Estimate(value, (high - low) / 2, low, high).where(measured)
