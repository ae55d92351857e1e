"""`interval`: where a measurement's value may lie on new data."""

from typing import Any

import jax
import numpy as np
from scipy import special

from alx import _checks
from alx.multipliers import tallies
from alx.multipliers.measurement import Measurement, checked
from alx.multipliers.tallies import Scatter, Sums, Tally


def interval(measurement: Measurement, alpha: float, name: str = "measurement") -> tuple[np.ndarray, np.ndarray]:
    """For each element, the ends between which the population's value lies. Call it outside jit.

    The rows must be independent draws that the model was not fitted to. A rate gets the exact interval of Clopper
    and Pearson, which holds for any number of rows and any rate. Weights and `alx.mean` get the same rule, with the
    count that their variance is worth. A gap combines the intervals of its two rates. A `standard_error` gets the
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


def _margins(tally: Tally, alpha: float) -> tuple[Any, Any]:
    """How far below and above the value the ends are.

    Those of its means add in quadrature, as for independent ones. A group's rate and the overall rate rise and fall
    together, so for their gap that errs on the wide side.
    """
    factor, (weight, total), _, s = jax.tree.map(lambda x: np.asarray(x, float)[..., 0], tallies.merged(tally, -1))
    with np.errstate(divide="ignore", invalid="ignore"):  # In elements that are absent, and branches not taken.
        weight, total, s = jax.tree.map(lambda x, unit=s.unit: x / unit, (weight, total, s))
        mirrored = s._replace(centre=-s.centre, least=-s.greatest, greatest=-s.least, ceiling=-s.floor)
        up, down = _reach(Sums(weight, total), s, alpha), _reach(Sums(weight, -total), mirrored, alpha)
        ends = np.where(factor < 0, up, down), np.where(factor < 0, down, up)
        below, above = (np.linalg.norm(factor * end, axis=-1) for end in ends)
    return below, above


def _reach(sums: Sums, s: Scatter, alpha: float) -> Any:
    """How far above the sample's mean the population's may be.

    Add one row with the greatest weight and the worst value, which stands for what the sample has missed. Resample
    the rows' shares from a Dirichlet distribution, and take the quantile of the beta distribution that has the same
    mean and variance. For unweighted values of 0 and 1 this is exactly Clopper and Pearson's end.
    """
    mean, bounded = sums.total / sums.weight, np.isfinite(s.ceiling)
    worst = np.where(bounded, s.ceiling, s.greatest)
    weight, width = sums.weight + s.heaviest, worst - s.least
    centre = (sums.total + s.heaviest * worst) / weight
    squares = s.squares * (s.spread**2 + (s.centre - centre) ** 2) + (s.heaviest * (worst - centre)) ** 2
    share = (centre - s.least) / width
    count = share * (1 - share) * width**2 * weight * (weight + s.heaviest) / squares - 1
    end = s.least + width * special.betainccinv(share * count, (1 - share) * count, alpha)
    reach = np.maximum(np.where((width > 0) & (share < 1), end, worst) - mean, 0)
    # With no ceiling, a few rows may all fall short of the mean, as Student's t allows. Equal rows say nothing.
    freedom = sums.weight**2 / s.squares - 1
    error = np.sqrt(s.squares * (s.spread**2 + (s.centre - mean) ** 2) * (1 + 1 / freedom)) / sums.weight
    student = np.where(width > 0, -special.stdtrit(freedom, alpha) * error, np.inf)
    return np.where(bounded, reach, np.maximum(reach, student))
