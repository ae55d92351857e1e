"""`observe`: check the violations, pool them, add them to the window, and update."""

import functools
from typing import Any, NamedTuple, TypedDict, TypeVar, Unpack, overload

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from alx import _checks, _replicas
from alx._numerics import is_finite
from alx._replicas import AxisName
from alx._trees import PyTree, map_alike, select
from alx.measurement import pooling
from alx.measurement.measurement import Measurement, one_class
from alx.methods.protocol import Reading
from alx.multipliers import indexed, samples, stepping
from alx.multipliers.cadence import Cadence, batch_examples, cadence_of
from alx.multipliers.fusing import in_one_kernel
from alx.multipliers.state import DualState, pair_up, parts_of, rule_of, with_parts
from alx.multipliers.sums import Sum

Duals = TypeVar("Duals")


class Batch(NamedTuple):
    """What an observation says beside the violations, in a form that sums over replicas."""

    examples: Sum
    force: Array
    loss: Array


class CadenceOptions(TypedDict, total=False):
    num_examples: ArrayLike
    update_examples: int | None
    world_size: int
    force: ArrayLike


class Options(CadenceOptions, total=False):
    loss: ArrayLike | None
    reading: PyTree
    axis_name: AxisName


@overload
def observe(state: DualState, violation: PyTree = None, **options: Unpack[Options]) -> tuple[DualState, Array]: ...
@overload
def observe(state: Duals, violation: PyTree = None, **options: Unpack[Options]) -> tuple[Duals, Any]: ...
def observe(
    state: PyTree,
    violation: PyTree = None,
    *,
    num_examples: ArrayLike = 1,
    update_examples: int | None = None,
    world_size: int = 1,
    force: ArrayLike = False,
    loss: ArrayLike | None = None,
    reading: PyTree = None,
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
        loss: The objective without the penalty. Without a `reading`, `auto` takes its scale from how far it moves.
        reading: What `read_gradients` returned, in the structure of `state`. None, for all states or for some, on
            steps without one.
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
    seen = {
        i: samples.checked_for(dual, name, v, _sides_shape(dual))
        for i, (name, dual, v) in enumerate(entries)
        if v is not None
    }
    batch = Batch(
        batch_examples(num_examples if seen else 1),
        _checks.single_float("force", force),
        _checks.single_float("loss", 0 if loss is None else loss) / _replicas.count(axis_name),
    )
    readings = [given for _, _, given in pair_up(state, reading, "reading")[0]]
    pooled, batch = pooling.over_replicas(list(seen.values()), batch, axis_name)
    seen = dict(zip(seen, pooled, strict=True))

    results: dict[int, tuple[DualState, Array]] = {}
    defaults = [rule_of(dual).update_examples for _, dual, _ in entries]
    for default in dict.fromkeys(defaults):
        cadence = cadence_of(default if update_examples is None else update_examples, world_size, axis_name)
        step = functools.partial(_observe, batch=batch, cadence=cadence)
        calls = {
            i: (dual, seen.get(i), readings[i]) for i, (_, dual, _) in enumerate(entries) if defaults[i] == default
        }
        # Stacking indexed states would copy every row of them.
        results |= {i: step(*calls.pop(i)) for i in list(calls) if i in seen and seen[i].index is not None}
        results |= zip(calls, map_alike(step, list(calls.values())), strict=True)
    states, updated = ([results[i][part] for i in range(len(entries))] for part in (0, 1))
    return structure.unflatten(states), structure.unflatten(updated)


def _sides_shape(state: DualState) -> tuple[int, ...]:
    return (*state.shape, 2) if state.kind == "between" else state.shape


@jax.jit
def _observe(
    state: DualState, seen: Measurement | None, reading: Reading | None, batch: Batch, cadence: Cadence
) -> tuple[DualState, Array]:
    seen, reading, batch = lax.stop_gradient((seen, reading, batch))
    if seen is None:
        seen = Measurement(jnp.zeros_like(state.bound), weight=jnp.zeros_like(state.bound))
    shown = None
    if seen.features is not None:
        shown = samples.on_record(state.kind, parts_of(state)[0], seen)
        seen, state = samples.weighed(state, seen, seen.value)
    present = pooling.weights_of(seen) > 0
    usable = present & is_finite(seen.value) & cadence.valid & (sum(batch.examples) > 0)
    if seen.index is None:
        return in_one_kernel(_advance, state, seen, usable, present & ~usable, reading, batch, cadence, shown)

    usable &= indexed.in_range(seen, state.shape[0])
    means = indexed.over_repeats(seen, usable, state.shape[0])
    part = indexed.take_rows(state, means.index)
    part, due = in_one_kernel(_advance, part, means, means.weight > 0, present & ~usable, reading, batch, cadence)
    left_open = state.clock.examples.high > 0  # By earlier batches, on other rows.
    return indexed.on_every_row_if(due & left_open, _closed, indexed.put_rows(state, means.index, part)), due


@jax.jit
def _advance(
    state: DualState,
    seen: Measurement,
    usable: Array,
    skipped: Array,
    reading: Reading | None,
    batch: Batch,
    cadence: Cadence,
    shown: Array | None = None,
) -> tuple[DualState, Array]:
    rows, shared = parts_of(state)
    shared = shared if reading is None else stepping.read(shared, reading)
    clock = select(usable.any(), shared.clock.add(batch.examples, batch.loss), shared.clock).skip(skipped)
    reached = cadence.on & cadence.valid & clock.examples.reaches(cadence.examples)
    due = (clock.examples.high > 0) & (reached | (batch.force != 0))
    weight = pooling.weights_of(seen)
    counted = jnp.where(usable, seen.value, 0), jnp.where(usable, weight, 0), (weight > 0) & ~usable
    rows, shared = stepping.add(state.kind, rows, shared._replace(clock=clock), *counted, one_class(seen), shown)
    return with_parts(state, *stepping.update(state.kind, rows, shared, due)), due


def _closed(part: DualState, index: Array | None) -> DualState:
    """Rows that an earlier batch left open. What all rows share has already had this update."""
    rows, shared = parts_of(part)
    return with_parts(part, stepping.update(part.kind, rows, shared, jnp.array(True))[0], shared)
