"""Pooling of checked measurements, over replicas."""

from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from alx import _replicas
from alx._numerics import ratio
from alx._replicas import AxisName
from alx.measurement import tallies
from alx.measurement.measurement import Measurement, from_tally, vouched

T = TypeVar("T")


def over_replicas(measured: list[Measurement], extra: T, axis_name: AxisName) -> tuple[list[Measurement], T]:
    """What one device would have measured, and the sum of `extra`: one collective, and one for indices."""
    axes = _replicas.axes(axis_name)
    if not axes:
        return [_bare(m) for m in measured], extra
    for m in measured:
        if m.pooled_over and m.pooled_over != axes:
            raise ValueError(
                f"axis_name is {axis_name!r}, but the measurement was pooled over {set(m.pooled_over)}. "
                "Give the same axis_name to penalty and to observe, and none to the rate."
            )
        if m.edited and not m.pooled_over:
            raise ValueError(
                f"A rate or gap was changed before it was pooled over {axis_name!r}, so it is that of one replica's "
                "rows. If the value was changed with replace, give axis_name to the rate as well, or scale it with "
                "jax.tree.map. If this is a violation, give axis_name to penalty as well."
            )
    shares = [None if m.pooled_over else _share(m, axis_name) for m in measured]
    totals, extra = _replicas.total((shares, extra), axis_name)
    pooled = [m if t is None else _from_total(m, t, axis_name) for m, t in zip(measured, totals, strict=True)]
    return [_bare(m.replace(pooled_over=axes)) for m in pooled], extra


def _bare(measured: Measurement) -> Measurement:
    """Without what training has no use for, so that alike constraints can be stacked."""
    edited = not measured.pooled_over and (measured.edited or measured.tally is not None)
    return measured.replace(tally=None, standard_error=None, names=None, edited=edited)


def _share(measured: Measurement, axis_name: AxisName) -> Measurement:
    """What this replica adds to the total."""
    if measured.tally is not None:
        tally = tallies.merged(vouched(measured)._replace(sharp=None, scatter=None), -1)
        return Measurement(None, tally=tally._replace(factor=None), predicted=measured.predicted)
    measured = _bare(measured)
    if measured.index is not None or measured.features is not None:
        return jax.tree.map(lambda rows: _replicas.in_own_slot(rows, axis_name), measured)
    return measured if measured.weight is None else _scaled(measured, measured.weight)


def _from_total(own: Measurement, total: Measurement, axis_name: AxisName) -> Measurement:
    if own.tally is not None and total.tally is not None:
        return from_tally(total.tally._replace(factor=own.tally.factor), predicted=total.predicted)
    if total.index is not None or total.features is not None:
        return total
    return _scaled(total, 1 / _replicas.count(axis_name) if total.weight is None else ratio(1, total.weight))


def _scaled(measured: Measurement, factor: Array | float) -> Measurement:
    value, surrogate = jax.tree.map(lambda x: x * lax.stop_gradient(factor), (measured.value, measured.surrogate))
    return measured.replace(value=value, surrogate=surrogate)


def weights_of(measured: Measurement) -> Array:
    return jnp.ones_like(measured.value) if measured.weight is None else lax.stop_gradient(measured.weight)
