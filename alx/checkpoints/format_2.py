"""Format 2, of alx 0.2: its layout, and its upgrade to format 3.

Flax saved each field of a dual state by name. Orbax saved a few packed arrays, in which the fields of one dtype were
joined along the last axis. A projection's state had two more fields, `kinked` and `force`, which are dropped. It
lacked `room` and `is_defined`.
"""

import functools
import math
from collections import namedtuple
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import serialization
from jax import ShapeDtypeStruct

from alx._arrays import PyTree, edit_nodes, mapped, ratio
from alx.methods.auto import Auto, auto
from alx.methods.learned import Network
from alx.multipliers.history import History, Summary
from alx.multipliers.sides import present_bound, scheduled_bounds, violation_of
from alx.multipliers.state import DualState, checked_method
from alx.multipliers.window import Window
from alx.projection.transformations import ProjectionState

Saved = dict[str, Any]

HISTORY = "latest change roughness level mean wander spread jump price best"


def _record(**fields: Any) -> Any:
    """A pytree that keeps its fields in this order, which is the order in which they were packed."""
    return namedtuple("Record", fields)(**fields)


def _uses_auto(like: DualState) -> bool:
    return isinstance(like.method.size if isinstance(like.method, Network) else like.method, Auto)


def _layout(like: DualState) -> tuple[PyTree, PyTree]:
    """The fields with an entry for each element, and the shared ones. Each is an array or a `ShapeDtypeStruct`."""
    bound = like.stored_bound
    number, count = (ShapeDtypeStruct(like.clock.steps.shape, dtype) for dtype in (bound.dtype, jnp.int32))
    element = ShapeDtypeStruct(like.shape, bound.dtype)
    memory, shared_memory = like.memory, like.shared_memory
    if _uses_auto(like):
        memory = _record(**dict.fromkeys(["integral", "last", "trend", "level", "lagged"], bound))
        statistics = [count, *[number] * 23, count, *[number] * 8]  # None of these is used by the present rule.
        shared_memory = shared_memory._replace(size=statistics) if isinstance(like.method, Network) else statistics
    total = _record(high=number, low=number)
    summary = _record(
        **dict.fromkeys(["worst", "usual_worst", "peak"], number),
        **{"cumulative": total, "reach": number, "usual_multiplier": number, "steady": count},
        **dict.fromkeys(["plateau", "greatest_multiplier", "usual_loss", "greatest_loss"], number),
        one_class=count,
    )
    return _record(
        multiplier=like.side_multiplier,
        bound=bound,
        window=_record(**like.window._asdict(), magnitude=ShapeDtypeStruct(bound.shape, jnp.int16)),
        memory=memory,
        history=_record(**dict.fromkeys(HISTORY.split(), element), misses=ShapeDtypeStruct(like.shape, jnp.int16)),
    ), _record(method=saved_method(like), clock=like.clock, memory=shared_memory, summary=summary, origin=count)


def saved_method(like: DualState) -> PyTree:
    """The method's settings before format 3, when `auto` had only its cap."""
    return edit_nodes(like.method, Auto, lambda rule: _record(max_multiplier=rule.max_multiplier))


def _slots(like: DualState) -> Iterator[tuple[str, tuple[int, ...], ShapeDtypeStruct, bool]]:
    """For each field: the name of its packed array, that array's leading axes, the field, and whether it was split.

    A count that had no axis of elements was split into two floats, of its high and its low 16 bits.
    """
    label = f"format2_{like.kind}_{type(like.method).__name__}" + "_capped" * (like.method.max_multiplier is not None)
    stack = like.clock.steps.shape  # The leading axes of states that were saved from vmap or pmap.
    for part, leading in zip(_layout(like), (like.shape, stack), strict=True):
        for field in jax.tree.leaves(part):
            is_split = leading == stack and field.dtype in (jnp.int16, jnp.int32)
            dtype = "float" if is_split or field.dtype == like.stored_bound.dtype else field.dtype
            yield f"{label}_{'shared' if leading == stack else 'rows'}_{dtype}", leading, field, is_split


