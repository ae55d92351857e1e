"""The sums behind a mean, or behind a difference of means.

A gap is not the mean of the gaps of its shards, so replicas and batches add these sums, and only then form the value.

Every array has the shape of the value and two more axes: one for the means that are added up, and one for two fixed
parts of the rows. `finish` steers by one part and judges by the other.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from alx._numerics import ratio

STEERING, JUDGING = 0, 1


class Sums(NamedTuple):
    """Σw and Σw·x, over rows with weights w and values x."""

    weight: Any
    total: Any


class Scatter(NamedTuple):
    """What it takes to say how uncertain a mean is."""

    squares: Any  # Σw²
    centre: Any  # The mean of x under the weights w².
    spread: Any  # Its standard deviation under them.
    heaviest: Any  # The greatest w.
    least: Any
    greatest: Any
    floor: Any  # What x can never be below, or −∞.
    ceiling: Any
    unit: Any  # 1, unless `jax.tree.map` has scaled every leaf. Dividing by it undoes that.


class Tally(NamedTuple):
    """The value is Σ factor·total/weight of the `hard` sums, and its surrogate the same of the `soft` ones."""

    factor: Any
    hard: Sums
    soft: Sums | None
    sharp: Sums | None  # Of a rate: a second surrogate, with nearly the slope of the hard value, for `finish`.
    scatter: Scatter | None


@jax.jit
def formed(tally: Tally) -> tuple[Array, Array | None, Array]:
    """The value, its surrogate and its weight. All are 0 where one of the means has no rows."""
    weights = tally.hard.weight.sum(-1)
    weight = weights[..., 0]
    for other in jnp.unstack(weights, axis=-1)[1:]:
        weight *= ratio(other, weight + other)  # The inverse of the sum's variance, up to a constant.
    present = (weights > 0).all(-1, keepdims=True)

    def value(sums: Sums) -> Array:
        means = jnp.where(present, sums.total.sum(-1), 0) / jnp.where(present, sums.weight.sum(-1), 1)
        return (tally.factor[..., 0] * means).sum(-1)

    return value(tally.hard), None if tally.soft is None else value(tally.soft), weight


@jax.jit
def agrees(tally: Tally, value: Array, surrogate: Array | None, weight: Array | None) -> Array:
    """Whether these are still what the tally forms, up to rounding in the terms of which they are differences."""
    tolerance = float(jnp.finfo(value.dtype).eps) ** 0.5
    sizes = formed(jax.tree.map(abs, tally._replace(scatter=None)))
    given = zip((value, surrogate, weight), formed(tally._replace(scatter=None)), sizes, strict=True)
    return ~jnp.stack([abs(a - b) > tolerance * size for a, b, size in given if a is not None and b is not None]).any(0)


@functools.partial(jax.jit, static_argnames="axis")
def merged(tally: Tally, axis: int) -> Tally:
    """The tally of all the rows along `axis`, which is kept with a length of 1."""

    def total(x: Array) -> Array:
        return x.sum(axis, keepdims=True)

    def greatest(x: Array) -> Array:
        return x.max(axis, keepdims=True)

    hard, soft, sharp = jax.tree.map(total, (tally.hard, tally.soft, tally.sharp))
    if tally.scatter is None:
        return Tally(greatest(tally.factor), hard, soft, sharp, None)
    s, present = tally.scatter, tally.hard.weight > 0
    share = ratio(s.squares, total(s.squares))
    centre = total(share * s.centre)
    scatter = Scatter(
        total(s.squares),
        centre,
        jnp.sqrt(total(share * (s.spread**2 + (s.centre - centre) ** 2))),
        greatest(s.heaviest),
        *extremes(s.least, s.greatest, present, axis),
        *map(greatest, (s.floor, s.ceiling, s.unit)),
    )
    return Tally(greatest(tally.factor), hard, soft, sharp, scatter)


def extremes(low: Array, high: Array, present: Array, axis: int) -> tuple[Array, Array]:
    """The least of `low` and the greatest of `high` where present, or 0 if nothing is. `axis` is kept."""
    least = jnp.where(present, low, jnp.inf).min(axis, keepdims=True, initial=jnp.inf)
    greatest = jnp.where(present, high, -jnp.inf).max(axis, keepdims=True, initial=-jnp.inf)
    some = present.any(axis, keepdims=True)
    return jnp.where(some, least, 0), jnp.where(some, greatest, 0)


def joined(stacked: Tally) -> Tally:
    """One tally from those of several batches or replicas, stacked on a first axis."""
    return jax.tree.map(lambda x: x[0], merged(stacked, 0))


def part(tally: Tally, which: int) -> Tally:
    return jax.tree.map(lambda x: x[..., which : which + 1], tally)
