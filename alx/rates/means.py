"""Means over rows, by group. Every rate is one."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from alx import _checks
from alx._replicas import unsharded
from alx.measurement.measurement import Measurement, with_statistics
from alx.measurement.pooling import pool_replicas
from alx.measurement.statistics import JUDGING, STEERING, Moments, Statistics, Sums, merge_moments
from alx.rates.rows import Column, RowOptions, Rows, column, rows

GOLDEN = 0x9E3779B9  # 2³² over the golden ratio. Its multiples split the rows evenly, whatever period their order has.
STEERING_SHARE = 1 / 3  # A direction needs fewer rows than a bound does.
BUCKET = 1024  # Rows are summed in buckets of at least this many, so that rounding does not build up over a long sum.


class Scores(NamedTuple):
    """Each row's value, and how far the row is among those that the mean is over."""

    values: Any
    among: Any = 1.0


def mean(
    values: ArrayLike,
    groups: Column | None = None,
    *,
    surrogate: ArrayLike | None = None,
    within: tuple[float, float] | None = None,
    **options: Unpack[RowOptions],
) -> Measurement:
    """The mean of per-example values, as a `Measurement` that knows how uncertain it is.

    Args:
        values: One for each example, with shape (n,) or (n, 1).
        groups: Each example's group. With it, there is one mean per group.
        surrogate: A smooth stand-in for each value, which supplies the gradient.
        within: The least and the greatest that a value can ever be; either may be infinite. For bools, (0, 1).
            Without it, `interval` assumes that the sample shows the tails, and makes no claim on a very skewed one.
        options: `weights`, `mask`, `names`, `num_groups` and `axis_name`, as in `alx.rates`.

    Example:
        >>> alx.mean([1.0, 2.0, 6.0], ["a", "a", "b"], names=["a", "b"]).value.tolist()
        [1.5, 6.0]
    """
    if within is None:
        within = (0, 1) if _checks.numbers("values", values).dtype == np.bool_ else (-np.inf, np.inf)
    limits = _checks.numbers("within", within).astype(_checks.default_float())
    if limits.shape != (2,):
        raise ValueError(f"within must be a pair (low, high), but got {within!r}.")
    values = column("values", _checks.floats("values", values), None)
    batch = rows(len(values), groups, **options)
    outside = ((values < limits[0]) | (values > limits[1])) & batch.present
    valid = _checks.require(~outside, "values", values, f"within {within}") & jnp.isfinite(values)
    soft = (
        None if surrogate is None else Scores(column("surrogate", _checks.floats("surrogate", surrogate), len(values)))
    )
    return measured(batch, (Scores(values), soft, None), valid, limits)


def measured(
    batch: Rows, scores: Sequence[Scores | None], valid: ArrayLike, limits: Any = (0.0, 1.0), **fields: Any
) -> Measurement:
    """The means of the hard, soft and sharp `scores` in each group; NaN unless every row that is present is `valid`."""
    sound = (batch.valid & (valid | ~batch.present)).all()
    statistics = _statistics(scores, batch.weights, batch.groups, sound, limits, batch.names)
    own = with_statistics(Measurement(None, names=batch.names, **fields), statistics)
    return own if batch.axis_name is None else pool_replicas([own], None, batch.axis_name)[0][0]


@functools.partial(jax.jit, static_argnames="names")
def _statistics(
    scores: Sequence[Any], weights: Array, groups: Any, sound: Array, limits: Any, names: tuple[str, ...] | None
) -> Statistics:
    """Each row goes to a cell, which is one of the two parts of its group."""
    scores, weights, groups = jax.tree.map(unsharded, (scores, lax.stop_gradient(weights), groups))
    count = 2 * len(names or [None])
    steers = jnp.arange(len(weights), dtype=jnp.uint32) * np.uint32(GOLDEN) < np.uint32(STEERING_SHARE * 2**32)
    cells = jnp.where(steers, STEERING, JUDGING) + (0 if names is None else 2 * groups.astype(int))

    def total(rows: Array) -> Array:
        return jax.ops.segment_sum(rows, cells, count, bucket_size=max(count, BUCKET))

    def greatest(rows: Array) -> Array:
        return jax.ops.segment_max(rows, cells, count)

    def weighted(scores: Scores) -> tuple[Array, Array]:
        among, values = (jnp.where(weights != 0, jnp.asarray(x, weights.dtype), 0) for x in reversed(scores))
        return weights * among, values

    def sums(w: Array, x: Array) -> Sums:
        # Bad input has to show as a NaN value, not as an absence.
        return Sums(jnp.where(sound, total(w), 1), total(w * x) * jnp.where(sound, 1, jnp.nan))

    soft, sharp = (None if each is None else sums(*weighted(each)) for each in scores[1:])
    w, x = weighted(scores[0])
    one, zero, unit = (w > 0).astype(w.dtype), jnp.zeros_like(w), jnp.ones(count, w.dtype)
    of_rows = Moments(one, w, x, x, one, zero, one, *[zero] * 7)
    moments = merge_moments(of_rows, total, greatest, lambda whole: whole[cells])._replace(
        floor=limits[0] * unit, ceiling=limits[1] * unit, group=jnp.arange(count, dtype=w.dtype) // 2, unit=unit
    )
    statistics = Statistics(unit, sums(w, x), soft, sharp, moments, (*(names or ()), "the sample"))
    return jax.tree.map(lambda x: x.reshape((1, 2) if names is None else (-1, 1, 2)), statistics)
