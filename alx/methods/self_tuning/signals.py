"""What `auto` watches: the course of each violation, of them all together, of the loss and of the gradients."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from alx._numerics import greatest, ratio, running_rms
from alx.methods.protocol import Reading
from alx.methods.self_tuning import constants as c


def toward(mean: Array, sample: Array, rate: Array | float) -> Array:
    return mean + rate * (sample - mean)


def ramp(x: Array) -> Array:
    return jnp.clip(x, 0, 1)


def rate_over(steps: Array, per_step: float) -> Array:
    """The rate that gives a running mean the same lag when it is updated once in `steps`."""
    return steps * per_step / (1 - per_step + steps * per_step)


class Focus(NamedTuple):
    """The rows that count in what is shared: those that are pushed on or broken, or else the nearest to that."""

    chosen: Array
    rows: Array
    engaged: Array  # Whether any row is pushed on or broken.

    @classmethod
    def on(cls, seen: Array, active: Array, violation: Array) -> "Focus":
        engaged = jnp.any(seen & active)
        chosen = jnp.where(engaged, seen & active, greatest(violation, seen))
        return cls(chosen, jnp.maximum(jnp.sum(chosen, dtype=violation.dtype), 1), engaged)

    def mean(self, x: Array) -> Array:
        return jnp.sum(jnp.where(self.chosen, x, 0)) / self.rows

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

    def add(self, violation: Array, rate: Array) -> "Row":
        level = toward(self.level, violation, rate)
        trend = toward(self.trend, violation - self.last, c.QUICK)
        return Row(self.integral, violation, trend, level, toward(self.lagged, level, rate))


class Course(NamedTuple):
    """How the violations in focus behave together.

    Attributes:
        size: Their recent RMS.
        span: Their RMS over a long time.
        noise: The RMS of the part that comes and goes within a step, over as long.
        agreement: Their correlation, just now, with what they were about ten steps ago.
        persistence: Its running mean: 1 if they keep their sign, and 0 if they are noise or swing.
        coherence: Their correlation with the step before: the share of them that is not noise.
        steadiness: How far their changes keep one direction.
        fall: The share by which they shrink each step.
        behind: By how many factors e they are behind schedule.
        calm: The logarithm of how far their noise is discounted. It rises for as long as they show no bias.
    """

    size: Array
    span: Array
    noise: Array
    agreement: Array
    persistence: Array
    coherence: Array
    steadiness: Array
    fall: Array
    behind: Array
    calm: Array

    @property
    def scale(self) -> Array:
        return jnp.maximum(self.size, self.noise)

    @property
    def lasting(self) -> Array:
        return ramp(self.persistence)

    @property
    def smooth(self) -> Array:
        """Between rare events v changes steadily too, but they show in the noise."""
        return ramp(2 * self.steadiness) * ramp(1 - ratio(self.noise, self.span) ** 2)

    def add(self, old: Row, new: Row, focus: Focus, age: Array) -> "Course":
        change, now = new.last - old.last, focus.rms(new.last)
        size = running_rms(self.size, now, jnp.maximum(c.FAST, 1 / age))
        # Noise is a change that takes back the one before. A jump or a drift is none, however great.
        taken_back = -focus.product(change, old.trend, size) / c.QUICK
        credible = 2 * ratio(jnp.maximum(now, focus.rms(old.last)), size)
        taken_back = jnp.clip(taken_back, 0, credible**2)
        noise = running_rms(self.noise, size * jnp.sqrt(taken_back), jnp.maximum(c.LONG, 5 / (age + 4)))
        scale = jnp.maximum(size, noise)
        agreement = jnp.clip(focus.product(new.last, old.lagged, scale), -1, 1)
        alignment = focus.mean(ratio(change, focus.rms(change)) * ratio(old.trend, focus.rms(old.trend)))
        # Not for the memory of a burst of ringing, which would leave an exact run too little gain to converge.
        calming = c.CALM * ramp(c.CALMING_TIME / age) * ratio(size, scale)
        course = Course(
            size=size,
            span=running_rms(self.span, now, jnp.maximum(c.LONG, 1 / age)),
            noise=noise,
            agreement=agreement,
            persistence=toward(self.persistence, agreement, jnp.maximum(c.SLOW, 1 / age)),
            coherence=toward(self.coherence, focus.product(new.last, old.last, scale), c.FAST),
            steadiness=toward(self.steadiness, alignment, c.FAST),
            fall=focus.product(new.lagged - new.level, new.level, scale) * (c.FAST / (1 - c.FAST)),
            behind=self.behind,
            calm=jnp.clip(
                self.calm + calming - c.DAMPING * self.persistence,
                0,
                jnp.log(c.NOISE_MARGIN),
            ),
        )
        # A violation that comes up in mid-run starts one behind: the model has had its time to adapt.
        late = course.lasting * (1 / c.SCHEDULE - course.fall) + (1 - course.lasting) ** 4 * c.SLOW * (1 - self.behind)
        return course._replace(behind=jnp.where(focus.engaged, jnp.clip(self.behind + late, 0, c.MOST_BEHIND), 1))


class Loss(NamedTuple):
    """How the loss moves. Only differences of it are used, so an offset changes nothing.

    Attributes:
        first: The first loss. The rest are measured from it.
        last: The latest.
        trend: Its recent change from one update to the next.
        steadiness: How far its changes keep one direction.
        mean: Its mean over a long time.
        spread: Its standard deviation over as long.
        telling: 1 once it has moved of its own accord, rather than as λ pushed it, and 0 until then.
    """

    first: Array
    last: Array
    trend: Array
    steadiness: Array
    mean: Array
    spread: Array
    telling: Array

    @property
    def smooth(self) -> Array:
        return ramp(2 * self.steadiness - 0.25)  # Under noise, steadiness is −0.25 ± 0.25.

    def add(self, loss: Array, age: Array, unpushed: Array) -> "Loss":
        first, rate = jnp.where(age == 1, loss, self.first), jnp.maximum(c.LONG, 1 / age)
        deviation = within(loss - first - self.mean, c.OUTLIER * self.spread)
        spread = running_rms(self.spread, jnp.sqrt(1 - rate) * deviation, rate)
        change = self.mean + deviation - self.last
        return Loss(
            first=first,
            last=self.mean + deviation,
            trend=toward(self.trend, change, c.FAST),
            steadiness=toward(self.steadiness, jnp.sign(change) * jnp.sign(self.trend), c.FAST),
            mean=self.mean + rate * deviation,
            spread=spread,
            telling=jnp.where((spread > 0) & (unpushed | (deviation < -2 * spread)), 1, self.telling),
        )


def within(x: Array, limit: Array) -> Array:
    """`x`, cut down to ±`limit`. A limit of 0 has nothing behind it yet, and cuts nothing."""
    return jnp.where(limit > 0, jnp.clip(x, -limit, limit), x)


class Gradients(NamedTuple):
    """What the readings have shown.

    Attributes:
        unit: The λ at which the penalty's gradient is as large as the loss's; 0 until a reading shows it.
        opposition: How far the two gradients oppose each other, from −1 to 1.
        steepest: The constraint's greatest slope during the present violation.
        read_at: The number of updates at the last reading, or −1.
    """

    unit: Array
    opposition: Array
    steepest: Array
    read_at: Array

    def add(self, reading: Reading, course: Course, updates: Array) -> "Gradients":
        steepest = jnp.maximum(self.steepest * (1 + course.lasting) / 2, reading.slope)
        unit = reading.ratio * ramp(c.VANISHING * ratio(reading.slope, steepest))
        both = (unit > 0) & (self.unit > 0)  # One batch's reading is rough, so each counts half.
        unit = jnp.where(both, jnp.sqrt(unit) * jnp.sqrt(self.unit), jnp.maximum(unit, self.unit))
        share = jnp.where(both, 0.5, jnp.sign(reading.ratio))
        return Gradients(unit, toward(self.opposition, reading.opposition, share), steepest, updates)
