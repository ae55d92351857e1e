"""Pooling: the measurement of all the rows, from those of batches or of replicas."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp

from alx import _replicas
from alx._arrays import PyTree, T, name_of, ratio
from alx._replicas import AxisName
from alx.measurement.measurement import Measurement, checked_alone, statistics_of, weights_of, with_statistics
from alx.measurement.statistics import merge_moments

Combine = Callable[[Callable[[Measurement], PyTree]], PyTree]  # Applies a function to each part, and joins the results.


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
    return _pooled(
        measured[0],
        total=lambda part: jax.tree.map(lambda *arrays: jnp.stack(arrays).sum(0), *map(part, measured)),
        concatenate=lambda part: jax.tree.map(lambda *arrays: jnp.concatenate(arrays), *map(part, measured)),
    )


def _poolable(name: str, given: Any) -> Measurement:
    if not isinstance(given, Measurement) or all(x is None for x in (given.weight, given.index, given.features)):
        raise ValueError(
            f"{name} is a plain value, which does not say how its batches are pooled. For a mean over rows, use "
            "alx.mean(per_example_values) or alx.Measurement(mean, weight=rows). For a value that is the same in "
            "every batch, use alx.Measurement(value, weight=1). Reduce a sum or a maximum over the batches yourself."
        )
    measured = checked_alone(name, given, samples=True)
    if measured.edited:
        raise ValueError(
            f"{name} is a rate or gap that was changed with replace, so its batches cannot be pooled. "
            "Pool it as it comes, or scale it with jax.tree.map."
        )
    return measured


def over_replicas(measured: Measurement, axis_name: AxisName) -> Measurement:
    """What one device would have measured. XLA joins the sums of all the measurements into one collective."""
    axes = _replicas.axes(axis_name)
    if not axes or measured.pooled_over == axes:
        return measured
    if measured.pooled_over:
        raise ValueError(
            f"axis_name is {axis_name!r}, but the measurement was pooled over {set(measured.pooled_over)}. "
            "Give the same axis_name to penalty and to observe, and none to the rate."
        )
    if measured.edited:
        raise ValueError(
            f"A rate or gap was changed before it was pooled over {axis_name!r}, so it is that of one "
            "replica's rows. If the value was changed with replace, give axis_name to the rate as well, or "
            "scale it with jax.tree.map. If this is a violation, give axis_name to penalty as well."
        )
    return _pooled(
        measured,
        total=lambda part: _replicas.total(part(measured), axis_name),
        concatenate=lambda part: _replicas.concatenate(part(measured), axis_name),
    ).replace(pooled_over=axes)


def _pooled(own: Measurement, total: Combine, concatenate: Combine) -> Measurement:
    """The whole, of which `own` is one part."""
    if own.index is not None or own.features is not None:
        return concatenate(lambda m: m)
    if own.tally is not None:
        sums = total(lambda m: statistics_of(m).replace(factor=None, moments=None))
        moments = concatenate(lambda m: jax.tree.map(lambda x: x[None], statistics_of(m).moments))
        moments = merge_moments(moments, lambda x: x.sum(0), lambda x: x.max(0), lambda x: x[None])
        counts = total(lambda m: {"predicted": m.predicted, "logit_count": m.logit_count})
        return with_statistics(own.replace(**counts), sums.replace(factor=own.tally.factor, moments=moments))
    weight = total(weights_of)
    totals = total(lambda m: jax.tree.map(lambda x: weights_of(m) * x, (m.value, m.surrogate)))
    value, surrogate = jax.tree.map(lambda x: ratio(x, weight), totals)
    error = None
    if own.standard_error is not None:
        error = ratio(jnp.linalg.norm(concatenate(lambda m: (weights_of(m) * m.standard_error)[None]), axis=0), weight)
    return Measurement(value, surrogate, None if own.weight is None else weight, standard_error=error, names=own.names)
