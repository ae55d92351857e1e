"""Bounds: how they are checked and stored, and how they turn a value into a violation.

`between` is stored as two one-sided constraints, low − g ≤ 0 and g − high ≤ 0. These are its two sides, and they lie
on a trailing axis of every array that has an entry for each multiplier. The other kinds have one side and no such axis.
"""

from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from jax.typing import ArrayLike

from alx import _checks

Kind = Literal["at_most", "at_least", "equal_to", "between"]
Bound = ArrayLike | Callable[[Any], ArrayLike]
Schedules = tuple[optax.Schedule | None, ...]  # One entry for each side; None where the bound is constant.


def violation_of(kind: Kind, bound: Array, value: Array) -> Array:
    """The signed violation of each side: positive means broken. `value` may have an axis of samples first."""
    bound = lax.broadcast_to_rank(bound, value.ndim + (kind == "between"))
    if kind == "between":
        return jnp.stack([bound[..., 0] - value, value - bound[..., 1]], -1)
    return bound - value if kind == "at_least" else value - bound


def value_of(kind: Kind, bound: Array, violation: Array) -> Array:
    """The inverse of `violation_of`. For `between` it uses the nearer side, which has lost the least to rounding."""
    if kind == "between":
        under, over = violation[..., 0], violation[..., 1]
        return jnp.where(under > over, bound[..., 0] - under, bound[..., 1] + over)
    return bound - violation if kind == "at_least" else bound + violation


def excess_over(kind: Kind, bound: Any, low: Any, high: Any = None) -> Any:
    """How far a value, or the worst one from `low` to `high`, lies outside the bounds. It is negative inside.

    With `low` and `high` swapped, it gives the excess of the best value in that range. It takes JAX or NumPy.
    """
    floor, ceiling = (bound[..., 0], bound[..., 1]) if kind == "between" else (bound, bound)
    under, over = floor - low, (low if high is None else high) - ceiling
    return over if kind == "at_most" else under if kind == "at_least" else under.clip(min=over)


def to_sides(kind: Kind, array: Array) -> Array:
    """Repeat each element's entry for each of its sides."""
    return jnp.stack([array, array], -1) if kind == "between" else array


def least_side(kind: Kind, array: Array) -> Array:
    """One entry for each element: the lesser of its sides' entries."""
    return array.min(-1) if kind == "between" else array


def net_multiplier(kind: Kind, sides: Array) -> Array:
    """λ as users see it: for `between`, the upper side's multiplier less the lower side's."""
    return sides[..., 1] - sides[..., 0] if kind == "between" else sides


def side_multipliers(kind: Kind, multiplier: Array) -> Array:
    """The inverse of `net_multiplier`, in which at most one side of an element has a multiplier above 0."""
    return jnp.maximum(jnp.stack([-multiplier, multiplier], -1), 0) if kind == "between" else multiplier


def named_sides(kind: Kind, bound: Any) -> dict[str, Bound]:
    """The bound that `replace` was given, with each side under the name that errors should call it."""
    if kind != "between":
        return {"bound": bound}
    is_pair = isinstance(bound, tuple | list) and len(bound) == 2
    if is_pair and (type(bound) is tuple or np.ndim(bound[0]) == 0):
        return {"low": bound[0], "high": bound[1]}
    # A list of two arrays is ambiguous: it may be the lows and the highs, or the ranges of two elements.
    if is_pair or callable(bound) or (array := _checks.numbers("bound", bound)).shape[-1:] != (2,):
        raise ValueError(f"The bound of between must be a pair, as in replace(bound=(low, high)), but got {bound!r}.")
    return {"low": array[..., 0], "high": array[..., 1]}


def initial_bounds(sides: dict[str, Bound]) -> dict[str, Any]:
    """Each side's bound as a finite array. For a schedule, that is its value before any update."""
    return {name: _checks.finite(name, side(0) if callable(side) else side) for name, side in sides.items()}


def checked_bound(kind: Kind, sides: dict[str, Bound], shape: tuple[int, ...]) -> tuple[Array, Schedules]:
    """The bound as a state stores it, and its schedules. A traced bound cannot be refused, so a bad one becomes NaN."""
    bounds = [_broadcast(name, side, shape) for name, side in initial_bounds(sides).items()]
    schedules = tuple(side if callable(side) else None for side in sides.values())
    if kind != "between":
        return jnp.array(bounds[0]), schedules
    ordered = _checks.require(bounds[0] <= bounds[1], "low", bounds[0], f"at most high, {sides['high']}")
    return jnp.stack([_checks.poison(ordered, bound) for bound in bounds], -1), schedules


def checked_multiplier(name: str, kind: Kind, given: ArrayLike, shape: tuple[int, ...]) -> Array:
    """A λ that the user gave, as a state stores it."""
    array = _broadcast(name, _checks.finite(name, given), shape)
    if kind in ("at_most", "at_least"):
        array = _checks.poison(_checks.require(array >= 0, name, array, "at least 0 for an inequality"), array)
    return side_multipliers(kind, jnp.array(array))


def scheduled_bounds(schedules: Schedules, updates: Array, rank: int) -> tuple[Array | None, ...]:
    """Each schedule's value after this many updates. It has `rank` axes, but is not repeated for every element."""
    with jax.numpy_dtype_promotion("standard"):  # Optax's schedules mix the integer count with floats.
        values = [None if schedule is None else schedule(updates) for schedule in schedules]
    return tuple(None if x is None else lax.broadcast_to_rank(jnp.array(x, float), rank) for x in values)


def present_bound(kind: Kind, stored: Array, scheduled: tuple[Array | None, ...]) -> Array:
    """The stored bound, with the value of its schedule in place of each side that has one."""
    for side, value in enumerate(scheduled):
        if value is not None:
            stored = jnp.asarray(stored).at[(..., side) if kind == "between" else ...].set(value)
    return stored


def _broadcast(name: str, array: Any, shape: tuple[int, ...]) -> Any:
    try:
        return (jnp if isinstance(array, jax.Array) else np).broadcast_to(array, shape)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"{name} has shape {array.shape}, which does not broadcast to the constraint's shape {shape}."
        ) from error
