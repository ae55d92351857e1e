"""Gaps between the rates of groups."""

import itertools
from typing import Any, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from alx import _checks
from alx.measurement.measurement import Measurement, fits, statistics_of, with_statistics
from alx.measurement.statistics import Statistics, merge
from alx.rates.classification import Options, false_positive_rate, positive_rate, true_positive_rate
from alx.rates.rows import Column


class GapOptions(Options, total=False):
    ratio: float | None
    overall: bool


def gaps(rates: Measurement, *, ratio: float | None = None, overall: bool = False) -> Measurement:
    """The gaps between the groups of any rate, or of `alx.mean`. The result's `names` say which is which.

    By default there is one for each pair i < j, rate[j] − rate[i], in the order (0, 1), (0, 2), …, (1, 2), …
    For two groups that is a scalar. Bound them on both sides, with `between`.

    Args:
        rates: A rate with `groups`.
        ratio: Give ratio·rate[i] − rate[j] for each ordered pair (0, 1), (0, 2), …, (1, 0), … Held with
            `at_most(0)`, no group's rate is below this share of another's; 0.8 is the four-fifths rule.
        overall: Pair each group with all rows together, not with each other group: rate[i] − overall. With
            `ratio`, first ratio·overall − rate[i] for each group, and then ratio·rate[i] − overall.

    Example:
        >>> errors = alx.rates.error_rate([2.0, -1.0, 3.0, 1.0], [1, 0, 1, 0], [0, 0, 1, 1], names=["young", "old"])
        >>> gap = alx.rates.gaps(errors, overall=True)
        >>> dict(zip(gap.names, gap.value.tolist()))
        {'young - overall': -0.25, 'old - overall': 0.25}

    References:
        Agarwal et al., "A reductions approach to fair classification", 2018, for gaps to the overall rate.
        Feldman et al., "Certifying and removing disparate impact", 2015, for the four-fifths rule.
    """
    shape = jnp.shape(rates.value) if isinstance(rates, Measurement) else None
    if shape == ():
        raise ValueError("groups is None, but a gap needs each row's group.")
    if shape is None or len(shape) > 1 or rates.edited or rates.tally is None or not fits(rates.tally, shape):
        raise ValueError("rates must be what a rate or alx.mean returned, with groups and unchanged.")
    if rates.tally.factor.shape[-2] > 1:
        raise ValueError("rates holds gaps already. Pass the rate of each group.")
    count = shape[0]
    names = [*(rates.names if np.shape(rates.names) == shape else (f"group {i}" for i in range(count))), "overall"]
    pairs, factor = _pairs(count, ratio is not None, overall), 1.0
    prefix = "" if ratio is None else "ratio * " if _checks.is_traced(ratio) else f"{ratio:g} * "
    if ratio is not None:
        factor = _checks.setting("ratio", ratio, above=0)
        factor = _checks.poison(_checks.require(factor <= 1, "ratio", ratio, "at most 1"), factor)
    labels = [f"{prefix}{names[i]} - {names[j]}" for i, j in pairs]
    chosen: Any = 0 if len(pairs) == 1 else slice(None)
    statistics = _paired(statistics_of(rates), np.array(pairs[chosen]), factor)
    return with_statistics(rates.replace(names=labels[chosen]), statistics)


def _pairs(count: int, ordered: bool, overall: bool) -> list[tuple[int, int]]:
    """Which rate is added and which is subtracted. Number `count` is the overall rate."""
    if overall:
        return [(count, i) for i in range(count) if ordered] + [(i, count) for i in range(count)]
    if ordered:
        return [(i, j) for i, j in itertools.permutations(range(count), 2)]
    return [(j, i) for i, j in itertools.combinations(range(count), 2)]


@jax.jit
def _paired(by_group: Statistics, pairs: Array, factor: Array) -> Statistics:
    """The statistics of factor·rate[i] − rate[j], for each pair (i, j)."""
    overall = merge(by_group, 0)
    last = jnp.full_like(overall.factor, len(by_group.groups) - 1)
    overall = overall.replace(moments=overall.moments._replace(group=last))
    paired = jax.tree.map(lambda *parts: jnp.concatenate(parts)[pairs, 0], by_group, overall)
    signs = jnp.array([[factor], [-1]], paired.factor.dtype, ndmin=paired.factor.ndim)
    return paired.replace(factor=paired.factor * signs)


def _split(options: Any) -> tuple[Any, Any]:
    """The options of the rate, and those of `gaps`."""
    own = {name: options[name] for name in ("ratio", "overall") if name in options}
    return {name: value for name, value in options.items() if name not in own}, own


def demographic_parity(logits: ArrayLike, groups: Column, **options: Unpack[GapOptions]) -> Measurement:
    """The `gaps` in positive rate. For two groups, group 1's less group 0's.

    Example:
        >>> alx.rates.demographic_parity([2.0, -1.0, 3.0, 1.0], [0, 0, 1, 1]).value.tolist()
        0.5

    References:
        Dwork et al., "Fairness through awareness", 2012, where it is called statistical parity.
    """
    of_rate, of_gaps = _split(options)
    return gaps(positive_rate(logits, groups, **of_rate), **of_gaps)


def equal_opportunity(logits: ArrayLike, labels: Column, groups: Column, **options: Unpack[GapOptions]) -> Measurement:
    """The `gaps` in true positive rate.

    Example:
        >>> alx.rates.equal_opportunity([2.0, -1.0, 3.0, 1.0], [1, 1, 1, 0], [0, 0, 1, 1]).value.tolist()
        0.5

    References:
        Hardt, Price and Srebro, "Equality of opportunity in supervised learning", 2016.
    """
    of_rate, of_gaps = _split(options)
    return gaps(true_positive_rate(logits, labels, groups, **of_rate), **of_gaps)


def equalized_odds(logits: ArrayLike, labels: Column, groups: Column, **options: Unpack[GapOptions]) -> Measurement:
    """The `gaps` in true and in false positive rate, on a first axis of 2.

    Example:
        >>> alx.rates.equalized_odds([2.0, -1.0, 3.0, 1.0], [1, 0, 1, 0], [0, 0, 1, 1]).value.tolist()
        [0.0, 1.0]

    References:
        Hardt, Price and Srebro, "Equality of opportunity in supervised learning", 2016.
    """
    of_rate, of_gaps = _split(options)
    true, false = (
        gaps(rate(logits, labels, groups, **of_rate), **of_gaps) for rate in (true_positive_rate, false_positive_rate)
    )
    names = [np.char.add(f"{kind} positives: ", true.names).tolist() for kind in ("true", "false")]
    statistics = jax.tree.map(lambda *both: jnp.stack(both), true.tally, false.tally)
    return with_statistics(true.replace(names=names), statistics)
