"""From violations back to the values and bounds that users think in."""

import jax.numpy as jnp
from jax import Array

from alx._trees import PyTree
from alx.multipliers.measurement import Measurement, checked
from alx.multipliers.penalties import measured_violation
from alx.multipliers.pooling import in_range, over_repeats, weights_of
from alx.multipliers.state import DualState


def value_of(state: DualState, violation: Array) -> Array:
    if state.kind == "between":
        return state.bound[..., 1] + violation[..., 1]
    return state.bound - violation if state.kind == "at_least" else state.bound + violation


def excess_of(state: DualState, violation: Array) -> Array:
    """How far outside the bound each cell is; negative inside."""
    return abs(violation) if state.kind == "equal_to" else violation


def default_tolerance(state: DualState, peak: Array) -> Array:
    """A thousandth of the bound. For a bound of 0, a thousandth of the greatest |v| seen, up to 1e-3."""
    scale = abs(state.bound)
    if state.kind == "between":
        size, width = scale.max(-1, keepdims=True), jnp.diff(state.bound)
        scale = jnp.where(width > 0, jnp.minimum(size, width), size)
    return 1e-3 * jnp.where(scale > 0, scale, jnp.where(peak > 0, jnp.minimum(peak, 1), 1))


def measured_rows(name: str, state: DualState, given: PyTree) -> Measurement:
    """The violation of the rows that `given` measures, each once, with a weight that is 0 where it is absent."""
    measured = checked(name, given, state.shape)
    if measured.index is not None:
        measured = over_repeats(measured, in_range(measured, state.shape[0]), state.shape[0])
    return measured_violation(state, measured.replace(weight=weights_of(measured)))
