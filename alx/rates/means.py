"""Means over a batch's rows, by group. Every rate is one. The rows' groups, weights and mask are checked here."""

import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypedDict, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array, lax
from jax.typing import ArrayLike

from alx import _checks
from alx._replicas import AxisName, unsharded
from alx.measurement.measurement import Measurement, with_statistics
from alx.measurement.pooling import over_replicas
from alx.measurement.statistics import JUDGING, STEERING, Moments, Statistics, Sums, merge_moments

GOLDEN = 0x9E3779B9  # 2³² over the golden ratio. Its multiples split the rows evenly, whatever period their order has.
STEERING_SHARE = 1 / 3  # A direction needs fewer rows than a bound does.
BUCKET = 1024  # Rows are summed in buckets of at least this many, so that rounding does not build up over a long sum.


class Categorical(struct.PyTreeNode):
    """A column of groups or labels in a form that passes through jit. `column[rows]` picks rows. See `categorical`.

    Attributes:
        codes: Each row's place in `names`.
        names: The name of each category.
    """

    codes: Any
    names: tuple[str, ...] = struct.field(pytree_node=False)

    def __getitem__(self, rows: Any) -> "Categorical":
        return Categorical(self.codes[rows], self.names)


Column = ArrayLike | Categorical


def categorical(columns: Any, names: Sequence[str] | None = None) -> Categorical:
    """Encode groups or labels once, outside jit, so that they can be cut into batches and keep their names.

    Args:
        columns: One column of strings or numbers. Or several, as a tuple, a DataFrame or an array of shape (n, k):
            the categories are then their intersections, with names such as "female & young".
        names: The categories in order, such as those of the training set. By default, those that occur, sorted.

    Example:
        >>> groups = alx.rates.categorical((["f", "m", "f"], ["old", "old", "young"]))
        >>> jax.jit(alx.rates.positive_rate)(jnp.ones(2), groups[:2]).names
        ('f & old', 'f & young', 'm & old')
    """
    return encoded("columns", columns, names)


def is_categorical(given: Any) -> bool:
    """Whether `given` is a `Categorical`, holds strings, or has several columns."""
    if isinstance(given, Categorical) or _is_tuple_of_columns(given) or holds_text(given):
        return True
    return _checks.numbers("groups", given).shape[1:] > (1,)


def holds_text(given: Any) -> bool:
    return not _checks.is_traced(given) and np.asarray(given).dtype.kind in "OSUT"


def _is_tuple_of_columns(given: Any) -> bool:
    return isinstance(given, tuple) and np.ndim(given[0]) == 1


def encoded(name: str, given: Any, names: Sequence[str] | None = None, present: Any = True) -> Categorical:
    """`categorical`, for an argument called `name`, in which rows that are not `present` may hold anything."""
    if isinstance(given, Categorical):
        return given
    if _checks.is_traced(given):
        raise TypeError(f"{name} has several traced columns. Join them outside jit, with alx.rates.categorical.")
    columns = map(np.asarray, given) if _is_tuple_of_columns(given) else np.asarray(given).reshape(len(given), -1).T
    table = np.rec.fromarrays([c.astype(str) if c.dtype.kind in "OSUT" else c for c in columns])
    kinds, codes = np.unique(table, return_inverse=True)
    found = [" & ".join(map(str, kind)) for kind in kinds.tolist()]
    present = True if _checks.is_traced(present) or np.shape(present) != codes.shape else present
    if names is None:
        names = [found[code] for code in np.unique(codes[present])]
    places = {str(each): place for place, each in enumerate(names)}
    placed = np.array([places.get(each, -1) for each in found], np.int32)[codes]
    _checks.require(
        (placed >= 0) | np.logical_not(present), name, np.array(found)[codes], f"among the names {[*places]}"
    )
    return Categorical(placed, tuple(map(str, names)))


class RowOptions(TypedDict, total=False):
    num_groups: int | None
    names: Sequence[str] | None
    weights: ArrayLike | None
    mask: ArrayLike | None
    axis_name: AxisName


