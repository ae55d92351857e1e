"""The rule that `report`, `keep_best` and `finish` share. But for `alpha_of`, it works under jit."""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from alx import _checks
from alx._trees import PyTree, nodes
from alx.measurement.measurement import checked
from alx.measurement.pooling import weights_of
from alx.multipliers.indexed import in_range, over_repeats
from alx.multipliers.sides import excess_over
from alx.multipliers.state import DualState, pair_up

TOLERANCE = 1e-3  # Of the bound: far above float32's rounding, and below what a stated bound means.


def excess_of(state: DualState, low: ArrayLike, high: ArrayLike | None = None) -> Array:
    """How far outside its bounds a value is, or the worst point from `low` to `high`; negative inside."""
    ends = (jnp.asarray(end, state.bound.dtype) for end in (low, low if high is None else high))
    return excess_over(state.kind, state.bound, *ends)


def tolerance_of(state: DualState, given: Any = None) -> Array:
    """The excess at which each element still holds: `given`, or a thousandth of the bound.

    A bound of 0 has no size, so the greatest distance from it seen stands in, up to 1, lest one wild reading
    excuse everything. Before any is seen an inequality gets no tolerance; an equality cannot do without.
    """
    if given is not None:
        return jnp.full(state.shape, _checks.setting("tolerance", given, at_least=0), state.bound.dtype)
    size, reach = abs(state.bound), state.summary.reach
    is_equality: Any = state.kind == "equal_to"
    if state.kind == "between":
        size, width = size.max(-1), jnp.diff(state.bound)[..., 0]
        size, is_equality = jnp.where(width > 0, jnp.minimum(size, width), size), width == 0
    return TOLERANCE * jnp.where(size > 0, size, jnp.where(is_equality & (reach == 0), 1, jnp.minimum(reach, 1)))


def values_of(name: str, state: DualState, given: PyTree) -> tuple[Array, Array]:
    """The values that `given` has for each element of the state, and which elements it measures."""
    measured = checked(name, given, state.shape)
    if measured.index is None:
        return measured.value, weights_of(measured) > 0
    rows = over_repeats(measured, in_range(measured, state.shape[0]), state.shape[0])
    value, weight = (
        jnp.zeros(state.shape, x.dtype).at[rows.index].set(x, mode="drop") for x in (rows.value, rows.weight)
    )
    return value, weight > 0


def standing(duals: PyTree, values: PyTree, tolerance: Any = None) -> tuple[Array, Array]:
    """The worst excess of exact values, and whether every element is measured and holds.

    The excess is not finite if some value is not, or if nothing is measured.
    """
    worst, holds = jnp.array(-jnp.inf), jnp.array(True)
    for name, state, given in pair_up(duals, values, "values")[0]:
        value, measured = values_of(name, state, given)
        excess = jnp.where(jnp.isfinite(value), excess_of(state, value), jnp.inf)
        worst = jnp.maximum(worst, jnp.max(excess, where=measured, initial=-jnp.inf))
        holds &= jnp.all(measured & (excess <= tolerance_of(state, tolerance)))
    return worst, holds


def sides_of(state: DualState) -> int:
    """In how many ways the constraint can be broken."""
    return math.prod(state.shape) * (1 if state.kind in ("at_most", "at_least") else 2)


def alpha_of(duals: PyTree, confidence: float) -> float:
    """The chance of being wrong that each end of an interval is allowed, so that all hold with `confidence`."""
    level = float(_checks.scalar("confidence", confidence))
    if not 0.5 <= level < 1:
        raise ValueError(f"confidence must be from 0.5 to below 1, such as 0.95, but got {confidence!r}.")
    return (1 - level) / sum(sides_of(state) for _, state in nodes(duals, DualState))
