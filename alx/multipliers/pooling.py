"""Pooling of checked measurements, over replicas."""

from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from alx import _replicas
from alx._numerics import ratio
from alx._replicas import AxisName
from alx.multipliers.measurement import Measurement

T = TypeVar("T")


def over_replicas(measured: list[Measurement], extra: T, axis_name: AxisName) -> tuple[list[Measurement], T]:
    """What one device would have measured, and the sum of `extra`: one collective, and one for indices."""
    axes = _replicas.axes(axis_name)
    if not axes:
        return measured, extra
    for m in measured:
        if m.pooled_over and m.pooled_over != axes:
            raise ValueError(
                f"axis_name is {axis_name!r}, but the measurement was pooled over {set(m.pooled_over)}. "
                "Give the same axis_name to the rate, to penalty and to observe."
            )
    shares = [None if m.pooled_over else _share(m, axis_name) for m in measured]
    totals, extra = _replicas.total((shares, extra), axis_name)
    pooled = [m if t is None else _from_total(t, axis_name) for m, t in zip(measured, totals, strict=True)]
    return [m.replace(pooled_over=axes) for m in pooled], extra


def _share(measured: Measurement, axis_name: AxisName) -> Measurement:
    if measured.index is not None:
        return jax.tree.map(lambda rows: _replicas.in_own_slot(rows, axis_name), measured)
    return measured if measured.weight is None else _scaled(measured, measured.weight)


def _from_total(total: Measurement, axis_name: AxisName) -> Measurement:
    if total.index is not None:
        return total
    return _scaled(total, 1 / _replicas.count(axis_name) if total.weight is None else ratio(1, total.weight))


def _scaled(measured: Measurement, factor: Array | float) -> Measurement:
    value, surrogate = jax.tree.map(lambda x: x * lax.stop_gradient(factor), (measured.value, measured.surrogate))
    return measured.replace(value=value, surrogate=surrogate)


def weights_of(measured: Measurement) -> Array:
    return jnp.ones_like(measured.value) if measured.weight is None else lax.stop_gradient(measured.weight)
