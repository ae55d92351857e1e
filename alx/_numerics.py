"""Arithmetic that stays finite."""

import jax.numpy as jnp
from jax import Array


def ratio(numerator: Array | float, denominator: Array) -> Array:
    """The quotient, or 0 where the denominator is 0."""
    return jnp.where(denominator == 0, 0, numerator / jnp.where(denominator == 0, 1, denominator))


def running_rms(rms: Array, sample: Array, rate: Array) -> Array:
    return jnp.hypot(jnp.sqrt(1 - rate) * rms, jnp.sqrt(rate) * sample)  # Squares would overflow first.