def template(like: PyTree) -> PyTree:
    """What Orbax needs to restore a checkpoint of format 2."""

    def packed(state: DualState) -> Saved:
        parts: dict[str, list[np.ndarray]] = {}
        for name, leading, field, is_split in _slots(state):
            width = math.prod(field.shape[len(leading) :]) * (2 if is_split else 1)
            parts.setdefault(name, []).append(np.zeros((*leading, width), float if is_split else field.dtype))
        return {"packed": {name: jnp.asarray(np.concatenate(group, -1)) for name, group in parts.items()}}

    def earlier_projection(state: ProjectionState) -> Saved:
        fields = {name: x for name, x in vars(state).items() if name not in ("room", "definition", "is_defined")}
        return template(fields | {"kinked": state.steps, "force": state.residual})

    return edit_nodes(edit_nodes(like, ProjectionState, earlier_projection), DualState, packed)


def unpacked(like: DualState, packed: Saved) -> Saved:
    """What Flax would have saved, from the arrays that Orbax restored into `template(like)`."""
    remaining, fields = jax.device_get(packed), []
    for name, leading, field, is_split in _slots(like):
        width = math.prod(field.shape[len(leading) :]) * (2 if is_split else 1)
        part, remaining[name] = np.split(remaining[name], [width], -1)
        if is_split:
            high, low = np.split(part.astype(np.int32), 2, -1)
            part = high << 16 | low
        fields.append(part.reshape(field.shape))
    rows, shared = map(serialization.to_state_dict, jax.tree.unflatten(jax.tree.structure(_layout(like)), fields))
    return {"format": 2, like.kind: {type(like.method).__name__: {"rows": rows, "shared": shared}}}


def upgraded_projection(saved: Saved) -> Saved:
    """A projection's state in the present format. Its definition is taken to be the template's."""
    return {"room": np.zeros_like(saved["residual"]), "is_defined": np.ones_like(saved["binding"])} | saved


def upgraded(like: DualState, parts: Saved) -> Saved:
    """The fields of format 3, from the rows and the shared part of format 2."""
    return jax.jit(mapped(functools.partial(_upgraded_one, like), like.clock.steps))(parts["rows"], parts["shared"])


def _upgraded_one(like: DualState, rows: Saved, shared: Saved) -> Saved:
    history, summary, updates = rows["history"], shared["summary"], shared["clock"]["updates"]
    # `spread` was the RMS of the values about their mean, which is now kept as two parts, `wander` and `noise`.
    noise = history["spread"] * jnp.sqrt(1 - ratio(history["wander"], history["spread"]).clip(max=1) ** 2)
    summary |= {"cumulative": summary["cumulative"]["high"], "scatter": 0.0, "misses": history["misses"].max()}
    fields = {
        "side_multiplier": rows["multiplier"],
        "stored_bound": rows["bound"],
        "window": {name: rows["window"][name] for name in Window._fields},
        "memory": rows["memory"],
        "history": {name: history.get(name, noise) for name in History._fields},
        "method": shared["method"],
        "shared_memory": shared["memory"],
        "clock": shared["clock"],
        "summary": {name: summary[name] for name in Summary._fields},
        # Format 2 did not record whether a bound was on a schedule, so that comes from the template.
        "scheduled": scheduled_bounds(like.schedules, updates, noise.ndim),
        "signature": like.signature,
    }
    if _uses_auto(like):
        # The present rule cannot use the old one's memory. It goes on from the same λ, at its default settings.
        bound = present_bound(like.kind, rows["bound"], fields["scheduled"])
        violation = violation_of(like.kind, bound, history["latest"])
        method, spread = checked_method(auto()), jnp.full_like(violation, summary["reach"])
        fresh = method.init(rows["multiplier"], False)
        fields["memory"] = fresh._replace(last_violation=violation, violation_rms=spread, normaliser=spread)
        memory = method.init_shared()._replace(updates=updates, approach_left=jnp.zeros(()), unit=summary["reach"])
        settings = serialization.to_state_dict(method)
        if isinstance(like.method, Network):
            fields["method"]["size"], fields["shared_memory"]["size"] = settings | fields["method"]["size"], memory
        else:
            fields["method"], fields["shared_memory"] = settings | fields["method"], memory
    return serialization.to_state_dict(fields)
