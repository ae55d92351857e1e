"""Arithmetic that stays finite."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax


def is_finite(x: Array) -> Array:
    """`jnp.isfinite`, read off the exponent's bits, since fast math takes every float to be finite."""
    return exponent(x) < jnp.finfo(x.dtype).maxexp


def exponent(x: Array) -> Array:
    """⌊log₂|x|⌋ as an int16, read off its bits. That of 0 is below any other."""
    info = jnp.finfo(x.dtype)
    biased = lax.bitcast_convert_type(x, jnp.dtype(f"int{info.bits}")) >> info.nmant & (2**info.nexp - 1)
    return (biased + info.minexp - 1).astype(jnp.int16)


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
