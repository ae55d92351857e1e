"""One multiplier for each example: a batch measures a few rows of a large state, which is updated in place.

A step should cost time in proportion to the batch, not to the state. XLA updates a donated array in place only if it
can see that every read of the array comes before the write, and otherwise it copies the array. `take_rows`,
`once_taken` and `on_every_row_if` are written so that it can.
"""

import functools
from collections.abc import Callable
from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import Array, lax

from alx._arrays import PyTree, all_finite, ratio
from alx.measurement.measurement import Measurement, weights_of
from alx.multipliers.state import ROW_FIELDS, DualState

BLOCK = 4096  # A pass over all the rows takes this many at a time, so that it needs little memory.


def in_range(measured: Measurement, rows: int) -> Array:
    """Whether each entry of a checked measurement belongs to a row of the state."""
    return _by_entry(measured.index < rows, measured.value)


def mean_over_repeats(measured: Measurement, usable: Array, rows: int) -> Measurement:
    """The measurement with each row once, at the weighted mean of its usable entries.

    The number of entries stays the same. Those left over have a weight of 0, and the index `rows`, past the last row.
    """
    order = jnp.argsort(measured.index)
    index, weight = measured.index[order], weights_of(measured)
    is_last = jnp.append(index[:-1] != index[1:], True)[: len(index)]

    def total(x: Array) -> Array:
        x = jnp.where(usable, x, 0).at[order].get(unique_indices=True)
        return jnp.where(_by_entry(is_last, x), _segmented_cumsum(x, index), 0)

    pooled = total(weight)
    value, surrogate = jax.tree.map(
        lambda x: total(weight * x) * ratio(1, pooled), (measured.value, measured.surrogate)
    )
    # Without weights, a row that is repeated still counts as one observation.
    weight = jnp.minimum(pooled, 1) if measured.weight is None else pooled
    return Measurement(value, surrogate, weight, jnp.where(is_last, index, rows))


@functools.partial(jax.jit, static_argnames="shape")
def in_state_shape(measured: Measurement, shape: tuple[int, ...]) -> Measurement:
    """Indexed rows as an entry for each element of the state. Rows that were not measured have a weight of 0."""
    rows = mean_over_repeats(measured, in_range(measured, shape[0]), shape[0])
    return jax.tree.map(
        lambda x: jnp.zeros(shape, x.dtype).at[rows.index].set(x, mode="drop"), rows.replace(index=None)
    )


def _segmented_cumsum(x: Array, index: Array) -> Array:
    """The running sum of `x` within each run of equal entries of a sorted `index`.

    `jax.ops.segment_sum` adds in no fixed order on a GPU, so replicas would round differently and drift apart.

    References:
        Hillis and Steele, 1986. Data parallel algorithms.
    """
    position = jnp.arange(len(index), dtype=jnp.int32)

    def add_earlier(x: Array, distance: Array) -> tuple[Array, None]:
        is_same_row = (position >= distance) & (index == jnp.roll(index, distance))
        return x + jnp.where(_by_entry(is_same_row, x), jnp.roll(x, distance, 0), 0), None

    return lax.scan(add_earlier, x, 2 ** position[: (len(index) - 1).bit_length()])[0]


def _by_entry(flags: Array, like: Array) -> Array:
    return flags.reshape(-1, *[1] * (like.ndim - 1))


def take_rows(state: DualState, index: Array | None) -> DualState:
    """The state of the given rows alone, or the whole state if `index` is None."""
    if index is None:
        return state
    # The barrier stops XLA from moving these reads into a kernel that runs after the write.
    taken = jax.tree.map(lambda array: lax.optimization_barrier(array.at[index].get(mode="clip")), _rows(state))
    return replace(state, **taken)


def put_rows(state: DualState, index: Array, part: DualState) -> DualState:
    """Write back the rows that `take_rows` took, and what the rows share. An index past the last row is dropped."""
    rows = jax.tree.map(lambda whole, some: whole.at[index].set(some, mode="drop"), _rows(state), _rows(part))
    return replace(part, **rows | {"stored_bound": state.stored_bound})  # An update never changes the bound.


def _rows(state: DualState) -> dict[str, PyTree]:
    return {name: getattr(state, name) for name in ROW_FIELDS}


def once_taken(part: DualState, index: Array) -> Array:
    """`index`, made to depend on `part`, so that the write in `observe` must wait for the read in `penalty`.

    A state's numbers are always finite, so the result equals `index`.
    """
    read = part.side_multiplier, part.memory, part.window
    was_read = all_finite([leaf.astype(float) for leaf in jax.tree.leaves(read)])
    return jnp.where(was_read, index, jnp.iinfo(index.dtype).max)


def on_every_row_if(condition: Array, change: Callable[[DualState], DualState], state: DualState) -> DualState:
    """Apply `change` to all the rows if `condition` holds.

    This is a loop over blocks of rows, which runs zero times otherwise. `lax.cond` would copy the state at every step.
    The last block overlaps the one before, so `change` must leave alone a row that it has already changed.
    """
    block = min(state.shape[0], BLOCK)

    def change_block(i: Array, state: DualState) -> DualState:
        index = jnp.minimum(i * block, state.shape[0] - block) + jnp.arange(block, dtype=i.dtype)
        return put_rows(state, index, change(take_rows(state, index)))

    return lax.fori_loop(0, jnp.where(condition, -(-state.shape[0] // block), 0), change_block, state)
