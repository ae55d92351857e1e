"""A batch's rows: which count, how much, and in which group."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypedDict

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from alx import _checks
from alx._replicas import AxisName


class RowOptions(TypedDict, total=False):
    num_groups: int | None
    names: Sequence[str] | None
    weights: ArrayLike | None
    mask: ArrayLike | None
    axis_name: AxisName


@dataclass(frozen=True)
class Rows:
    """Checked on the host where they are known. Else `valid` is false for a row that would have been refused."""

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
        mask, valid = categories("mask", mask, 2, present)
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
    labels = _labels(names, num_groups)
    if not _checks.is_traced(groups) and np.asarray(groups).dtype.kind in "OSUT":
        groups = _numbered(np.asarray(groups).astype(str), names, counted)
    groups, known = categories("groups", groups, len(labels), counted, " (for more, set num_groups or names)")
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


def _numbered(groups: Any, names: Sequence[str] | None, present: Any) -> Any:
    if names is None:
        raise ValueError("groups holds strings. List them all in names=, so that every batch has the same order.")
    matches = column("groups", groups, len(present))[:, None] == np.array(list(map(str, names)))
    _checks.require(matches.any(1) | ~present, "groups", groups.ravel(), f"among the names {list(names)}")
    return matches.argmax(1)


def column(name: str, array: Any, size: int | None) -> Any:
    if array.ndim == 0 or array.shape[1:] not in ((), (1,)) or size not in (None, len(array)):
        n = "n" if size is None else size
        raise ValueError(f"{name} must have shape ({n},) or ({n}, 1), but has {array.shape}. Give one entry per row.")
    return array.reshape(len(array))


def categories(name: str, given: Any, count: int, present: Any, remedy: str = "") -> tuple[Any, Any]:
    """Whole numbers below `count`, as floats, and which of them are or need not be."""
    array = column(name, _checks.numbers(name, given), len(present)).astype(_checks.default_float())
    valid = (array >= 0) & (array < count) & (array == array.round())
    return array, _checks.require(valid | ~present, name, array, f"whole numbers from 0 to {count - 1}{remedy}")
