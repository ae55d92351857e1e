"""`interval`: where a measurement's value may lie on new data."""

from typing import Any, NamedTuple

import jax
import numpy as np
from scipy import special

from alx import _checks
from alx.measurement.measurement import Measurement, checked_alone, statistics_of, weights_of
from alx.measurement.statistics import Moments, agrees, merge

NORMAL_SCORES = np.linspace(-8, 8, 65)  # Out to a chance of 1e-15, at a quarter of a standard deviation.
HALVINGS = 24  # As many bits as the float32 sums have.
MOST_ROWS = 1e9  # `rows_needed` looks no further.
COCHRAN = 25  # A mean is close to normal once there are this many rows for each unit of squared skewness.


def interval(measurement: Measurement, alpha: float, name: str = "measurement") -> tuple[np.ndarray, np.ndarray]:
    """For each element, the ends between which the population's value lies. Call it outside jit.

    The rows must be independent draws that the model was not fitted to. A rate gets the exact interval of Clopper
    and Pearson, which holds for any number of rows and any rate. Weights and `alx.mean` get the same rule, with the
    count that their variance is worth. A gap takes the quantile of the difference of the two beta distributions
    behind those ends. A `standard_error` gets the normal interval. An absent element gets (−∞, ∞).

    A mean without `within` has no end on the side of its skew if it has fewer than 25·skewness² rows.

    Args:
        measurement: From `alx.rates` or `alx.mean`, or with a `standard_error`.
        alpha: The chance that each end, taken alone, is wrong. Below 0.5.
        name: What errors should call the measurement.

    Example:
        >>> low, high = alx.interval(alx.rates.positive_rate(-jnp.ones(100)), 0.05)
        >>> print(f"{low:.4f} {high:.4f}")
        0.0000 0.0295

    References:
        Clopper and Pearson, "The use of confidence or fiducial limits illustrated in the case of the binomial", 1934.
        Cochran, "Sampling Techniques", third edition, 1977, for the rule on skewness.
    """
    if _checks.is_traced((measurement, alpha)):
        raise TypeError("interval was given traced values. Return the measurement from jit, and call it outside.")
    _checks.setting("alpha", alpha, above=0, below=0.5)
    given = measurement if isinstance(measurement, Measurement) else Measurement(measurement)
    measured = checked_alone(name, given.replace(index=None) if given.tally else given)
    value = np.asarray(measured.value, float)
    if measured.standard_error is not None:
        margin = -special.ndtri(alpha) * np.asarray(measured.standard_error, float)
        low, high = value - margin, value + margin
    elif measured.tally is not None:
        if not np.all(agrees(measured.tally, measured.value, None, None)):
            raise ValueError(f"{name} no longer has the value of its rate or mean. {REMEDY}")
        low, high = np.where(np.isfinite(value), _ends(*_moments(measured), float(alpha)), value)
    else:
        raise ValueError(f"{name} does not say how uncertain it is. {REMEDY}")
    absent, shape = np.asarray(weights_of(measured) == 0), np.shape(given.value)
    return np.where(absent, -np.inf, low).reshape(shape), np.where(absent, np.inf, high).reshape(shape)


REMEDY = (
    "Use a rate from alx.rates as it comes, or alx.mean(per_example_values), or "
    "alx.Measurement(value, standard_error=...), with 0 for a value that is exact."
)


class _Beta(NamedTuple):
    """The variable start + width·Beta(a, b)."""

    start: Any
    width: Any
    a: Any
    b: Any

    def exceeded(self, chance: float | np.ndarray) -> np.ndarray:
        return self.start + self.width * special.betainccinv(self.a, self.b, chance)

    def chance_above(self, x: np.ndarray) -> np.ndarray:
        return special.betainc(self.b, self.a, np.clip(1 - (x - self.start) / self.width, 0, 1))


