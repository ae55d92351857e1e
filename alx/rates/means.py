"""Means over rows, by group. Every rate is one."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from alx import _checks, _replicas
from alx._numerics import ratio
from alx.measurement import tallies
from alx.measurement.measurement import Measurement, from_tally
from alx.measurement.tallies import Scatter, Sums, Tally
from alx.rates.rows import RowOptions, Rows, column, rows

GOLDEN = 0x9E3779B9  # 2³² over the golden ratio. Its multiples split the rows evenly, whatever period their order has.
STEERING_SHARE = 1 / 3  # A direction needs fewer rows than a bound does.


class Scores(NamedTuple):
    """Each row's value, and how far the row is among those that the mean is over."""

    values: Any
    among: Any = 1.0


def mean(
    values: ArrayLike,
    groups: ArrayLike | None = None,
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
            Without it, `interval` has to assume that the sample shows the tails.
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
    batch: Rows, scores: Sequence[Any], valid: Any, limits: Any = (0.0, 1.0), predicted: Any = None
) -> Measurement:
    """The means of the hard, soft and sharp `scores` in each group; NaN unless every row that is present is `valid`."""
    sound = (batch.valid & (valid | ~batch.present)).all()
    count = None if batch.names is None else len(batch.names)
    tally = _tally(scores, batch.weights, batch.groups, sound, limits, count)
    if batch.axis_name is not None:
        own = jax.tree.map(lambda x: _replicas.in_own_slot(x[None], batch.axis_name), tally)
        every, predicted = _replicas.total((own, predicted), batch.axis_name)
        tally = tallies.joined(every)
    return from_tally(tally, names=batch.names, predicted=predicted, pooled_over=_replicas.axes(batch.axis_name))


@functools.partial(jax.jit, static_argnames="count")
def _tally(scores: Sequence[Any], weights: Array, groups: Any, sound: Array, limits: Any, count: int | None) -> Tally:
    steers = jnp.arange(len(weights), dtype=jnp.uint32) * np.uint32(GOLDEN) < np.uint32(STEERING_SHARE * 2**32)
    cell = jnp.where(steers, tallies.STEERING, tallies.JUDGING) + (0 if count is None else 2 * groups.astype(int))
    members = cell[None] == jnp.arange(2 * (count or 1), dtype=cell.dtype)[:, None]
    weights = lax.stop_gradient(weights)

    def weighed(scores: Scores) -> tuple[Array, Array]:
        among, values = (jnp.where(weights != 0, jnp.asarray(x, weights.dtype), 0) for x in reversed(scores))
        return weights * among, values

    def total(rows: Array) -> Array:
        return jnp.where(members, jnp.array(rows, ndmin=2), 0).sum(-1)

    def sums(w: Array, x: Array) -> Sums:
        # Bad input has to show as a NaN value, not as an absence.
        return Sums(jnp.where(sound, total(w), 1), total(w * x) * jnp.where(sound, 1, jnp.nan))

    soft, sharp = (None if each is None else sums(*weighed(each)) for each in scores[1:])
    w, x = (row[None] for row in lax.stop_gradient(weighed(scores[0])))
    squares, one = total(w**2), jnp.ones(len(members), weights.dtype)
    centre = ratio(total(w**2 * x), squares)
    spread = jnp.sqrt(ratio(total((w * (x - centre[:, None])) ** 2), squares))
    least, greatest = (end[:, 0] for end in tallies.extremes(x, x, members & (w > 0), -1))
    heaviest = jnp.where(members, w, 0).max(-1, initial=0)
    scatter = Scatter(squares, centre, spread, heaviest, least, greatest, limits[0] * one, limits[1] * one, one)
    shape = (1, 2) if count is None else (count, 1, 2)
    return jax.tree.map(lambda cells: cells.reshape(shape), Tally(one, sums(*weighed(scores[0])), soft, sharp, scatter))
