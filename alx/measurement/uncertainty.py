"""`interval`: where a measurement's value may lie on new data."""

from typing import Any, NamedTuple

import jax
import numpy as np
from scipy import special

from alx import _checks
from alx.measurement import tallies
from alx.measurement.measurement import Measurement, checked
from alx.measurement.tallies import Scatter, Sums, Tally

NORMAL_SCORES = np.linspace(-8, 8, 65)  # Out to a chance of 1e-15, at a quarter of a standard deviation.
HALVINGS = 24  # As many bits as the float32 sums have.


def interval(measurement: Measurement, alpha: float, name: str = "measurement") -> tuple[np.ndarray, np.ndarray]:
    """For each element, the ends between which the population's value lies. Call it outside jit.

    The rows must be independent draws that the model was not fitted to. A rate gets the exact interval of Clopper
    and Pearson, which holds for any number of rows and any rate. Weights and `alx.mean` get the same rule, with the
    count that their variance is worth. A gap takes the quantile of the difference of the two beta
    distributions behind those ends. A `standard_error` gets the
    normal interval. An absent element gets (−∞, ∞).

    Args:
        measurement: From `alx.rates` or `alx.mean`, or with a `standard_error`.
        alpha: The chance that each end, taken alone, is wrong. Below 0.5.
        name: What errors should call the measurement.

    Example:
        >>> low, high = alx.interval(alx.rates.positive_rate(-jnp.ones(100)), 0.05)
        >>> print(f"{low:.4f} {high:.4f}")
        0.0000 0.0295
    """
    if _checks.is_traced((measurement, alpha)):
        raise TypeError("interval was given traced values. Return the measurement from jit, and call it outside.")
    _checks.setting("alpha", alpha, above=0, below=0.5)
    given = measurement if isinstance(measurement, Measurement) else Measurement(measurement)
    measured = checked(name, given.replace(index=None), np.shape(given.value))
    value = np.asarray(measured.value, float)
    if measured.standard_error is not None:
        below = above = -special.ndtri(alpha) * np.asarray(measured.standard_error, float)
    elif measured.tally is not None:
        if not np.all(tallies.agrees(measured.tally, measured.value, None, None)):
            raise ValueError(f"{name} no longer has the value of its rate or mean. {_REMEDY}")
        below, above = _margins(measured.tally, float(alpha))
    else:
        raise ValueError(f"{name} does not say how uncertain it is. {_REMEDY}")
    absent = np.asarray(False if measured.weight is None else measured.weight == 0)
    return np.where(absent, -np.inf, value - below), np.where(absent, np.inf, value + above)


_REMEDY = (
    "Use a rate from alx.rates as it comes, or alx.mean(per_example_values), or "
    "alx.Measurement(value, standard_error=...), with 0 for a value that is exact."
)


class _Beta(NamedTuple):
    """The variable start + width·Beta(a, b)."""

    start: Any
    width: Any
    a: Any
    b: Any

    def exceeded(self, chance: Any) -> Any:
        return self.start + self.width * special.betainccinv(self.a, self.b, chance)

    def chance_above(self, x: Any) -> Any:
        return special.betainc(self.b, self.a, np.clip(1 - (x - self.start) / self.width, 0, 1))


def _margins(tally: Tally, alpha: float) -> tuple[Any, Any]:
    """How far below and above the value the ends are."""
    whole = tallies.merged(tally, -1)
    factor, sums, s = jax.tree.map(lambda x: np.asarray(x, float)[..., 0], (whole.factor, whole.hard, whole.scatter))
    with np.errstate(divide="ignore", invalid="ignore"):  # In elements that are absent, and branches not taken.
        sums, s = jax.tree.map(lambda x, unit=s.unit: x / unit, (sums, s))
        return _reach(*_times(-factor, sums, s), alpha), _reach(*_times(factor, sums, s), alpha)


