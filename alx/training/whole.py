"""The constrained values on all the data, which may come in batches."""

from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from alx._trees import PyTree
from alx.measurement.measurement import Measurement, checked
from alx.measurement.pooling import pool
from alx.multipliers.state import pair_up

Whole = Callable[[PyTree, tuple[PyTree, ...]], list[Measurement]]


def on_all_data(
    values_fn: Callable[..., PyTree], duals: PyTree, batches: Iterable[PyTree] | None
) -> tuple[Whole, tuple[PyTree, ...]]:
    """A function of (params, data) that gives a checked measurement for each state, and the data to call it with."""

    def measure(params: PyTree, data: tuple[PyTree, ...]) -> list[Measurement]:
        entries, _ = pair_up(duals, values_fn(params, *data), "The result of values_fn")
        return [checked(name, given, state.shape) for name, state, given in entries]

    if batches is None:
        return measure, ()
    if isinstance(batches, dict) or hasattr(batches, "shape") or hasattr(batches, "_fields"):
        raise TypeError(
            f"batches must be a list of batches, but is a {type(batches).__name__}. For one, write [batch]."
        )
    batches = list(batches)
    if not batches:
        raise ValueError("batches is empty. An iterator can be used only once.")
    if len(batches) == 1:
        return measure, (jax.device_put(batches[0]),)
    alike: dict[Any, list[PyTree]] = {}
    for batch in jax.device_get(batches):
        alike.setdefault(tuple(jax.tree.leaves(_types(batch))), []).append(batch)

    def whole(params: PyTree, _: tuple[PyTree, ...]) -> list[Measurement]:
        runs = [_scan(lambda batch: measure(params, (batch,)), group) for group in alike.values()]
        return [_joined(jax.tree.map(lambda *x: jnp.concatenate(x), *parts)) for parts in zip(*runs, strict=True)]

    return whole, ()


def _types(batch: PyTree) -> PyTree:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(np.shape(x), jnp.result_type(x)), batch)


def _scan(measure: Callable[[PyTree], list[Measurement]], batches: list[PyTree]) -> list[Measurement]:
    """Each batch's measurements, stacked. One batch is on the device at a time, in the backward pass too."""
    types = _types(batches[0])
    size = next((leaf.shape[0] for leaf in jax.tree.leaves(types) if leaf.shape), 1)

    def fetch(number: Any) -> PyTree:
        return jax.tree.map(lambda x, like: np.asarray(x, like.dtype), batches[int(np.asarray(number))], types)

    def weighed(m: Measurement) -> Measurement:
        return m if m.weight is not None else m.replace(weight=jnp.full_like(m.value, size if m.index is None else 1))

    @jax.checkpoint
    def one(number: Array) -> list[Measurement]:
        return [weighed(m) for m in measure(jax.pure_callback(fetch, types, number))]

    return [
        m if m.index is None else jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), m)
        for m in lax.map(one, jnp.arange(len(batches)))
    ]


def _joined(stacked: Measurement) -> Measurement:
    """What one batch of all the rows would have measured."""
    if stacked.index is not None:
        return stacked
    return pool(jax.tree.map(lambda x, i=i: x[i], stacked) for i in range(len(stacked.value)))
