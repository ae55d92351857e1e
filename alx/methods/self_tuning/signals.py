"""What `auto` watches: the course of each violation, of them all together, of the loss and of the gradients."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from alx._numerics import greatest, ramp, ratio, running_rms, toward
from alx.methods.protocol import Reading
from alx.methods.self_tuning import constants as c


def within(x: Array, limit: Array) -> Array:
    """`x`, cut down to ±`limit`. A limit of 0 has nothing behind it yet, and cuts nothing."""
    return jnp.where(limit > 0, jnp.clip(x, -limit, limit), x)


class Focus(NamedTuple):
    """The rows that count in what is shared: those that are pushed on or broken, or else the nearest to that."""

    chosen: Array
    weight: Array  # Of each row, with a sum of 1.
    rows: Array
    engaged: Array  # Whether any row is pushed on or broken.

    @classmethod
    def on(cls, seen: Array, active: Array, violation: Array) -> "Focus":
        engaged = jnp.any(seen & active)
        chosen = jnp.where(engaged, seen & active, greatest(violation, seen))
        rows = jnp.maximum(jnp.sum(chosen, dtype=violation.dtype), 1)
        return cls(chosen, chosen.astype(rows.dtype) / rows, rows, engaged)

    def led_by(self, integral: Array, signal: Array) -> "Focus":
        """Noise breaks many rows by chance, which would hide a few that are truly outside. Those have the most λ."""
        lead = ratio(jnp.where(self.chosen, integral, 0), self.rms(integral))
        weight = self.weight * toward(c.NEWCOMER**2 + lead**2, 1, signal)
        return self._replace(weight=ratio(weight, weight.sum()))

    def mean(self, x: Array) -> Array:
        return jnp.sum(jnp.where(self.chosen, self.weight * x, 0))

    def product(self, x: Array, y: Array, size: Array) -> Array:
        """The mean of x·y, in units of size². Squares in the user's units could overflow."""
        return self.mean(ratio(x, size) * ratio(y, size))

    def rms(self, x: Array) -> Array:
        size = self.mean(abs(x))
        return size if x.size == 1 else size * jnp.sqrt(self.product(x, x, size))


class Row(NamedTuple):
    """What is kept for each multiplier.

    Attributes:
        integral: The part of λ that past violations have built up.
        last: The latest v.
        trend: Its recent change from one update to the next.
        level: Its running mean.
        lagged: The running mean of that.
    """

    integral: Array
    last: Array
    trend: Array
    level: Array
    lagged: Array

    def times(self, factor: Array) -> "Row":
        """In units where v is `factor` times as great."""
        return Row(self.integral / factor, *(factor * statistic for statistic in self[1:]))

    def add(self, violation: Array, rate: Array) -> "Row":
        level = toward(self.level, violation, rate)
        trend = toward(self.trend, violation - self.last, c.QUICK)
        return Row(self.integral, violation, trend, level, toward(self.lagged, level, rate))


class Range(NamedTuple):
    """The mean and the standard deviation of a series, over a long time."""

    mean: Array
    spread: Array

    def add(self, sample: Array, age: Array) -> "Range":
        rate, deviation = jnp.maximum(c.LONG, 1 / age), sample - self.mean
        return Range(self.mean + rate * deviation, running_rms(self.spread, jnp.sqrt(1 - rate) * deviation, rate))


