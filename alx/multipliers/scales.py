"""The scale of each element of an array, where they are in different units: a gap of 0.02 beside a latency of 100."""

import jax.numpy as jnp
from jax import Array

from alx._numerics import exponent
from alx.multipliers.sides import Kind, to_sides

ALIKE = 2  # Powers of two. Bounds and violations in one unit often differ by this much.


def scales_of(kind: Kind, bound: Array, magnitude: Array) -> Array:
    """For each multiplier a power of two: 1 for the greatest elements, and less for one that is far smaller.

    It must be so by two witnesses, its bound and its greatest violation, since either alone may be small by chance.
    A bound of 0 says nothing. `magnitude` is as in `Window`.
    """
    size = abs(bound)
    if kind == "between":
        size, magnitude = (to_sides(kind, x.max(-1)) for x in (size, magnitude))
    below = jnp.maximum(*(powers - powers.max() for powers in (exponent(size), magnitude)))
    return jnp.where((size > 0) & (below < -ALIKE), 2.0 ** (below + ALIKE).astype(bound.dtype), 1)
