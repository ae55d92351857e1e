"""Measurements of a few rows of a large state, which is read and written in place.

XLA copies a donated state unless every read of it is ordered before the write. Three things here see to that:
`take_rows` reads through a buffer of its own, `after_reading` makes `observe` wait for `penalty`, and
`on_every_row_if` goes by blocks in a loop.
"""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from alx._numerics import ratio
from alx._trees import all_finite, select
from alx.measurement.measurement import Measurement
from alx.measurement.pooling import weights_of
from alx.multipliers.state import DualState

BLOCK = 4096  # Rows in one turn of a pass over them all: few enough to need no memory to speak of.


def in_range(measured: Measurement, rows: int) -> Array:
    """Whether each entry of a checked measurement belongs to a row of the state."""
    return (measured.index < rows).reshape(-1, *[1] * (measured.value.ndim - 1))


def over_repeats(measured: Measurement, usable: Array, rows: int) -> Measurement:
    """One entry per distinct row, with the mean of its usable entries. Spare entries have a weight of 0."""
    size = len(measured.index)
    index, slot = jnp.unique(measured.index, return_inverse=True, size=size, fill_value=rows)
    weight = weights_of(measured)

    def total(x: Array) -> Array:
        return jax.ops.segment_sum(jnp.where(usable, x, 0), slot, size)

    pooled = total(weight)
    value, surrogate = jax.tree.map(
        lambda x: total(weight * x) * ratio(1, pooled), (measured.value, measured.surrogate)
    )
    # Without weights a repeated row is still one observation.
    return Measurement(value, surrogate, jnp.minimum(pooled, 1) if measured.weight is None else pooled, index)


def take_rows(state: DualState, index: Array | None) -> DualState:
    """The state of the given rows alone, or all of it for None."""
    if index is None:
        return state

    def take(array: Array) -> Array:
        rows = array.at[index].get(mode="clip")
        return jnp.zeros_like(rows).at[jnp.arange(len(rows))].set(rows)

    rows = {name: take(state.packed[name]) for name in state.form.layout.by_row}
    return dataclasses.replace(state, packed=state.packed | rows)


def put_rows(state: DualState, index: Array, part: DualState) -> DualState:
    """Write back what `take_rows` took, with all that the rows share. Spare entries are dropped."""
    rows = {name: state.packed[name].at[index].set(part.packed[name], mode="drop") for name in state.form.layout.by_row}
    return dataclasses.replace(state, packed=part.packed | rows)


def after_reading(part: DualState, index: Array) -> Array:
    """`index`, as a value that cannot be had before `part` has been read. A sound state is always finite."""
    was_read = all_finite([part.packed[name].astype(float) for name in part.form.layout.by_row])
    return jnp.where(was_read, index, jnp.iinfo(index.dtype).max)


def on_every_row_if(
    condition: Array, change: Callable[[DualState, Array | None], DualState], state: DualState
) -> DualState:
    """`change(rows, their index)` if `condition` holds. Under `lax.cond` the state would be copied at every step."""
    if not state.shape:
        return select(condition, change(state, None), state)
    block = min(state.shape[0], BLOCK)

    def change_block(i: Array, state: DualState) -> DualState:
        index = i * block + jnp.arange(block, dtype=i.dtype)
        return put_rows(state, index, change(take_rows(state, index), index))

    return lax.fori_loop(0, jnp.where(condition, -(-state.shape[0] // block), 0), change_block, state)
