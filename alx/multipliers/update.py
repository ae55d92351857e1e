"""`observe`: check the violations, pool them over replicas, add them to the window, and update λ when it closes."""

from dataclasses import replace
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from alx import _checks, _replicas
from alx._arrays import PyTree, all_finite, map_alike, mapped, ratio, select
from alx._replicas import AxisName
from alx.measurement.measurement import Measurement, one_class, weights_of
from alx.methods.protocol import Feedback, Reading
from alx.multipliers import indexed
from alx.multipliers.history import worst_recent_violation
from alx.multipliers.penalty import for_training, over_samples
from alx.multipliers.sides import excess_over, least_side, value_of
from alx.multipliers.state import DualState, on_schedule, pair_up
from alx.multipliers.window import Sum, batch_examples, cadence_of

Duals = TypeVar("Duals")


def observe(
    state: Duals,
    violation: PyTree = None,
    *,
    num_examples: ArrayLike = 1,
    update_examples: int | None = None,
    world_size: int = 1,
    force: ArrayLike = False,
    loss: ArrayLike | None = None,
    reading: PyTree = None,
    axis_name: AxisName = None,
) -> tuple[Duals, PyTree]:
    """Add a violation to the open window, and update the multipliers if the window is due.

    An element that is not finite is left out and counted in `state.skipped`. A batch's examples count towards the
    cadence unless everything that it measured was left out. So a batch that lacks a group still moves a schedule on.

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
    batch = Batch.of(num_examples if jax.tree.leaves(violation) else 1, force, loss)
    return observe_batch(state, violation, batch, reading, update_examples, world_size, axis_name)


class Batch(NamedTuple):
    """What `observe` is told about a batch, other than its violations."""

    examples: Sum
    force: Array
    loss: Array | None

    @classmethod
    def of(cls, num_examples: ArrayLike, force: ArrayLike, loss: ArrayLike | None) -> "Batch":
        loss = None if loss is None else _checks.single_float("loss", loss)
        return cls(batch_examples(num_examples), _checks.single_float("force", force), loss)


def observe_batch(
    duals: PyTree,
    violations: PyTree,
    batch: Batch,
    readings: PyTree = None,
    update_examples: int | None = None,
    world_size: int = 1,
    axis_name: AxisName = None,
    *,
    fallback_cadence: int = 0,
    use_batch: ArrayLike = True,
) -> tuple[PyTree, PyTree]:
    """`observe`, with two more arguments for `value_and_grad` and `constrained`.

    `fallback_cadence` stands in for `update_examples` when neither the caller nor the method sets one. If `use_batch`
    is False, the batch is ignored and the states stay as they are.
    """
    entries, structure = pair_up(duals, violations, "violation")
    readings = [reading for _, _, reading in pair_up(duals, readings, "reading")[0]]
    batch = _replicas.total(batch._replace(loss=None), axis_name)._replace(loss=_replicas.mean(batch.loss, axis_name))
    calls = []
    for (name, dual, given), reading in zip(entries, readings, strict=True):
        observed = None if given is None else for_training(dual, name, given, dual.stored_bound.shape, axis_name)
        examples = max(dual.method.update_examples, fallback_cadence) if update_examples is None else update_examples
        calls.append((dual, observed, reading, batch, cadence_of(examples, world_size, axis_name), use_batch))
    # `map_alike` stacks the states, which would copy every row of one that is indexed.
    is_indexed = any(isinstance(given, Measurement) and given.index is not None for _, _, given in entries)
    results = [_observe(*call) for call in calls] if is_indexed else map_alike(_observe, calls)
    return structure.unflatten(new for new, _ in results), structure.unflatten(updated for _, updated in results)


@jax.jit
def _observe(
    state: DualState,
    observed: Measurement | None,
    reading: Reading | None,
    batch: Batch,
    cadence: Sum,
    use_batch: Array,
) -> tuple[DualState, Array]:
    """`observe` for one state, whose violation has been checked and pooled."""
    observed, reading, batch = lax.stop_gradient((observed, reading, batch))
    if observed is None:
        observed, use_batch = Measurement(jnp.zeros_like(state.bound)), jnp.array(False)
    if reading is not None:
        state = _with_reading(state, reading._replace(taken=reading.taken & use_batch))
    worst_sample = None
    if observed.features is not None:
        worst_sample = worst_recent_violation(
            state.kind, state.bound, state.history, state.window.observations, observed
        )
        observed, learned = over_samples(state, observed, observed.value)
        state = replace(state, shared_memory=select(use_batch, learned.shared_memory, state.shared_memory))

    # A bad cadence or count of examples cannot be refused if it is traced, so the whole batch is skipped instead.
    is_valid = ~jnp.isnan(cadence.high) & (batch.examples.high + batch.examples.low > 0)
    # An entry is present if it has a weight, usable if it is also finite, and skipped if it is present but not usable.
    present = use_batch & (weights_of(observed) > 0)
    usable = present & is_valid & jnp.isfinite(observed.value)
    if observed.index is not None:
        usable &= indexed.in_range(observed, state.shape[0])
    skipped = present & ~usable

    before = state.clock
    clock = select(use_batch & is_valid & (usable.any() | ~skipped.any()), before.add_examples(batch.examples), before)
    clock = select(usable.any(), clock.add_step(batch.loss), clock).add_skipped(skipped)
    closes = (clock.examples.high > 0) & (clock.examples.reaches(cadence) | (batch.force != 0))
    state = replace(state, clock=clock)

    if observed.index is None:
        state, updated = _update(_add(state, observed, usable, skipped, worst_sample), closes)
    else:
        # Only the batch's rows are taken out and updated. Other rows may hold observations from earlier batches.
        means = indexed.mean_over_repeats(observed, usable, state.shape[0])
        part = indexed.take_rows(state, means.index)
        part, updated = _update(_add(part, means, means.weight > 0, jnp.zeros_like(means.weight, bool)), closes)
        others_are_due = closes & (before.examples.high > 0)
        state = indexed.on_every_row_if(others_are_due, _update_rows_alone, indexed.put_rows(state, means.index, part))
        updated |= others_are_due
    return on_schedule(replace(state, clock=select(closes, state.clock.closed(), state.clock))), updated


def _with_reading(state: DualState, reading: Reading) -> DualState:
    """Give the method a comparison of the gradients, if one was taken and is finite."""
    memory = state.method.read(state.shared_memory, reading)
    is_usable = reading.taken & all_finite((reading, memory))
    return replace(state, shared_memory=select(is_usable, memory, state.shared_memory))


def _add(
    state: DualState, observed: Measurement, usable: Array, skipped: Array, worst_sample: Array | None = None
) -> DualState:
    """Add the usable violations to the window and to the report's history. One that overflows the sum is skipped."""
    violation, weight = jnp.where(usable, observed.value, 0), jnp.where(usable, weights_of(observed), 0)
    window = state.window.add(mapped(state.method.admit, violation)(violation), weight)
    added = usable & jnp.isfinite(window.total.high)
    state = replace(state, clock=state.clock.add_skipped(usable & ~added))
    relative_weight = ratio(weight, window.typical_weight)
    state = _record(state, violation, relative_weight, added, skipped, one_class(observed), worst_sample)
    return replace(state, window=select(added, window, state.window))


