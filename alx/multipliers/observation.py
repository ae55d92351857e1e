"""`observe`: from violations to the next dual state."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from alx import _checks, _replicas
from alx._replicas import AxisName
from alx._trees import PyTree, map_alike, pack, select, unpack
from alx.multipliers import pooling
from alx.multipliers.cadence import Cadence, batch_examples, cadence_of
from alx.multipliers.measurement import Measurement, checked
from alx.multipliers.state import (
    Clock,
    DualState,
    pair_up,
    put_rows,
    take_rows,
)
from alx.multipliers.stepping import Moment, advance, close_rows_if
from alx.multipliers.sums import Sum


class Batch(NamedTuple):
    """What an observation says beside the violations, in a form that sums over replicas."""

    examples: Sum
    force: Array
    loss: Array


def observe(
    state: PyTree,
    violation: PyTree = None,
    *,
    num_examples: ArrayLike = 1,
    update_examples: int | None = None,
    world_size: int = 1,
    force: ArrayLike = False,
    loss: ArrayLike | None = None,
    axis_name: AxisName = None,
) -> tuple[PyTree, PyTree]:
    """Add a violation to the open window, and update the multipliers if the window is due.

    An element that is not finite is left out and counted in `state.skipped`. A batch's examples count
    towards the cadence if any of its elements was taken in.

    Args:
        state: A `DualState`, or any pytree of them.
        violation: What `penalty` returned. None, for all states or for some, adds nothing.
        num_examples: The examples behind this observation. It drives the cadence only: each observation
            counts once in the mean, unless it is a `Measurement` with a weight.
        update_examples: Update once the window's examples × `world_size` reach this. 0 or less turns the
            cadence off. None means the method's own: off for `init`, else every observation.
        world_size: The number of processes that each count `num_examples`, when there is no `axis_name`.
        force: Update now, unless the window is empty.
        loss: The objective without the penalty. `auto` takes its first scale from it; others ignore it.
        axis_name: The replica axis. Violations and `loss` are averaged over it, and `num_examples` summed.

    Returns:
        The new state, and whether each state was updated, both in the structure of `state`.

    Example:
        >>> dual = alx.init(0.0)
        >>> for violation in (0.75, 0.25):
        ...     dual, updated = alx.observe(dual, violation, num_examples=32, update_examples=64)
        ...     print(updated, dual.multiplier)
        False 0.0
        True 0.25
    """
    entries, structure = pair_up(state, violation, "violation")
    seen = {i: checked(name, v, dual.bound.shape) for i, (name, dual, v) in enumerate(entries) if v is not None}
    batch = Batch(
        batch_examples(num_examples if seen else 1),
        _checks.single_float("force", force),
        _checks.single_float("loss", 0 if loss is None else loss) / _replicas.count(axis_name),
    )
    pooled, batch = pooling.over_replicas(list(seen.values()), batch, axis_name)
    seen = dict(zip(seen, pooled, strict=True))

    results: dict[int, tuple[DualState, Array]] = {}
    for default in dict.fromkeys(dual.method.update_examples for _, dual, _ in entries):
        cadence = cadence_of(default if update_examples is None else update_examples, world_size, axis_name)
        step = functools.partial(_observe, batch=batch, cadence=cadence)
        calls = {i: (d, seen.get(i)) for i, (_, d, _) in enumerate(entries) if d.method.update_examples == default}
        # Stacking indexed states would copy every row of them.
        results |= {i: step(*calls.pop(i)) for i in list(calls) if i in seen and seen[i].index is not None}
        results |= zip(calls, map_alike(step, list(calls.values())), strict=True)
    states, updated = ([results[i][part] for i in range(len(entries))] for part in (0, 1))
    return structure.unflatten(states), structure.unflatten(updated)


@jax.jit
def _observe(state: DualState, seen: Measurement | None, batch: Batch, cadence: Cadence) -> tuple[DualState, Array]:
    seen, batch = lax.stop_gradient((seen, batch))
    if seen is None:
        seen = Measurement(jnp.zeros_like(state.bound), weight=jnp.zeros_like(state.bound))
    present = pooling.weights_of(seen) > 0
    usable = present & jnp.isfinite(seen.value) & cadence.valid & (sum(batch.examples) > 0)
    if seen.index is not None:
        usable &= pooling.in_range(seen, state.shape[0])

    clock = unpack(Clock, state.clock)
    examples = Sum(clock.examples, clock.examples_low)
    examples = select(usable.any(), examples.add(batch.examples.high).add(batch.examples.low), examples)
    reached = cadence.on & cadence.valid & examples.reaches(cadence.examples)
    due = (examples.high > 0) & (reached | (batch.force != 0))
    moment = Moment(due, clock.steps + jnp.where(usable.any(), 1.0, 0.0), batch.loss)

    if seen.index is None:
        state, dropped = advance(state, jnp.where(usable, seen.value, jnp.nan), pooling.weights_of(seen), moment)
    else:
        means = pooling.over_repeats(seen, usable, state.shape[0])
        rows, dropped = advance(take_rows(state, means.index), means.value, means.weight, moment)
        state = close_rows_if(due & (clock.examples > 0), put_rows(state, means.index, rows), moment)
    skipped = clock.skipped + jnp.sum(present & ~usable, dtype=dropped.dtype) + dropped
    examples = Sum(*(jnp.where(due, 0, part) for part in examples))
    return state.replace(clock=pack(Clock(*examples, moment.step, skipped))), due
