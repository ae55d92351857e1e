"""Sums and counts that stay exact far beyond one float's precision."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from alx._checks import default_float


class Sum(NamedTuple):
    """The number `high + low`, where `low` holds what rounding dropped from `high`."""

    high: Array
    low: Array

    def add(self, term: Array) -> "Sum":
        high, error = _two_sum(self.high, term)
        return Sum(*_two_sum(high, self.low + error))

    def reaches(self, other: "Sum") -> Array:
        return (self.high - other.high) + (self.low - other.low) >= 0


def _two_sum(a: Array, b: Array) -> tuple[Array, Array]:
    """a + b, and its exact rounding error."""
    total = a + b
    a_is_larger = abs(a) >= abs(b)
    return total, jnp.where(a_is_larger, b, a) - (total - jnp.where(a_is_larger, a, b))


def exact_count(count: Any) -> Sum:
    """A count of up to 2⁴⁴ as two floats, each of which can be summed over replicas without rounding."""
    high = count // 2**20 * 2**20
    return Sum(jnp.asarray(high, default_float()), jnp.asarray(count - high, default_float()))