def _record(
    state: DualState,
    violation: Array,
    relative_weight: Array,
    added: Array,
    skipped: Array,
    is_one_class: Array,
    worst_sample: Array | None,
) -> DualState:
    """Add an observation to the history and the summary, which the report reads and the method does not.

    For fresh samples, `worst_sample` is the violation to record. A broken sample proves that the constraint is
    broken, so it outweighs all earlier observations.
    """
    kind, bound, clock = state.kind, state.bound, state.clock
    value = value_of(kind, bound, violation if worst_sample is None else worst_sample)
    relative_weight, count, added = (least_side(kind, x) for x in (relative_weight, state.window.observations, added))
    excess = excess_over(kind, bound, value)
    if worst_sample is not None:
        relative_weight = jnp.where(excess > 0, count.astype(relative_weight.dtype) + 1, relative_weight)
    history = state.history.add(value, relative_weight, state.multiplier, count)
    recorded = added & jnp.isfinite(excess + history.roughness + history.noise + history.wander)
    level_excess = excess_over(kind, bound, history.level)
    summary = state.summary.add(excess, level_excess, recorded, skipped.any(), is_one_class, clock.steps)
    return replace(state, history=select(recorded, history, state.history), summary=summary)


def _update(state: DualState, closes: Array) -> tuple[DualState, Array]:
    """If the window closes, let the method update each multiplier that was observed in it, and say if there was one.

    An update that is not finite is dropped and counted as skipped.
    """
    due, feedback = closes & (state.window.size > 0), _feedback(state)
    multiplier, memory, shared_memory = state.method.update_all(state.side_multiplier, state.memory, feedback, due)
    shared_is_finite = all_finite(shared_memory)
    is_finite = shared_is_finite & mapped(all_finite, due)((multiplier, memory))
    new, old = (feedback.clip(multiplier), memory), (state.side_multiplier, state.memory)
    multiplier, memory = mapped(select, due)(due & is_finite, new, old)
    return replace(
        state,
        side_multiplier=multiplier,
        memory=memory,
        shared_memory=select(due.any() & shared_is_finite, shared_memory, state.shared_memory),
        window=select(due, state.window.closed(state.clock.steps), state.window),
        clock=state.clock.add_skipped(due & ~is_finite),
    ), due.any()


def _update_rows_alone(part: DualState) -> DualState:
    """Update rows that earlier batches observed. What all the rows share has already had this window's update."""
    return replace(_update(part, jnp.array(True))[0], shared_memory=part.shared_memory)


def _feedback(state: DualState) -> Feedback:
    cap, window, equality = state.method.max_multiplier, state.window, state.kind == "equal_to"
    ceiling = jnp.asarray(jnp.inf if cap is None else cap, state.bound.dtype)
    return Feedback(
        violation=window.mean(),
        loss=state.clock.loss,
        updates=window.updates,
        steps=jnp.maximum(state.clock.steps - window.updated_at, window.size),
        bound=state.bound,
        floor=-ceiling if equality else jnp.zeros_like(ceiling),
        ceiling=ceiling,
        equality=equality,
        observations=window.size,
        shared=state.shared_memory,
    )
