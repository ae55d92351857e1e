"""A batch's rows: which count, how much, and in which group."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypedDict

import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.typing import ArrayLike

from alx import _checks
from alx._replicas import AxisName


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
    weights = weights.astype(_checks.default_float())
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
    array = column(name, _checks.numbers(name, given), len(present)).astype(_checks.default_float())
    valid = (array >= 0) & (array < count) & (array == array.round())
    return array, _checks.require(valid | ~present, name, array, f"whole numbers from 0 to {count - 1}{remedy}")
