"""The recent values of each element, which reports read."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from alx._numerics import running_rms


class History(NamedTuple):
    """One element's record."""

    last: Array
    mean: Array
    spread: Array  # RMS of recent values about that mean.
    peak: Array  # The greatest |excess|.
    misses: Array  # Non-finite observations in a row.

    @classmethod
    def empty(cls, shape: tuple[int, ...]) -> "History":
        zero = jnp.zeros(shape)
        return cls(zero, zero, zero, zero, jnp.zeros(shape, jnp.int32))

    def add(self, value: Array, share: Array, excess: Array, multiplier: Array, count: Array) -> "History":
        """Record a value whose weight is `share` times the typical one, after `count` earlier ones."""
        rate = jnp.minimum(recent_rate(count.astype(value.dtype) + 1) * share, 1)
        spread = running_rms(self.spread, jnp.where(count == 0, 0, value - self.mean), rate)
        mean = (1 - rate) * self.mean + rate * value
        return History(value, mean, spread, jnp.maximum(self.peak, abs(excess)), 0 * self.misses)

    def miss(self) -> "History":
        return self._replace(misses=self.misses + 1)


def recent_rate(observations: Array) -> Array:
    return (10 / (observations + 9)).clip(min=0.01)
