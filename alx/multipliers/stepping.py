"""One observation, as each scalar constraint of a state sees it."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from alx._trees import all_finite, pack, select, unpack
from alx.methods.protocol import Feedback, Method
from alx.multipliers.ledger import Ledger, add_to_history, add_to_window, empty_window, window_mean
from alx.multipliers.state import Cells, DualState, cells_of, per_cell, put_rows, take_rows, with_cells


class Moment(NamedTuple):
    """What all the cells of a state share at an observation."""

    due: Array
    step: Array
    loss: Array


def advance(state: DualState, violation: Array, weight: Array, moment: Moment) -> tuple[DualState, Array]:
    """Record each cell's observation, and update it if due. Also counts the results dropped for overflowing."""

    def step(cell: Cells, bound: Array, violation: Array, weight: Array) -> tuple[Cells, Array]:
        ledger, overflowed = _record(state.method, cell, violation, weight)
        cell, failed = _close(state.method, state.kind == "equal_to", cell, ledger, bound, moment)
        return cell, overflowed | failed

    cells, dropped = per_cell(step, state.bound)(cells_of(state), state.bound, violation, weight)
    return with_cells(state, cells), jnp.sum(dropped, dtype=violation.dtype)


def close_rows_if(condition: Array, state: DualState, moment: Moment) -> DualState:
    """Close the windows that earlier batches left open on other rows.

    Going by blocks keeps a large state in place, where one pass under `lax.cond` would copy it at every step.
    """
    rows = state.shape[0]
    block = min(rows, 4096)

    def close(i: Array, state: DualState) -> DualState:
        index = i * block + jnp.arange(block, dtype=i.dtype)
        part = take_rows(state, index)
        nothing = jnp.zeros_like(part.bound)
        return put_rows(state, index, advance(part, nothing, nothing, moment)[0])

    return lax.fori_loop(0, jnp.where(condition, -(-rows // block), 0), close, state)


def _record(method: Method, cell: Cells, violation: Array, weight: Array) -> tuple[Ledger, Array]:
    ledger = unpack(Ledger, cell.ledger)
    added = add_to_window(ledger, method.admit(violation), weight)
    added = add_to_history(added, violation, weight, cell.multiplier)
    offered = (weight > 0) & jnp.isfinite(violation)
    taken = offered & jnp.isfinite(added.window_sum + added.spread + added.jitter)
    return select(taken, added, ledger._replace(misses=ledger.misses + jnp.sign(weight))), offered & ~taken


def _close(
    method: Method, equality: bool, cell: Cells, ledger: Ledger, bound: Array, moment: Moment
) -> tuple[Cells, Array]:
    ceiling = jnp.asarray(jnp.inf if method.max_multiplier is None else method.max_multiplier, bound.dtype)
    feedback = Feedback(
        violation=window_mean(ledger),
        loss=moment.loss,
        updates=ledger.updates,
        steps=jnp.maximum(moment.step - ledger.updated_at, ledger.window_size),  # The count stops at 2²⁴.
        bound=bound,
        floor=-ceiling if equality else jnp.zeros_like(ceiling),
        ceiling=ceiling,
        equality=equality,
    )
    multiplier, memory = method.update(cell.multiplier, cell.memory, feedback)
    closing = moment.due & (ledger.window_size > 0)
    sound = all_finite((multiplier, memory))
    multiplier, memory = select(closing & sound, (feedback.clip(multiplier), memory), cell[:2])
    closed = empty_window(ledger)._replace(updates=ledger.updates + 1, updated_at=moment.step)
    return Cells(multiplier, memory, pack(select(closing, closed, ledger))), closing & ~sound