class Course(NamedTuple):
    """How the violations in focus behave together.

    Attributes:
        range: Of their RMS at each step.
        span: Their RMS over a long time.
        size: Their recent RMS.
        stride: The recent RMS of their changes.
        echo: The recent RMS of what they were about ten steps ago.
        noise: The RMS of the part that comes and goes within a step, over a fifth of the run.
        din: The same over a long time, so that it remembers the jitter of a fast loop at too great a gain.
        agreement: Their correlation, just now, with what they were about ten steps ago.
        persistence: The running mean of `agreement`: 1 if they keep their sign, and 0 if they are noise or ring.
        ringing: That of the opposite, with the past taken at its own size: 1 if they ring, however fast.
        engaged: Over a long time, the share of steps on which a row was pushed on or broken.
        behind: By how many factors e they are behind schedule.
    """

    range: Range
    span: Array
    size: Array
    stride: Array
    echo: Array
    noise: Array
    din: Array
    agreement: Array
    persistence: Array
    ringing: Array
    engaged: Array
    behind: Array

    @property
    def scale(self) -> Array:
        return jnp.maximum(self.size, self.noise)

    @property
    def lasting(self) -> Array:
        return ramp(self.persistence)

    @property
    def signal(self) -> Array:
        """The share of their mean square that is not noise, nor changes as fast as noise would."""
        return ramp(1 - ratio(jnp.maximum(self.noise, self.stride / 2**0.5), self.size) ** 2)

    @property
    def smooth(self) -> Array:
        """Likewise of their changes, in which noise counts twice."""
        return ramp(1 - 2 * ratio(self.noise, jnp.maximum(self.stride, c.FAINT * self.size)) ** 2)

    @property
    def far(self) -> Array:
        """1 while they are on their way to the bound from inside, and 0 once they have long arrived."""
        return ramp(1 - self.engaged / c.ARRIVED)

    def add(self, old: Row, new: Row, past: Array, focus: Focus, age: Array) -> "Course":
        change, now = new.last - old.last, focus.rms(new.last)
        fast, slow, long = (jnp.maximum(rate, 1 / age) for rate in (c.FAST, c.SLOW, c.LONG))
        size, echo = running_rms(self.size, now, fast), running_rms(self.echo, focus.rms(past), fast)
        # Noise is a change that takes back the one before. A jump or a drift is none, however great.
        taken_back = size * jnp.sqrt(jnp.maximum(-focus.product(change, old.trend, size) / c.QUICK, 0))
        taken_back = jnp.minimum(taken_back, 2 * jnp.maximum(now, focus.rms(old.last)))
        noise = running_rms(self.noise, taken_back, jnp.maximum(c.LONG, 5 / (age + 4)))
        scale = jnp.maximum(size, noise)
        agreement = focus.product(new.last, past, scale).clip(-1, 1)
        persistence = toward(self.persistence, agreement, slow)
        fall = focus.product(new.lagged - new.level, new.level, scale) * (c.FAST / (1 - c.FAST))
        behind = jnp.clip(self.behind + ramp(persistence) * (1 / c.SCHEDULE - fall), 0, c.MOST_BEHIND)
        return Course(
            range=self.range.add(now, age),
            span=running_rms(self.span, now, long),
            size=size,
            stride=running_rms(self.stride, focus.rms(change), fast),
            echo=echo,
            noise=noise,
            din=running_rms(self.din, taken_back, long),
            agreement=agreement,
            persistence=persistence,
            ringing=toward(self.ringing, -focus.mean(ratio(new.last, size) * ratio(past, echo)), c.SLOW),
            engaged=toward(self.engaged, focus.engaged.astype(float), c.LONG),
            # A violation that comes up in mid-run starts one behind: the model has had its time to adapt.
            behind=jnp.where(focus.engaged, behind, 1),
        )


class Loss(NamedTuple):
    """How the loss moves. Only differences of it are used, so an offset changes nothing.

    Attributes:
        range: Of the losses.
        first: The first loss. The rest are measured from it.
        last: The latest.
        trend: Its recent change from one update to the next.
        steadiness: How far its changes keep one direction, beyond what those of noise may.
        telling: 1 once it has moved of its own accord, rather than as λ pushed it, and 0 until then.
    """

    range: Range
    first: Array
    last: Array
    trend: Array
    steadiness: Array
    telling: Array

    @property
    def smooth(self) -> Array:
        return ramp(self.steadiness / (c.SMOOTHNESS[1] - c.SMOOTHNESS[0]))

    def add(self, loss: Array, outlier: Array, age: Array) -> "Loss":
        first, (mean, spread) = jnp.where(age == 1, loss, self.first), self.range
        deviation = within(loss - first - mean, outlier * spread)
        last = mean + deviation
        seen, turn = self.range.add(last, age), jnp.sign(last - self.last) * jnp.sign(self.trend)
        # A loss at rest says nothing of its noise. Nor does one in its first plunge, which hides that.
        counts = (turn != 0) & (deviation > -seen.spread)
        moved = (seen.spread > 0) & ((age <= c.UNPUSHED) | (deviation < -2 * seen.spread))
        return Loss(
            range=seen,
            first=first,
            last=last,
            trend=toward(self.trend, last - self.last, c.QUICK),
            steadiness=toward(self.steadiness, turn - c.SMOOTHNESS[0], jnp.where(counts, c.SLOW, 0)),
            telling=jnp.where(moved, 1, self.telling),
        )


class Gradients(NamedTuple):
    """What the readings have shown.

    Attributes:
        unit: The λ at which the penalty's gradient is as large as the loss's; 0 until a reading shows it.
        opposition: How far the two gradients oppose each other, from −1 to 1.
        steepest: The constraint's greatest slope since the bound was last held.
        read_at: The number of updates at the last reading, or −1.
    """

    unit: Array
    opposition: Array
    steepest: Array
    read_at: Array

    def add(self, reading: Reading, held: Array, updates: Array) -> "Gradients":
        steepest = jnp.maximum(jnp.where(held, 0, self.steepest), reading.slope)
        # Where the two gradients balance, their ratio is only λ itself, however little a greater λ gains.
        unit = reading.ratio * ramp(c.VANISHING * ratio(reading.slope, steepest)) ** ramp(reading.opposition)
        both = (unit > 0) & (self.unit > 0)  # One batch's reading is rough, so each counts half.
        unit = jnp.where(both, jnp.sqrt(unit) * jnp.sqrt(self.unit), jnp.maximum(unit, self.unit))
        share = jnp.where(both, 0.5, jnp.sign(reading.ratio))
        return Gradients(unit, toward(self.opposition, reading.opposition, share), steepest, updates)
