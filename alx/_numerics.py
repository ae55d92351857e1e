"""Arithmetic that stays finite."""

import jax.numpy as jnp
from jax import Array


def plus(count: Array, more: Array | int) -> Array:
    """count + more, which stops at the integer type's greatest value and does not wrap around."""
    return count + jnp.minimum(jnp.asarray(more, count.dtype), jnp.iinfo(count.dtype).max - count)


def greatest(x: Array, among: Array) -> Array:
    """A mask that marks the greatest element of `x` among those that `among` marks.

    `x == x.max()` could mark none, because XLA may compute `x` twice and round the two differently.
    """
    return among & (jnp.arange(x.size).reshape(x.shape) == jnp.argmax(jnp.where(among, x, -jnp.inf)))


def ratio(numerator: Array | float, denominator: Array) -> Array:
    """The quotient, or 0 where the denominator is 0."""
    return jnp.where(denominator == 0, 0, numerator / jnp.where(denominator == 0, 1, denominator))


def toward(mean: Array | float, sample: Array | float, rate: Array | float) -> Array:
    """One step of an exponential moving average. In this form the average of a constant is exactly that constant."""
    return jnp.asarray(mean + rate * (sample - mean))


def running_rms(rms: Array, sample: Array, rate: Array) -> Array:
    """One step of an exponential moving root mean square, computed without the squares, which could overflow."""
    return jnp.hypot(jnp.sqrt(1 - rate) * rms, jnp.sqrt(rate) * sample)