def _times(factor: Any, sums: Sums, s: Scatter) -> tuple[Sums, Scatter]:
    """The same rows, with each value multiplied."""
    least, greatest = np.sort([factor * s.least, factor * s.greatest], 0)
    floor, ceiling = np.sort([factor * s.floor, factor * s.ceiling], 0)
    scatter = Scatter(
        s.squares, factor * s.centre, abs(factor) * s.spread, s.heaviest, least, greatest, floor, ceiling, 1
    )
    return Sums(sums.weight, factor * sums.total), scatter


def _reach(sums: Sums, s: Scatter, alpha: float) -> Any:
    """How far above the sum of the sample's means, of which there are one or two, the population's may be."""
    mean = sums.total / sums.weight
    reach = np.maximum(_exceeded(_pessimistic_mean(sums, s), alpha) - mean.sum(-1), 0)
    # With no ceiling, a few rows may all fall short of the mean, as Student's t allows. Equal rows say nothing.
    freedom = sums.weight**2 / s.squares - 1
    error = np.sqrt(s.squares * (s.spread**2 + (s.centre - mean) ** 2) * (1 + 1 / freedom)) / sums.weight
    student = np.where(s.greatest > s.least, -special.stdtrit(freedom, alpha) * error, np.inf)
    return np.maximum(reach, np.linalg.norm(np.where(np.isfinite(s.ceiling), 0, student), axis=-1))


def _pessimistic_mean(sums: Sums, s: Scatter) -> _Beta:
    """What the population's mean may be, erring upwards.

    Add one row with the greatest weight and the worst value, which stands for what the sample has missed. Draw the
    rows' shares from a Dirichlet distribution, and match the mean and variance of the result. For x ones among n
    unweighted values of 0 and 1 this is Beta(x + 1, n − x), whose quantile is Clopper and Pearson's upper end.
    """
    worst = np.where(np.isfinite(s.ceiling), s.ceiling, s.greatest)
    weight, width = sums.weight + s.heaviest, worst - s.least
    centre = (sums.total + s.heaviest * worst) / weight
    squares = s.squares * (s.spread**2 + (s.centre - centre) ** 2) + (s.heaviest * (worst - centre)) ** 2
    share = (centre - s.least) / width
    count = share * (1 - share) * width**2 * weight * (weight + s.heaviest) / squares - 1
    varies = (width > 0) & (share > 0) & (share < 1)
    beta = _Beta(s.least, width, share * count, (1 - share) * count)
    return jax.tree.map(lambda x, fixed: np.where(varies, x, fixed), beta, _Beta(worst, 0, 1, 1))


def _exceeded(terms: _Beta, alpha: float) -> Any:
    """What the sum of one or two independent variables, on the last axis, exceeds with chance `alpha`.

    Adding two margins in quadrature would be wrong a hundred times too often, for few rows and a small `alpha`.
    A group's rate and the overall rate rise and fall together, so for their gap independence errs on the wide side.
    """
    if terms.start.shape[-1] == 1:
        return terms.exceeded(alpha)[..., 0]
    order = np.argsort(terms.exceeded(alpha) - terms.exceeded(1 - alpha), axis=-1)
    narrow, wide = (_Beta(*(np.take_along_axis(x, order[..., [i]], -1) for x in terms)) for i in (0, 1))
    # Integrate over the narrow one's quantiles, in which the wide one's tail is smooth.
    nodes, density = narrow.exceeded(special.ndtr(-NORMAL_SCORES)), special.softmax(-(NORMAL_SCORES**2) / 2)
    low, high = terms.start.sum(-1), terms.exceeded(alpha / 2).sum(-1)
    for _ in range(HALVINGS):
        middle = (low + high) / 2
        likely = wide.chance_above(middle[..., None] - nodes) @ density > alpha
        low, high = np.where(likely, middle, low), np.where(likely, high, middle)
    return np.where(wide.width[..., 0] > 0, high, terms.start.sum(-1))