@dataclass(frozen=True)
class Rows:
    """Concrete rows have been checked. Among traced ones, `valid` is false for each that would have been refused."""

    weights: Any  # 0 for padding.
    groups: Any
    names: tuple[str, ...] | None
    valid: Any
    axis_name: AxisName

    @property
    def present(self) -> Any:
        return self.weights != 0


def rows(
    size: int,
    groups: Any,
    *,
    num_groups: int | None = None,
    names: Sequence[str] | None = None,
    weights: Any = None,
    mask: Any = None,
    axis_name: AxisName = None,
) -> Rows:
    present = valid = np.ones(size, bool)
    if mask is not None:
        mask, valid = whole_numbers("mask", mask, 2, present)
        present = mask != 0
    weights = column("weights", _checks.numbers("weights", np.ones(size) if weights is None else weights), size)
    weights = weights.astype(jnp.result_type(float))
    usable = (weights >= 0) & (weights < np.inf)
    valid = valid & _checks.require(usable | ~present, "weights", weights, "finite and at least 0")
    counted = present & (weights != 0)
    weights = (jnp if _checks.is_traced(weights) else np).where(usable, weights, 1) * counted.astype(weights.dtype)
    if groups is None:
        if names is not None:
            raise ValueError("names was given, but groups is None. Pass each row's group.")
        return Rows(weights, None, None, valid, axis_name)
    if is_categorical(groups):
        named = encoded("groups", groups, names, counted)
        if names is not None and tuple(map(str, names)) != named.names:
            raise ValueError(f"names is {names!r}, but groups has its own, {named.names}. Leave names out.")
        groups, names = named.codes, named.names
    labels = _labels(names, num_groups)
    groups, known = whole_numbers("groups", groups, len(labels), counted, " (for more, set num_groups or names)")
    return Rows(weights, groups, labels, valid & known, axis_name)


def _labels(names: Sequence[str] | None, num_groups: int | None) -> tuple[str, ...]:
    if names is None:
        count = 2 if num_groups is None else operator.index(num_groups)
        _checks.require(count >= 2, "num_groups", count, "at least 2")
        return tuple(f"group {i}" for i in range(count))
    labels = tuple(map(str, names))
    if isinstance(names, str) or len(set(labels)) < max(len(labels), 2) or num_groups not in (None, len(labels)):
        raise ValueError(
            f"names must hold a different name for each of {num_groups or 'two or more'} groups: {names!r}."
        )
    return labels


def column(name: str, array: Any, size: int | None) -> Any:
    if array.ndim == 0 or array.shape[1:] not in ((), (1,)) or size not in (None, len(array)):
        n = "n" if size is None else size
        raise ValueError(f"{name} must have shape ({n},) or ({n}, 1), but has {array.shape}. Give one entry per row.")
    return array.reshape(len(array))


def whole_numbers(name: str, given: Any, count: int, present: Any, remedy: str = "") -> tuple[Any, Any]:
    """The column as floats, and for each row whether it is padding or holds a whole number below `count`."""
    array = column(name, _checks.numbers(name, given), len(present)).astype(jnp.result_type(float))
    valid = (array >= 0) & (array < count) & (array == array.round())
    return array, _checks.require(valid | ~present, name, array, f"whole numbers from 0 to {count - 1}{remedy}")


class Scores(NamedTuple):
    """Each row's value, and how far the row is among those that the mean is over."""

    values: Any
    among: Any = 1.0


