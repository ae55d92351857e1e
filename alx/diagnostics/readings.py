"""Values and tolerances in the units that users think in."""

import jax.numpy as jnp
from jax import Array

from alx._trees import PyTree
from alx.multipliers.indexed import in_range, over_repeats
from alx.multipliers.measurement import Measurement, checked
from alx.multipliers.pooling import weights_of
from alx.multipliers.sides import excess_of, violation_of
from alx.multipliers.state import DualState


def excess(state: DualState, value: Array) -> Array:
    return excess_of(state.kind, violation_of(state.kind, state.bound, value))


def default_tolerance(state: DualState) -> Array:
    """A thousandth of the bound. For a bound of 0, a thousandth of the greatest |v| seen, up to 1e-3."""
    scale, peak = abs(state.bound), state.history.peak
    if state.kind == "between":
        size, width = scale.max(-1), jnp.diff(state.bound)[..., 0]
        scale = jnp.where(width > 0, jnp.minimum(size, width), size)
    return 1e-3 * jnp.where(scale > 0, scale, jnp.where(peak > 0, jnp.minimum(peak, 1), 1))


def measured_rows(name: str, state: DualState, given: PyTree) -> Measurement:
    """The rows that `given` measures, each once, with a weight that is 0 where it is absent."""
    measured = checked(name, given, state.shape)
    if measured.index is not None:
        measured = over_repeats(measured, in_range(measured, state.shape[0]), state.shape[0])
    return measured.replace(weight=weights_of(measured))
