"""Pooling: the measurement of all the rows, from those of batches or of replicas.

Each measurement is split into what is summed and what is concatenated. Batches do both directly, and replicas do both
in one collective.
"""

import functools
from collections.abc import Iterable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from alx import _replicas
from alx._numerics import ratio
from alx._replicas import AxisName
from alx._trees import PyTree, name_of
from alx.measurement.measurement import Measurement, checked, statistics_of, with_statistics
from alx.measurement.statistics import merge_moments

T = TypeVar("T")


class Share(NamedTuple):
    """What one batch or replica contributes."""

    summed: PyTree
    concatenated: PyTree


def pool(measurements: Iterable[T]) -> T:
    """The `Measurement` of all the batches together. It can be differentiated, and works under jit.

    A rate, a mean or a gap comes out as if it had been given all the rows at once, with the same `interval`. Any other
    `Measurement` with a `weight` is averaged by that weight, and those with an `index` or `features` are concatenated.
    A plain value is refused, since it does not say whether it is a mean, a sum or a maximum.

    Args:
        measurements: Any iterable with each batch's `Measurement`, or each batch's pytree of them.

    Example:
        >>> batches = [([2.0, -1.0, 3.0], [0, 0, 0]), ([1.0, -2.0], [1, 0])]
        >>> alx.pool(alx.rates.demographic_parity(logits, groups) for logits, groups in batches).value.tolist()
        0.5
    """
    if isinstance(measurements, Measurement | dict):
        raise TypeError(f"measurements must have one entry for each batch, but is a {type(measurements).__name__}.")
    batches = list(measurements)
    if not batches:
        raise ValueError("measurements is empty. An iterator can be used only once.")
    return jax.tree.map_with_path(_pool_batches, *batches, is_leaf=lambda node: isinstance(node, Measurement))


def _pool_batches(path: tuple[Any, ...], *batches: Any) -> Measurement:
    name = f"measurements[{name_of(path)}]" if path else "measurements"
    if all(getattr(batch, "tally", None) is not None for batch in batches):
        # Rates are joined two at a time, so that one small compiled program serves any number of batches.
        return functools.reduce(functools.partial(jax.jit(_joined, static_argnums=0), name), batches)
    return _joined(name, *batches)


def _joined(name: str, *batches: Any) -> Measurement:
    measured = [_poolable(name, batch) for batch in batches]
    if len({jax.tree.structure(m) for m in measured}) > 1:
        raise ValueError(f"The batches of {name} differ in their groups or fields. Give every batch the same names=.")
    summed, concatenated = zip(*map(_share, measured), strict=True)
    summed = jax.tree.map(lambda *parts: jnp.stack(parts).sum(0), *summed)
    return _whole(measured[0], Share(summed, jax.tree.map(lambda *parts: jnp.concatenate(parts), *concatenated)), 1)


def _poolable(name: str, given: Any) -> Measurement:
    if not isinstance(given, Measurement) or all(x is None for x in (given.weight, given.index, given.features)):
        raise ValueError(
            f"{name} is a plain value, which does not say how its batches are pooled. For a mean over rows, use "
            "alx.mean(per_example_values) or alx.Measurement(mean, weight=rows). For a value that is the same in "
            "every batch, use alx.Measurement(value, weight=1). Reduce a sum or a maximum over the batches yourself."
        )
    shape = np.shape(given.value)
    if given.index is not None:  # The number of rows in the state is not known here.
        shape = (np.iinfo(np.int32).max, *shape[np.ndim(given.index) :])
    measured = checked(name, given, shape if given.features is None else shape[1:], samples=True)
    if measured.edited:
        raise ValueError(
            f"{name} is a rate or gap that was changed with replace, so its batches cannot be pooled. "
            "Pool it as it comes, or scale it with jax.tree.map."
        )
    return measured


