"""Values, bounds and violations. `between` is two inequalities, whose two sides are on a trailing axis."""

from typing import Any, Literal

import jax.numpy as jnp
from jax import Array

Kind = Literal["at_most", "at_least", "equal_to", "between"]


def violation_of(kind: Kind, bound: Array, value: Array) -> Array:
    """The signed violation of each side: positive means broken."""
    if kind == "between":
        return jnp.stack([bound[..., 0] - value, value - bound[..., 1]], -1)
    return bound - value if kind == "at_least" else value - bound


def value_of(kind: Kind, bound: Array, violation: Array) -> Array:
    if kind == "between":  # From the nearer side, which has lost the least to rounding.
        low, high = violation[..., 0], violation[..., 1]
        return jnp.where(low > high, bound[..., 0] - low, bound[..., 1] + high)
    return bound - violation if kind == "at_least" else bound + violation


def excess_over(kind: Kind, bound: Any, low: Any, high: Any) -> Any:
    """How far outside its bounds the worst value from `low` to `high` is; negative inside. In JAX or NumPy.

    With the ends swapped it is the excess of the best value.
    """
    floor, ceiling = (bound[..., 0], bound[..., 1]) if kind == "between" else (bound, bound)
    under, over = floor - low, high - ceiling
    return over if kind == "at_most" else under if kind == "at_least" else under.clip(min=over)


def to_sides(kind: Kind, array: Array) -> Array:
    """Repeat an array of elements for each side."""
    return jnp.stack([array, array], -1) if kind == "between" else array


def least_side(kind: Kind, array: Array) -> Array:
    """Back from sides to elements, by the lesser of the two."""
    return array.min(-1) if kind == "between" else array


def net_multiplier(kind: Kind, sides: Array) -> Array:
    """λ as users see it: for `between`, the upper side's less the lower's."""
    return sides[..., 1] - sides[..., 0] if kind == "between" else sides


def side_multipliers(kind: Kind, multiplier: Array) -> Array:
    return jnp.maximum(jnp.stack([-multiplier, multiplier], -1), 0) if kind == "between" else multiplier
