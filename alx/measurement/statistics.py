"""The sufficient statistics of a weighted mean, or of a difference of two.

A gap is not the mean of the gaps of its shards. So replicas and batches merge these statistics, and only then compute
the value.

Every array has the shape of the value and two more axes. The first is for the one or two means that are added up. The
second is for two fixed parts of the rows: `finish` takes its direction from one part, and is judged on the other.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax

from alx._arrays import ratio

STEERING, JUDGING = 0, 1

Reduction = Callable[[Array], Array]


class Sums(NamedTuple):
    """Σw and Σw·x, over rows with weights w and values x."""

    weight: Array
    total: Array


class Moments(NamedTuple):
    """What a confidence interval needs to know of the rows.

    The moments are those of u = (x − least) / (greatest − least), with weights v = w / heaviest. Both lie from 0 to 1,
    so neither the size of the weights nor an offset in the values costs any precision.
    """

    rows: Array  # How many have a weight above 0.
    heaviest: Array  # The greatest w.
    least: Array  # The least x.
    greatest: Array
    weight: Array  # Σv
    mean: Array  # The mean of u under the weights v.
    squares: Array  # Σv²
    centre: Array  # The mean of u under the weights v², which are those that the error of `mean` depends on.
    variance: Array  # The second central moment under them.
    third: Array  # The third.
    floor: Array  # What x can never be below, or −∞.
    ceiling: Array
    group: Array  # The rows' place in `Statistics.groups`.
    unit: Array  # 1, unless `jax.tree.map` has scaled every array. Dividing by it undoes that.


class Statistics(struct.PyTreeNode):
    """The value is Σ factor·total/weight of the `hard` sums, and its surrogate is the same of the `soft` sums.

    A rate also has `sharp` sums. They give a second surrogate, for `finish`, with nearly the slope of the hard value.
    """

    factor: Array
    hard: Sums
    soft: Sums | None
    sharp: Sums | None
    moments: Moments | None
    groups: tuple[str, ...] = struct.field(pytree_node=False)


@jax.jit
def evaluate(statistics: Statistics) -> tuple[Array, Array | None, Array]:
    """The value, its surrogate and its weight. All are 0 where one of the means has no rows."""
    weights = statistics.hard.weight.sum(-1)
    weight = weights[..., 0]
    for other in jnp.unstack(weights, axis=-1)[1:]:
        weight *= ratio(other, weight + other)  # The inverse of the sum's variance, up to a constant.
    present = (weights > 0).all(-1, keepdims=True)

    def value(sums: Sums) -> Array:
        means = jnp.where(present, sums.total.sum(-1), 0) / jnp.where(present, sums.weight.sum(-1), 1)
        return (statistics.factor[..., 0] * means).sum(-1)

    return value(statistics.hard), None if statistics.soft is None else value(statistics.soft), weight


@jax.jit
def agrees(statistics: Statistics, value: Array, surrogate: Array | None, weight: Array | None) -> Array:
    """Whether these are still what `evaluate` gives, up to rounding in the terms of which they are differences."""
    tolerance = float(jnp.finfo(value.dtype).eps) ** 0.5
    sizes = evaluate(jax.tree.map(abs, statistics.replace(moments=None)))
    given = zip((value, surrogate, weight), evaluate(statistics.replace(moments=None)), sizes, strict=True)
    return ~jnp.stack([abs(a - b) > tolerance * size for a, b, size in given if a is not None and b is not None]).any(0)


@functools.partial(jax.jit, static_argnames="axis")
def merge(statistics: Statistics, axis: int) -> Statistics:
    """The statistics of all the rows along `axis`, which is kept with a length of 1."""
    total, greatest = (functools.partial(reduce, axis=axis, keepdims=True) for reduce in (jnp.sum, jnp.max))
    hard, soft, sharp = jax.tree.map(total, (statistics.hard, statistics.soft, statistics.sharp))
    moments = None if statistics.moments is None else merge_moments(statistics.moments, total, greatest, lambda x: x)
    return Statistics(greatest(statistics.factor), hard, soft, sharp, moments, statistics.groups)


def merge_moments(parts: Moments, total: Reduction, greatest: Reduction, to_parts: Reduction) -> Moments:
    """The moments of wholes from those of their parts, which may be single rows.

    `total` and `greatest` reduce over the parts of each whole, and `to_parts` gives each part the entry of its whole.
    """
    parts = lax.stop_gradient(parts)
    present, rows = parts.rows > 0, total(parts.rows)

    def greatest_present(x: Array) -> Array:
        return jnp.where(rows > 0, greatest(jnp.where(present, x, -jnp.inf)), 0)

    heaviest, low, high = map(greatest_present, (parts.heaviest, -parts.least, parts.greatest))
    low = -low
    # In the units of the whole, a part's u becomes shift + stretch·u.
    width = jnp.where(present, to_parts(high - low), 0)
    shift, stretch = ratio(parts.least - to_parts(low), width), ratio(parts.greatest - parts.least, width)
    scale = ratio(parts.heaviest, to_parts(heaviest))
    weight, squares = scale * parts.weight, scale**2 * parts.squares

    def average(x: Array, weights: Array) -> Array:
        return ratio(total(weights * x), total(weights))

    centres, variances = shift + stretch * parts.centre, stretch**2 * parts.variance
    centre = average(centres, squares)
    offset = centres - to_parts(centre)
    return Moments(
        rows,
        heaviest,
        low,
        high,
        total(weight),
        average(shift + stretch * parts.mean, weight),
        total(squares),
        centre,
        average(variances + offset**2, squares),
        average(stretch**3 * parts.third + 3 * variances * offset + offset**3, squares),
        *map(greatest, (parts.floor, parts.ceiling, parts.group, parts.unit)),
    )
