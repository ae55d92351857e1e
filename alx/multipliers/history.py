"""What is recorded for the report: each element's recent values, and a summary of the whole run.

Every average spans a share of the run, so that it forgets the start and still grows more precise.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from alx._numerics import plus, ratio, running_rms, toward
from alx._trees import all_finite, select
from alx.measurement.measurement import Measurement
from alx.measurement.pooling import weights_of
from alx.multipliers.sides import Kind, least_side, to_sides, violation_of
from alx.multipliers.window import Sum

FIFTH, TENTH, FORTIETH = 5, 10, 40  # Of the run: about what an average spans.
FEWEST = 5  # Readings that it takes to see whether they are noisy.
FORGOTTEN = 1e-3  # An old breach is forgotten once it has faded to this share of the slack in the latest batch.
SETTLING = 20  # Steps in a row that λ stays near its average before that counts as its level.


def rate_of(part: int, count: Array) -> Array:
    """The weight of a new reading in an average over the last 1/`part` of `count` earlier ones."""
    return part / (count.astype(float) + part)


class History(NamedTuple):
    """One element's record. It is of values, not violations, so another bound can judge it.

    Attributes:
        latest: The latest value.
        change: That, less the one before.
        roughness: The mean size of second differences, over a tenth of the run. Near 0 for exact values.
        level: The mean over a fortieth of the run.
        mean: The mean over a fifth of the run, which the next three span too.
        wander: The RMS of `level` about `mean`.
        spread: The RMS of the values about `mean`.
        jump: Their third moment over their second: the signed size of the events behind `spread`.
        price: The mean λ over a tenth of the run.
        best: The `level` that came nearest the bound, taken one `roughness` for the worse.
        misses: Readings in a row that were not finite.
    """

    latest: Array
    change: Array
    roughness: Array
    level: Array
    mean: Array
    wander: Array
    spread: Array
    jump: Array
    price: Array
    best: Array
    misses: Array

    @classmethod
    def empty(cls, shape: tuple[int, ...]) -> "History":
        return cls._make([jnp.zeros(shape)] * (len(cls._fields) - 1) + [jnp.zeros(shape, jnp.int32)])

    def add(
        self, value: Array, share: Array, excess_at: Callable[[Array], Array], multiplier: Array, count: Array
    ) -> "History":
        """Record a value whose weight is `share` times the typical one, after `count` earlier ones."""
        slow, fast = (jnp.minimum(share * rate_of(part, count), 1) for part in (FIFTH, FORTIETH))
        change, deviation = (jnp.where(count > 0, value - x, 0) for x in (self.latest, self.mean))
        roughness = toward(self.roughness, abs(change - self.change), rate_of(TENTH, count))
        level, mean = toward(self.level, value, fast), toward(self.mean, value, slow)
        spread = running_rms(self.spread, deviation, slow)
        above, below = level + roughness, level - roughness
        shown = jnp.where(excess_at(above) > excess_at(below), above, below)
        return History(
            latest=value,
            change=change,
            roughness=roughness,
            level=level,
            mean=mean,
            wander=running_rms(self.wander, level - mean, slow),
            spread=spread,
            jump=toward(self.jump, deviation, slow * ratio(deviation, spread) ** 2),
            price=toward(self.price, multiplier, rate_of(TENTH, count)),
            best=jnp.where((count < FEWEST) | (excess_at(shown) < excess_at(self.best)), shown, self.best),
            misses=jnp.zeros_like(self.misses),
        )

    def miss(self) -> "History":
        return self._replace(misses=plus(self.misses, 1))


class Summary(NamedTuple):
    """What is recorded once for a state, of each step's worst excess and greatest |λ|.

    Attributes:
        worst: The latest step's worst excess, over the bound that it had then.
        usual_worst: Its mean over a fifth of the run.
        peak: Its greatest value, or 0.
        cumulative: The sum of its positive values.
        reach: The greatest distance of any value from its bound, on either side.
        usual_multiplier: The mean |λ| over a tenth of the run.
        steady: Steps in a row on which |λ| was within a factor of two of that.
        plateau: The highest level at which |λ| has settled.
        greatest_multiplier: The greatest |λ|.
        usual_loss: The mean |loss| over a fifth of the run; 0 if none is given.
        greatest_loss: The greatest |loss|.
        one_class: Steps in a row on which a rate's predictions were all of one class.
    """

    worst: Array
    usual_worst: Array
    peak: Array
    cumulative: Sum
    reach: Array
    usual_multiplier: Array
    steady: Array
    plateau: Array
    greatest_multiplier: Array
    usual_loss: Array
    greatest_loss: Array
    one_class: Array

    @classmethod
    def at_start(cls) -> "Summary":
        zero, none = jnp.zeros(()), jnp.zeros((), jnp.int32)
        return cls(zero, zero, zero, Sum(zero, zero), zero, zero, none, zero, zero, zero, zero, none)

    def add(
        self, excess: Array, multiplier: Array, taken: Array, loss: Array, one_class: Array, steps: Array
    ) -> "Summary":
        """Record the elements of a step that were `taken`. `steps` counts this one too."""
        count = jnp.maximum(steps - 1, 0)
        reach, multiplier = (jnp.max(abs(x), where=taken, initial=0) for x in (excess, multiplier))
        worst = jnp.max(excess, where=taken, initial=-reach)
        usual = toward(self.usual_multiplier, multiplier, rate_of(TENTH, count))
        steady = jnp.where((multiplier < 2 * usual) & (usual < 2 * multiplier), plus(self.steady, 1), 0)
        added = Summary(
            worst=worst,
            usual_worst=toward(self.usual_worst, worst, rate_of(FIFTH, count)),
            peak=jnp.maximum(self.peak, worst),
            cumulative=self.cumulative.add(jnp.maximum(worst, 0)),
            reach=jnp.maximum(self.reach, reach),
            usual_multiplier=usual,
            steady=steady,
            plateau=jnp.maximum(self.plateau, jnp.where(steady >= SETTLING, usual, 0)),
            greatest_multiplier=jnp.maximum(self.greatest_multiplier, multiplier),
            usual_loss=toward(self.usual_loss, abs(loss), rate_of(FIFTH, count)),
            greatest_loss=jnp.maximum(self.greatest_loss, abs(loss)),
            one_class=jnp.where(one_class, plus(self.one_class, 1), 0),
        )
        return select(taken.any() & all_finite(added), added, self)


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
    faded = before * (1 - rate_of(FORTIETH, least_side(kind, observations)))
    stands = (faded > 0) & (faded > -FORGOTTEN * now) & jnp.isfinite(now)
    # The old breach stays on its own side, and takes the greater of its faded size and the new excess.
    further = jnp.where(stands, jnp.maximum(now, faded) - before, 0)
    return jnp.where(to_sides(kind, stands), last + jnp.sign(last) * to_sides(kind, further), worst)


def _worst_side(kind: Kind, violation: Array) -> Array:
    return violation.max(-1) if kind == "between" else abs(violation) if kind == "equal_to" else violation