def mean(
    values: ArrayLike,
    groups: Column | None = None,
    *,
    surrogate: ArrayLike | None = None,
    within: tuple[float, float] | None = None,
    **options: Unpack[RowOptions],
) -> Measurement:
    """The mean of per-example values, as a `Measurement` that knows how uncertain it is.

    Args:
        values: One for each example, with shape (n,) or (n, 1).
        groups: Each example's group. With it, there is one mean per group.
        surrogate: A smooth stand-in for each value, which supplies the gradient.
        within: The least and the greatest that a value can ever be; either may be infinite. For bools, (0, 1).
            Without it, `interval` assumes that the sample shows the tails, and makes no claim on a very skewed one.
        options: `weights`, `mask`, `names`, `num_groups` and `axis_name`, as in `alx.rates`.

    Example:
        >>> alx.mean([1.0, 2.0, 6.0], ["a", "a", "b"], names=["a", "b"]).value.tolist()
        [1.5, 6.0]
    """
    if within is None:
        within = (0, 1) if _checks.numbers("values", values).dtype == np.bool_ else (-np.inf, np.inf)
    limits = _checks.numbers("within", within).astype(jnp.result_type(float))
    if limits.shape != (2,):
        raise ValueError(f"within must be a pair (low, high), but got {within!r}.")
    values = column("values", _checks.floats("values", values), None)
    batch = rows(len(values), groups, **options)
    outside = ((values < limits[0]) | (values > limits[1])) & batch.present
    valid = _checks.require(~outside, "values", values, f"within {within}") & jnp.isfinite(values)
    soft = (
        None if surrogate is None else Scores(column("surrogate", _checks.floats("surrogate", surrogate), len(values)))
    )
    return measured(batch, (Scores(values), soft, None), valid, limits)


def measured(
    batch: Rows, scores: Sequence[Scores | None], valid: ArrayLike, limits: Any = (0.0, 1.0), **fields: Any
) -> Measurement:
    """The means of the hard, soft and sharp `scores` in each group; NaN unless every row that is present is `valid`."""
    sound = (batch.valid & (valid | ~batch.present)).all()
    statistics = _statistics(scores, batch.weights, batch.groups, sound, limits, batch.names)
    own = with_statistics(Measurement(None, names=batch.names, **fields), statistics)
    return over_replicas(own, batch.axis_name)


@functools.partial(jax.jit, static_argnames="names")
def _statistics(
    scores: Sequence[Any], weights: Array, groups: Any, sound: Array, limits: Any, names: tuple[str, ...] | None
) -> Statistics:
    """Each row goes to a cell, which is one of the two parts of its group."""
    scores, weights, groups = jax.tree.map(unsharded, (scores, lax.stop_gradient(weights), groups))
    count = 2 * len(names or [None])
    steers = jnp.arange(len(weights), dtype=jnp.uint32) * np.uint32(GOLDEN) < np.uint32(STEERING_SHARE * 2**32)
    cells = jnp.where(steers, STEERING, JUDGING) + (0 if names is None else 2 * groups.astype(int))

    def total(rows: Array) -> Array:
        return jax.ops.segment_sum(rows, cells, count, bucket_size=max(count, BUCKET))

    def greatest(rows: Array) -> Array:
        return jax.ops.segment_max(rows, cells, count)

    def weighted(scores: Scores) -> tuple[Array, Array]:
        among, values = (jnp.where(weights != 0, jnp.asarray(x, weights.dtype), 0) for x in reversed(scores))
        return weights * among, values

    def sums(w: Array, x: Array) -> Sums:
        # Bad input has to show as a NaN value, not as an absence.
        return Sums(jnp.where(sound, total(w), 1), total(w * x) * jnp.where(sound, 1, jnp.nan))

    soft, sharp = (None if each is None else sums(*weighted(each)) for each in scores[1:])
    w, x = weighted(scores[0])
    one, zero, unit = (w > 0).astype(w.dtype), jnp.zeros_like(w), jnp.ones(count, w.dtype)
    of_rows = Moments(one, w, x, x, one, zero, one, *[zero] * 7)
    moments = merge_moments(of_rows, total, greatest, lambda whole: whole[cells])._replace(
        floor=limits[0] * unit, ceiling=limits[1] * unit, group=jnp.arange(count, dtype=w.dtype) // 2, unit=unit
    )
    statistics = Statistics(unit, sums(w, x), soft, sharp, moments, (*(names or ()), "the sample"))
    return jax.tree.map(lambda x: x.reshape((1, 2) if names is None else (-1, 1, 2)), statistics)
