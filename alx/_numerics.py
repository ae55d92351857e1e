"""Arithmetic that stays finite."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax


def is_finite(x: Array) -> Array:
    """`jnp.isfinite`, read off the exponent's bits, since fast math takes every float to be finite."""
    info = jnp.finfo(x.dtype)
    exponent = (2**info.nexp - 1) << info.nmant
    return lax.bitcast_convert_type(x, jnp.dtype(f"int{info.bits}")) & exponent != exponent


def plus(count: Array, more: Array | int) -> Array:
    """An integer count that stops at its greatest value, rather than wrap."""
    return count + jnp.minimum(jnp.asarray(more, count.dtype), jnp.iinfo(count.dtype).max - count)


def greatest(x: Array, among: Array) -> Array:
    """Marks the greatest of some elements. `x == x.max()` may mark none, as XLA can round the two differently."""
    return among & (jnp.arange(x.size).reshape(x.shape) == jnp.argmax(jnp.where(among, x, -jnp.inf)))


def ratio(numerator: Array | float, denominator: Array) -> Array:
    """The quotient, or 0 where the denominator is 0."""
    return jnp.where(denominator == 0, 0, numerator / jnp.where(denominator == 0, 1, denominator))


def ramp(x: Array) -> Array:
    return jnp.clip(x, 0, 1)


def toward(mean: Array | float, sample: Array | float, rate: Any) -> Array:
    return mean + rate * (sample - mean)  # A constant stays exactly itself.


def running_rms(rms: Array, sample: Array, rate: Array) -> Array:
    return jnp.hypot(jnp.sqrt(1 - rate) * rms, jnp.sqrt(rate) * sample)  # Squares would overflow first.
