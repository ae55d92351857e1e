"""Bounds and first multipliers as users give them, checked and brought to a state's shape."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from alx import _checks
from alx.multipliers.sides import Kind

Schedules = tuple[optax.Schedule | None, ...]


def named(kind: Kind, bound: Any) -> dict[str, Any]:
    """The sides of a bound that is given as `state.bound` reads."""
    if kind != "between":
        return {"bound": bound}
    if isinstance(bound, tuple | list) and len(bound) == 2 and (type(bound) is tuple or np.ndim(bound[0]) == 0):
        return {"low": bound[0], "high": bound[1]}
    if callable(bound) or (array := _checks.numbers("bound", bound)).shape[-1:] != (2,):
        raise ValueError(f"The bound of between must be a pair, as in replace(bound=(low, high)), but got {bound!r}.")
    return {"low": array[..., 0], "high": array[..., 1]}


def first(limits: dict[str, Any]) -> dict[str, Any]:
    """Each side as a finite array; for a schedule, where it starts."""
    return {name: _checks.finite(name, side(0) if callable(side) else side) for name, side in limits.items()}


def checked(kind: Kind, limits: dict[str, Any], shape: tuple[int, ...]) -> tuple[Array, Schedules]:
    """The bound as a state stores it, NaN where a traced one would have been refused, and its schedules."""
    sides = [_broadcast(name, side, shape) for name, side in first(limits).items()]
    schedules = tuple(side if callable(side) else None for side in limits.values())
    if kind != "between":
        return jnp.asarray(sides[0]), schedules
    ordered = _checks.require(sides[0] <= sides[1], "low", sides[0], f"at most high, {limits['high']}")
    return jnp.stack([_checks.poison(ordered, side) for side in sides], -1), schedules


def multiplier(name: str, kind: Kind, given: Any, shape: tuple[int, ...]) -> Array:
    array = _broadcast(name, _checks.finite(name, given), shape)
    if kind in ("at_most", "at_least"):
        array = _checks.poison(_checks.require(array >= 0, name, array, "at least 0 for an inequality"), array)
    return jnp.asarray(array)


def scheduled(stored: Array, schedules: Schedules, updates: Array) -> Array:
    """The bound after `updates` updates, which has a leading axis if the state has one from vmap or pmap."""
    if updates.shape:
        return jax.vmap(lambda *one: scheduled(one[0], schedules, one[1]))(stored, updates)
    sides = [stored] if len(schedules) == 1 else jnp.unstack(stored, axis=-1)
    with jax.numpy_dtype_promotion("standard"):  # Optax's schedules mix the integer count with floats.
        sides = [
            side if schedule is None else jnp.full_like(side, schedule(updates))
            for side, schedule in zip(sides, schedules, strict=True)
        ]
    return sides[0] if len(schedules) == 1 else jnp.stack(sides, -1)


def _broadcast(name: str, array: Any, shape: tuple[int, ...]) -> Any:
    try:
        return (jnp if isinstance(array, jax.Array) else np).broadcast_to(array, shape)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"{name} has shape {array.shape}, which does not broadcast to the constraint's shape {shape}."
        ) from error
