"""What an observation does to a state: it is added to the window, and a window that is due updates λ."""

import jax.numpy as jnp
from jax import Array

from alx._numerics import is_finite, ratio
from alx._trees import all_finite, mapped, select
from alx.methods.protocol import Feedback, Reading
from alx.multipliers.scales import scales_of
from alx.multipliers.sides import Kind, excess_over, least_side, net_multiplier, value_of
from alx.multipliers.state import Rows, Shared


def read(shared: Shared, reading: Reading) -> Shared:
    """Hand the method a reading of the gradients, if one was taken and is finite."""
    memory = shared.method.read(shared.memory, reading)
    return shared._replace(memory=select(reading.taken & all_finite((reading, memory)), memory, shared.memory))


def add(
    kind: Kind,
    rows: Rows,
    shared: Shared,
    violation: Array,
    weight: Array,
    missed: Array,
    one_class: Array,
    shown: Array | None,
) -> tuple[Rows, Shared]:
    """Take in the elements whose weight is above 0. One that would overflow a sum is skipped.

    The history records `shown` in place of the violation, if that is given. Where it is outside it is no noise,
    so it outweighs all earlier readings.
    """
    window = rows.window.add(mapped(shared.method.admit, violation)(violation), weight)
    value = value_of(kind, rows.bound, violation if shown is None else shown)
    multiplier = net_multiplier(kind, rows.multiplier)

    def excess_at(value: Array) -> Array:
        return excess_over(kind, rows.bound, value, value)

    share, count = (least_side(kind, x) for x in (ratio(weight, window.typical_weight), rows.window.observations))
    if shown is not None:
        share = jnp.where(excess_at(value) > 0, count.astype(share.dtype) + 1, share)
    history = rows.history.add(value, share, excess_at, multiplier, count)
    taken = (weight > 0) & is_finite(window.total.high)
    recorded = least_side(kind, taken) & mapped(all_finite, least_side(kind, taken))(history)
    history = select(recorded, history, select(~least_side(kind, ~missed), rows.history.miss(), rows.history))
    clock = shared.clock.skip((weight > 0) & ~taken)
    summary = shared.summary.add(excess_at(value), multiplier, recorded, clock.loss, one_class, clock.steps)
    rows = rows._replace(window=select(taken, window, rows.window), history=history)
    return rows, shared._replace(clock=clock, summary=summary)


def update(kind: Kind, rows: Rows, shared: Shared, due: Array) -> tuple[Rows, Shared]:
    """If `due`, update each multiplier whose window is not empty. An update that is not finite is skipped."""
    closing, feedback = due & (rows.window.size > 0), _feedback(kind, rows, shared)
    multiplier, memory, shared_memory = shared.method.update_all(rows.multiplier, rows.memory, feedback, closing)
    is_sound = all_finite(shared_memory)
    sound = is_sound & mapped(all_finite, closing)((multiplier, memory))
    moved, kept = (feedback.clip(multiplier), memory), (rows.multiplier, rows.memory)
    multiplier, memory = mapped(select, closing)(closing & sound, moved, kept)
    window = select(closing, rows.window.closed(shared.clock.steps), rows.window)
    return rows._replace(multiplier=multiplier, memory=memory, window=window), shared._replace(
        memory=select(closing.any() & is_sound, shared_memory, shared.memory),
        clock=select(due, shared.clock.closed(), shared.clock).skip(closing & ~sound),
    )


def _feedback(kind: Kind, rows: Rows, shared: Shared) -> Feedback:
    cap = shared.method.max_multiplier
    ceiling = jnp.asarray(jnp.inf if cap is None else cap, rows.bound.dtype)
    return Feedback(
        violation=rows.window.mean(),
        loss=shared.clock.loss,
        updates=rows.window.updates,
        steps=jnp.maximum(shared.clock.steps - rows.window.updated_at, rows.window.size),
        bound=rows.bound,
        floor=-ceiling if kind == "equal_to" else jnp.zeros_like(ceiling),
        ceiling=ceiling,
        equality=kind == "equal_to",
        observations=rows.window.size,
        shared=shared.memory,
        scale=scales_of(kind, rows.bound, rows.window.magnitude),
    )
