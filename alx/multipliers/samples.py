"""Measurements of fresh samples, each of which must hold. The method weighs them into one value for each element."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from alx._numerics import is_finite, ratio
from alx._trees import all_finite, select
from alx.measurement.measurement import Measurement, checked
from alx.measurement.pooling import weights_of
from alx.methods.protocol import Samples
from alx.multipliers.history import FORTIETH, rate_of
from alx.multipliers.sides import Kind, least_side, to_sides, violation_of
from alx.multipliers.state import DualState, Rows, parts_of, rule_of, with_parts

FORGOTTEN = 1e-3  # Of the room that a batch has to spare: an old breach that has faded to this is let go.


def checked_for(state: DualState, name: str, given: Any, shape: tuple[int, ...]) -> Measurement:
    """`checked`, for training, where samples are welcome and some methods take nothing else."""
    if rule_of(state).needs_features and getattr(given, "features", None) is None:
        raise TypeError(f"{name} has no features for its network. Pass alx.Measurement(values, features=...).")
    return checked(name, given, shape, samples=True)


def weighed(state: DualState, seen: Measurement, violation: Array) -> tuple[Measurement, DualState]:
    """The weighted sum of `violation`, by the weights that `seen` earns, and the state that has learned from it."""
    rows, shared = parts_of(state)
    weight = weights_of(seen)
    present, total = weight > 0, weight.sum(0, keepdims=True)
    samples = lax.stop_gradient((jnp.where(present, seen.value, 0), ratio(weight, total), seen.features))
    weights, memory = shared.method.weigh(shared.memory, Samples(*samples, state.kind == "equal_to"))
    value = jnp.sum(weights * jnp.where(present, violation, 0), 0)
    memory = select(present.any() & all_finite((value, memory)), memory, shared.memory)
    weighs_anything = None if seen.weight is None else jnp.sign(total[0])
    return Measurement(value, weight=weighs_anything), with_parts(state, rows, shared._replace(memory=memory))


def on_record(kind: Kind, rows: Rows, seen: Measurement) -> Array:
    """The violation that the report is shown: the worst sample's, or a recent breach that has yet to fade.

    The report averages. So a rare breach must outlast its batch, and breaches of opposite sides must not cancel.
    """
    excess = jnp.where(least_side(kind, weights_of(seen)) > 0, _worst_side(kind, seen.value), -jnp.inf)
    place = jnp.argmax(excess, 0, keepdims=True)
    worst = jnp.take_along_axis(seen.value, to_sides(kind, place), 0)[0]
    count = least_side(kind, rows.window.observations)
    last = violation_of(kind, rows.bound, rows.history.latest)
    now, before = excess.max(0), _worst_side(kind, last)
    faded = before * (1 - rate_of(FORTIETH, count))
    stands = (faded > 0) & (faded > -FORGOTTEN * now) & is_finite(now)
    level = jnp.maximum(now, faded)
    return jnp.where(to_sides(kind, stands), _moved_out(kind, last, jnp.where(stands, level - before, 0)), worst)


def _worst_side(kind: Kind, violation: Array) -> Array:
    return violation.max(-1) if kind == "between" else abs(violation) if kind == "equal_to" else violation


def _moved_out(kind: Kind, violation: Array, distance: Array) -> Array:
    """The violation of a value that is outside, once it is `distance` further out on the same side."""
    return violation + jnp.sign(violation) * to_sides(kind, distance)