def over_replicas(measured: list[Measurement], extra: T, axis_name: AxisName) -> tuple[list[Measurement], T]:
    """`pool_replicas` for training, which has no use for intervals, and which may have no replicas."""
    if axes := _replicas.axes(axis_name):
        for m in measured:
            if m.pooled_over and m.pooled_over != axes:
                raise ValueError(
                    f"axis_name is {axis_name!r}, but the measurement was pooled over {set(m.pooled_over)}. "
                    "Give the same axis_name to penalty and to observe, and none to the rate."
                )
            if m.edited and not m.pooled_over:
                raise ValueError(
                    f"A rate or gap was changed before it was pooled over {axis_name!r}, so it is that of one "
                    "replica's rows. If the value was changed with replace, give axis_name to the rate as well, or "
                    "scale it with jax.tree.map. If this is a violation, give axis_name to penalty as well."
                )
        measured, extra = pool_replicas(measured, extra, axis_name, intervals=False)
    return [_for_training(m) for m in measured], extra


def _for_training(measured: Measurement) -> Measurement:
    edited = not measured.pooled_over and (measured.edited or measured.tally is not None)
    return measured.replace(tally=None, standard_error=None, names=None, logit_counts=None, edited=edited)


def pool_replicas(
    measured: list[Measurement], extra: T, axis_name: AxisName, intervals: bool = True
) -> tuple[list[Measurement], T]:
    """What one device would have measured, and the sum of `extra`, in one collective."""

    def contribution(m: Measurement) -> Share:
        summed, concatenated = _share(m, intervals)
        return Share(summed, jax.tree.map(lambda rows: _replicas.in_own_slot(rows, axis_name), concatenated))

    totals, extra = _replicas.total(([None if m.pooled_over else contribution(m) for m in measured], extra), axis_name)
    count, axes = _replicas.count(axis_name), _replicas.axes(axis_name)
    pooled = [m if total is None else _whole(m, total, count) for m, total in zip(measured, totals, strict=True)]
    return [m.replace(pooled_over=axes) for m in pooled], extra


def _share(m: Measurement, intervals: bool = True) -> Share:
    if m.tally is not None:
        s = statistics_of(m)
        if not intervals:
            return Share((s.hard, s.soft, None, m.predicted, None), None)
        return Share((s.hard, s.soft, s.sharp, m.predicted, m.logit_counts), jax.tree.map(lambda x: x[None], s.moments))
    if not intervals:
        m = _for_training(m)
    if m.index is not None or m.features is not None:
        return Share(None, m)
    totals = jax.tree.map(lambda x: weights_of(m) * x, (m.value, m.surrogate))
    return Share((totals, m.weight), None if m.standard_error is None else (weights_of(m) * m.standard_error)[None])


def _whole(own: Measurement, total: Share, count: int) -> Measurement:
    """The inverse of `_share`. A value without a weight is averaged over `count` replicas."""
    if own.tally is not None:
        hard, soft, sharp, predicted, logit_counts = total.summed
        moments = total.concatenated
        if moments is not None:
            moments = merge_moments(moments, lambda x: x.sum(0), lambda x: x.max(0), lambda x: x[None])
        statistics = own.tally.replace(hard=hard, soft=soft, sharp=sharp, moments=moments)
        return with_statistics(own.replace(predicted=predicted, logit_counts=logit_counts), statistics)
    if total.summed is None:
        return total.concatenated
    totals, weight = total.summed
    scale = 1 / count if weight is None else ratio(1, lax.stop_gradient(weight))
    value, surrogate = jax.tree.map(lambda x: scale * x, totals)
    error = None if total.concatenated is None else jnp.linalg.norm(scale * total.concatenated, axis=0)
    return Measurement(value, surrogate, weight, None, own.pooled_over, error, own.names)


def weights_of(measured: Measurement) -> Array:
    return jnp.ones_like(measured.value) if measured.weight is None else lax.stop_gradient(measured.weight)
