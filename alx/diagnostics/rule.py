"""What `report`, `metrics`, `keep_best` and `finish` share: the states in a pytree, and when a value holds."""

import functools
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from alx import _checks
from alx._arrays import PyTree, name_of, nodes
from alx._wrappers import ConstrainedState
from alx.measurement.measurement import checked, weights_of
from alx.multipliers.indexed import in_state_shape
from alx.multipliers.state import DualState
from alx.projection.transformations import ProjectionState

State = DualState | ConstrainedState | ProjectionState

TOLERANCE = 1e-3  # Of the bound: far above float32's rounding, and below what a stated bound means.


def named_states(tree: PyTree) -> dict[str, State]:
    """Every state of alx in `tree`. A dual state is named by its path among the duals."""
    found: dict[str, State] = {}
    for name, state in _walk(tree):
        taken = (name if n == 1 else f"{name}_{n}" for n in range(1, len(found) + 2))
        found[next(candidate for candidate in taken if candidate not in found)] = state
    if not found:
        raise ValueError(
            f"duals_or_opt_state holds no state of alx; got a {type(tree).__name__}. "
            "Pass a DualState, a pytree of them, or the state of constrained or projected."
        )
    return found


def _walk(tree: PyTree) -> Iterator[tuple[str, State]]:
    kinds: Any = (DualState, ConstrainedState, ProjectionState)
    for path, state in nodes(tree, kinds):
        if isinstance(state, DualState):
            yield name_of(path) or "constraint", state
            continue
        if isinstance(state, ConstrainedState):
            yield from _walk(state.duals)
        yield "constrained" if isinstance(state, ConstrainedState) else "projection", state
        yield from _walk(state.inner_state)


def tolerance_of(state: DualState, given: float | None = None) -> Array:
    """The excess at which each element still holds: `given`, or a thousandth of the bound.

    A bound of 0 has no size, so the greatest distance from it seen stands in, up to 1, so that one wild value
    cannot excuse everything. Before any is seen, an inequality gets no tolerance and an equality gets 0.001.
    """
    if given is not None:
        return jnp.full(state.shape, _checks.setting("tolerance", given, at_least=0), state.bound.dtype)
    return _default_tolerance(state.kind, state.bound, state.summary.reach)


@functools.partial(jax.jit, static_argnums=0)
def _default_tolerance(kind: str, bound: Array, reach: Array) -> Array:
    size, is_equality = abs(bound), jnp.array(kind == "equal_to")
    if kind == "between":
        size, width = size.max(-1), jnp.diff(bound)[..., 0]
        size, is_equality = jnp.where(width > 0, jnp.minimum(size, width), size), width == 0
    return TOLERANCE * jnp.where(size > 0, size, jnp.where(is_equality & (reach == 0), 1, jnp.minimum(reach, 1)))


def values_of(name: str, state: DualState, given: PyTree) -> tuple[Array, Array]:
    """The values that `given` has for each element of the state, and which elements it measures."""
    measured = checked(name, given, state.shape)
    measured = measured if measured.index is None else in_state_shape(measured, state.shape)
    return measured.value, weights_of(measured) > 0


def sides_of(state: DualState) -> int:
    """In how many ways the constraint can be broken."""
    return math.prod(state.shape) * (1 if state.kind in ("at_most", "at_least") else 2)


def alpha_of(duals: PyTree, confidence: float) -> float:
    """The chance of being wrong that each end of an interval is allowed, so that all hold with `confidence`."""
    level = float(_checks.scalar("confidence", confidence))
    if not 0.5 <= level < 1:
        raise ValueError(f"confidence must be from 0.5 to below 1, such as 0.95, but got {confidence!r}.")
    if not nodes(duals, DualState):
        raise ValueError("confidence was given, but there is no dual state to make a claim about. Leave it out.")
    return (1 - level) / sum(sides_of(state) for _, state in nodes(duals, DualState))
