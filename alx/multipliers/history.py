"""What is recorded for the report: each element's recent values, and a summary of the whole run.

Each moving average spans a share of the run, so that it forgets the start and still grows more precise.
"""

from typing import NamedTuple, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array

from alx._arrays import plus, running_rms, toward
from alx.measurement.measurement import Measurement, weights_of
from alx.multipliers.sides import Kind, least_side, to_sides, violation_of

Count = TypeVar("Count", Array, np.ndarray)

FIFTH, TENTH = 5, 10  # The shares of the run that averages span.
FADING = 40  # A breach by a fresh sample fades over a fortieth of the run.
FORGOTTEN = 1e-3  # It is forgotten once it has faded to this share of the slack in the latest batch.


def rate_of(part: int, count: Count) -> Count:
    """The weight of a new value in an average over the last 1/`part` of `count` earlier ones."""
    return part / (count.astype(float) + part)


def level_rate(count: Count) -> Count:
    """The weight of a new value in `History.level`. That average spans 6 + count / 100 values, or a fifth if less."""
    return (1 / (6 + count.astype(float) / 100)).clip(min=rate_of(FIFTH, count))


class History(NamedTuple):
    """One element's record. It is of values, not violations, so that it can be judged against another bound.

    Attributes:
        latest: The latest value.
        change: The latest difference from one value to the next that was not 0.
        roughness: The mean size of second differences over a tenth of the run. It is near 0 for exact values.
        level: The mean value over about a hundredth of the run.
        mean: The mean value over a fifth of the run, which `noise` and `wander` span too.
        noise: The RMS of the values about `level`.
        wander: The RMS of `level` about `mean`.
        price: The mean λ over a tenth of the run.
    """

    latest: Array
    change: Array
    roughness: Array
    level: Array
    mean: Array
    noise: Array
    wander: Array
    price: Array

    @classmethod
    def empty(cls, shape: tuple[int, ...]) -> "History":
        return cls._make(jnp.zeros(shape) for _ in cls._fields)

    def add(self, value: Array, relative_weight: Array, multiplier: Array, count: Array) -> "History":
        """Record a value whose weight is `relative_weight` times the typical one, after `count` earlier values."""
        slow, fast = (jnp.minimum(relative_weight * rate, 1) for rate in (rate_of(FIFTH, count), level_rate(count)))
        change, deviation = (jnp.where(count > 0, value - x, 0) for x in (self.latest, self.level))
        level, mean, tenth = toward(self.level, value, fast), toward(self.mean, value, slow), rate_of(TENTH, count)
        roughness = toward(self.roughness, jnp.where(change == 0, 0, abs(change - self.change)), tenth)
        change = jnp.where(change == 0, self.change, change)  # A repeated value may be the pause between rare events.
        noise, wander = running_rms(self.noise, deviation, slow), running_rms(self.wander, level - mean, slow)
        return History(value, change, roughness, level, mean, noise, wander, toward(self.price, multiplier, tenth))


class Summary(NamedTuple):
    """What is recorded once for a state. A value's excess is its distance outside the bound, and is negative inside.

    Attributes:
        peak: The greatest excess of any element at any step, or 0.
        cumulative: The sum over the steps of the greatest excess, where that was positive.
        reach: The greatest distance of any value from its bound, on either side.
        scatter: How far a step's greatest excess is above that of the elements' levels, over a fifth of the run.
        misses: The number of steps in a row on which some value was not finite.
        one_class: The number of steps in a row on which a rate's predictions were all of one class.
    """

    peak: Array
    cumulative: Array
    reach: Array
    scatter: Array
    misses: Array
    one_class: Array

    @classmethod
    def at_start(cls) -> "Summary":
        return cls._make(jnp.zeros((), dtype) for dtype in (float, float, float, float, jnp.int32, jnp.int32))

    def add(
        self, excess: Array, level_excess: Array, recorded: Array, missed: Array, one_class: Array, steps: Array
    ) -> "Summary":
        """Record the elements of a step that were `recorded`. `steps` counts this one too."""
        any_recorded, limit = recorded.any(), jnp.finfo(excess.dtype).max
        worst, worst_level = (jnp.max(x, where=recorded, initial=-limit) for x in (excess, level_excess))
        rate = jnp.where(any_recorded, rate_of(FIFTH, jnp.maximum(steps - 1, 0)), 0)

        def in_a_row(count: Array, again: Array) -> Array:
            return jnp.where(again, plus(count, 1), jnp.where(any_recorded, 0, count))

        return Summary(
            peak=jnp.maximum(self.peak, worst),
            cumulative=jnp.minimum(self.cumulative + jnp.maximum(worst, 0), limit),
            reach=jnp.maximum(self.reach, jnp.max(abs(excess), where=recorded, initial=0)),
            scatter=toward(self.scatter, worst - worst_level, rate),
            misses=in_a_row(self.misses, missed),
            one_class=in_a_row(self.one_class, one_class & any_recorded),
        )


def worst_recent_violation(kind: Kind, bound: Array, history: History, observations: Array, seen: Measurement) -> Array:
    """What the history records of fresh samples: the worst one's violation, or a recent breach that has yet to fade.

    The report averages what is recorded. So a rare breach must outlast its batch, and breaches of opposite sides must
    not cancel.
    """
    excess = jnp.where(least_side(kind, weights_of(seen)) > 0, _worst_side(kind, seen.value), -jnp.inf)
    place = jnp.argmax(excess, 0, keepdims=True)
    worst = jnp.take_along_axis(seen.value, to_sides(kind, place), 0)[0]
    last = violation_of(kind, bound, history.latest)
    now, before = excess.max(0), _worst_side(kind, last)
    faded = before * (1 - rate_of(FADING, least_side(kind, observations)))
    stands = (faded > 0) & (faded > -FORGOTTEN * now) & jnp.isfinite(now)
    # The old breach stays on its own side, and takes the greater of its faded size and the new excess.
    further = jnp.where(stands, jnp.maximum(now, faded) - before, 0)
    return jnp.where(to_sides(kind, stands), last + jnp.sign(last) * to_sides(kind, further), worst)


def _worst_side(kind: Kind, violation: Array) -> Array:
    return violation.max(-1) if kind == "between" else abs(violation) if kind == "equal_to" else violation