def rows_needed(
    measured: Measurement, alpha: float, among: np.ndarray, floor: np.ndarray, ceiling: np.ndarray
) -> dict[str, int]:
    """How many more rows each group needs, if they are like its present ones, for the intervals to fit their ranges.

    For each element `among` those chosen, this bisects on the number of rows that both its groups are raised to.
    """
    assert measured.tally is not None
    factor, m, floor, ceiling = jax.tree.map(lambda x: x[among], (*_moments(measured), floor, ceiling))
    too_few, enough = np.ones(len(floor)), np.full(len(floor), MOST_ROWS)
    for _ in range(12):  # To half a percent.
        middle = np.sqrt(too_few * enough)
        growth = np.maximum(middle[:, None] / m.rows, 1)
        low, high = _ends(factor, m._replace(weight=growth * m.weight, squares=growth * m.squares), alpha)
        fits = (floor <= low) & (high <= ceiling)
        too_few, enough = np.where(fits, too_few, middle), np.where(fits, middle, enough)
    more = np.where(enough[:, None] < MOST_ROWS, np.ceil(enough[:, None] - m.rows), 0)
    needs = {name: int(more[m.group.round() == i].max(initial=0)) for i, name in enumerate(measured.tally.groups)}
    return {name: needs[name] for name in sorted(needs, key=lambda name: -needs[name]) if needs[name]}


def _moments(measured: Measurement) -> tuple[np.ndarray, Moments]:
    """The factor and the moments of each of the means that make up an element, in NumPy's float64."""
    whole = merge(statistics_of(measured), -1)
    return jax.tree.map(lambda x: np.asarray(x, float)[..., 0], (whole.factor, whole.moments))


def _ends(factor: np.ndarray, moments: Moments, alpha: float) -> tuple[np.ndarray, np.ndarray]:
    with np.errstate(divide="ignore", invalid="ignore"):  # In elements that are absent, and branches not taken.
        return 0 - _upper_end(_times(-factor, moments), alpha), _upper_end(_times(factor, moments), alpha)


def _times(factor: np.ndarray, m: Moments) -> Moments:
    """The moments of the same rows, with each value multiplied."""
    least, greatest = np.sort([factor * m.least, factor * m.greatest], 0)
    floor, ceiling = np.sort([factor * m.floor, factor * m.ceiling], 0)
    sign = np.sign(factor)  # A negative factor turns u into 1 − u.
    m = m._replace(mean=m.mean * sign + (sign < 0), centre=m.centre * sign + (sign < 0), third=m.third * sign)
    return m._replace(least=least, greatest=greatest, floor=floor, ceiling=ceiling)


def _upper_end(m: Moments, alpha: float) -> np.ndarray:
    """The upper end for the sum of the means on the last axis, of which there are one or two."""
    width, count = m.greatest - m.least, m.weight**2 / m.squares  # The count is Kish's effective sample size.
    # With no ceiling, a few rows may all fall short of the mean, and Student's t allows for that. It fails if the
    # rows are all equal, or too few for their skew by Cochran's rule. Then there is no upper end.
    error = width * np.sqrt((m.variance + (m.centre - m.mean) ** 2) / (count - 1))
    is_normal = (width > 0) & (count > COCHRAN * np.maximum(m.third, 0) ** 2 / m.variance**3)
    margin = np.where(
        np.isfinite(m.ceiling), 0, np.where(is_normal, -special.stdtrit(count - 1, alpha) * error, np.inf)
    )
    student = (m.least + width * m.mean).sum(-1) + np.linalg.norm(margin, axis=-1)
    return np.maximum(student, _exceeded(_pessimistic_mean(m), alpha))


def _pessimistic_mean(m: Moments) -> _Beta:
    """What the population's mean may be, erring upwards.

    Add one row with the greatest weight and the worst value, which stands for what the sample has missed. Draw the
    rows' shares from a Dirichlet distribution, and match the mean and variance of the result. For x ones among n
    unweighted values of 0 and 1 this is Beta(x + 1, n − x), whose quantile is Clopper and Pearson's upper end.
    """
    worst = np.where(np.isfinite(m.ceiling), m.ceiling, m.greatest)
    stretch = (m.greatest - m.least) / (worst - m.least)  # To units in which the worst value is 1.
    weight = m.weight + 1
    mean = (m.weight * stretch * m.mean + 1) / weight
    squares = m.squares * (stretch**2 * m.variance + (stretch * m.centre - mean) ** 2) + (1 - mean) ** 2
    count = mean * (1 - mean) * weight * (weight + 1) / squares - 1
    varies = (worst > m.least) & (mean < 1)
    beta = _Beta(m.least, worst - m.least, mean * count, (1 - mean) * count)
    return jax.tree.map(lambda x, fixed: np.where(varies, x, fixed), beta, _Beta(worst, 0, 1, 1))


def _exceeded(terms: _Beta, alpha: float) -> np.ndarray:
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
