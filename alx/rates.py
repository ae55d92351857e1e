"""Classification rates and fairness gaps, as `Measurement`s.

A prediction is positive when its logit is above 0. The value of each measurement is the rate of those hard
predictions, and drives λ; its surrogate uses the sigmoid of the logit, and gives the gradient; its weight
is the number of rows behind it. So the pooled rate is what is held, and a group that a batch lacks is left
alone.

All the functions share these arguments:

- `logits`: shape (n,) or (n, 1).
- `labels`: 0 or 1, as bool, int or float, shaped likewise.
- `groups`: each row's group, from 0 to `num_groups` − 1. With it, a rate has one element per group.
- `mask`: false for padding rows, which may hold anything.
- `axis_name`: the replica axis. Give it here as well as to `penalty`, so that a gap is that of the whole batch.

A label or group out of range is refused, or if traced makes the measurement NaN.
"""

import itertools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from alx import _checks, _replicas
from alx._replicas import AxisName
from alx.multipliers.measurement import Measurement

__all__ = [
    "demographic_parity",
    "equal_opportunity",
    "equalized_odds",
    "error_rate",
    "false_positive_rate",
    "positive_rate",
    "precision",
    "recall",
    "true_positive_rate",
]


class _Confusion(NamedTuple):
    """Counts of rows. Each field has a last axis for the group, if there are groups."""

    true_positives: Array
    false_positives: Array
    positives: Array
    negatives: Array


_Fraction = Callable[[_Confusion], tuple[Array, Array]]


def _positive_rate(c: _Confusion) -> tuple[Array, Array]:
    return c.true_positives + c.false_positives, c.positives + c.negatives


def _error_rate(c: _Confusion) -> tuple[Array, Array]:
    return c.false_positives + c.positives - c.true_positives, c.positives + c.negatives


def _true_positive_rate(c: _Confusion) -> tuple[Array, Array]:
    return c.true_positives, c.positives


def _false_positive_rate(c: _Confusion) -> tuple[Array, Array]:
    return c.false_positives, c.negatives


def _precision(c: _Confusion) -> tuple[Array, Array]:
    return c.true_positives, c.true_positives + c.false_positives


def _both_positive_rates(c: _Confusion) -> tuple[Array, Array]:
    return jnp.stack([c.true_positives, c.false_positives]), jnp.stack([c.positives, c.negatives])


def positive_rate(
    logits: ArrayLike,
    groups: ArrayLike | None = None,
    *,
    num_groups: int = 2,
    mask: ArrayLike | None = None,
    axis_name: AxisName = None,
) -> Measurement:
    """The share of rows predicted positive.

    Example:
        >>> alx.rates.positive_rate([2.0, -1.0, 3.0, 1.0], [0, 0, 1, 1]).value.tolist()
        [0.5, 1.0]
    """
    return _rate(_positive_rate, logits, _UNLABELLED, groups, num_groups, mask, axis_name)


def error_rate(
    logits: ArrayLike,
    labels: ArrayLike,
    groups: ArrayLike | None = None,
    *,
    num_groups: int = 2,
    mask: ArrayLike | None = None,
    axis_name: AxisName = None,
) -> Measurement:
    """The share of rows predicted wrongly.

    Example:
        >>> alx.rates.error_rate([2.0, -1.0, 3.0, 1.0], [1, 0, 1, 0]).value.tolist()
        0.25
    """
    return _rate(_error_rate, logits, labels, groups, num_groups, mask, axis_name)


def true_positive_rate(
    logits: ArrayLike,
    labels: ArrayLike,
    groups: ArrayLike | None = None,
    *,
    num_groups: int = 2,
    mask: ArrayLike | None = None,
    axis_name: AxisName = None,
) -> Measurement:
    """The share of positive rows predicted positive. `recall` is another name for it.

    Example:
        >>> alx.rates.true_positive_rate([2.0, -1.0, 3.0, 1.0], [1, 1, 0, 0]).value.tolist()
        0.5
    """
    return _rate(_true_positive_rate, logits, labels, groups, num_groups, mask, axis_name)


recall = true_positive_rate


def false_positive_rate(
    logits: ArrayLike,
    labels: ArrayLike,
    groups: ArrayLike | None = None,
    *,
    num_groups: int = 2,
    mask: ArrayLike | None = None,
    axis_name: AxisName = None,
) -> Measurement:
    """The share of negative rows predicted positive.

    Example:
        >>> alx.rates.false_positive_rate([2.0, -1.0, 3.0, 1.0], [1, 0, 1, 0]).value.tolist()
        0.5
    """
    return _rate(_false_positive_rate, logits, labels, groups, num_groups, mask, axis_name)


def precision(
    logits: ArrayLike,
    labels: ArrayLike,
    groups: ArrayLike | None = None,
    *,
    num_groups: int = 2,
    mask: ArrayLike | None = None,
    axis_name: AxisName = None,
) -> Measurement:
    """The share of positive predictions that are right. It is absent from a batch with none.

    Example:
        >>> alx.rates.precision([2.0, -1.0, 3.0], [1, 1, 0]).value.tolist()
        0.5
    """
    return _rate(_precision, logits, labels, groups, num_groups, mask, axis_name)


def demographic_parity(
    logits: ArrayLike,
    groups: ArrayLike,
    *,
    num_groups: int = 2,
    mask: ArrayLike | None = None,
    axis_name: AxisName = None,
) -> Measurement:
    """Group 1's positive rate less group 0's. Bound it on both sides, with `between`.

    With more than two groups there is one gap for each pair i < j, rate[j] − rate[i], in the order
    (0, 1), (0, 2), …, (1, 2), …

    Example:
        >>> alx.rates.demographic_parity([2.0, -1.0, 3.0, 1.0], [0, 0, 1, 1]).value.tolist()
        0.5
    """
    return _gaps(_rate(_positive_rate, logits, _UNLABELLED, _required(groups), num_groups, mask, axis_name))


def equal_opportunity(
    logits: ArrayLike,
    labels: ArrayLike,
    groups: ArrayLike,
    *,
    num_groups: int = 2,
    mask: ArrayLike | None = None,
    axis_name: AxisName = None,
) -> Measurement:
    """The gaps in true positive rate, shaped as in `demographic_parity`.

    Example:
        >>> alx.rates.equal_opportunity([2.0, -1.0, 3.0, 1.0], [1, 1, 1, 0], [0, 0, 1, 1]).value.tolist()
        0.5
    """
    return _gaps(_rate(_true_positive_rate, logits, labels, _required(groups), num_groups, mask, axis_name))


def equalized_odds(
    logits: ArrayLike,
    labels: ArrayLike,
    groups: ArrayLike,
    *,
    num_groups: int = 2,
    mask: ArrayLike | None = None,
    axis_name: AxisName = None,
) -> Measurement:
    """The gaps in true and in false positive rate, on a first axis of 2.

    Example:
        >>> alx.rates.equalized_odds([2.0, -1.0, 3.0, 1.0], [1, 0, 1, 0], [0, 0, 1, 1]).value.tolist()
        [0.0, 1.0]
    """
    return _gaps(_rate(_both_positive_rates, logits, labels, _required(groups), num_groups, mask, axis_name))


_UNLABELLED = object()


def _rate(
    fraction: _Fraction,
    logits: Any,
    labels: Any,
    groups: Any,
    num_groups: int,
    mask: Any,
    axis_name: AxisName,
) -> Measurement:
    hard, soft = _replicas.total(_confusions(logits, labels, groups, num_groups, mask), axis_name)
    (count, weight), (soft_count, soft_weight) = fraction(jax.lax.stop_gradient(hard)), fraction(soft)
    weight = jnp.nan_to_num(weight, nan=1)  # Bad input has to show as a NaN value, not as an absence.
    value = count / jnp.where(weight > 0, weight, 1)
    surrogate = soft_count / jnp.where(weight > 0, soft_weight, 1)
    return Measurement(value, surrogate, weight, pooled_over=_replicas.axes(axis_name))


def _gaps(rates: Measurement) -> Measurement:
    pairs = np.array(list(itertools.combinations(range(rates.value.shape[-1]), 2)))
    i, j = pairs[0] if len(pairs) == 1 else pairs.T
    n, m = rates.weight[..., i], rates.weight[..., j]
    return rates.replace(
        value=rates.value[..., j] - rates.value[..., i],
        surrogate=rates.surrogate[..., j] - rates.surrogate[..., i],
        weight=n * m / jnp.maximum(n + m, 1),  # The inverse of the gap's variance, up to a constant.
    )


def _confusions(logits: Any, labels: Any, groups: Any, num_groups: int, mask: Any) -> tuple[_Confusion, _Confusion]:
    """The counts for hard and for soft predictions."""
    if getattr(logits, "dtype", None) == np.bool_:
        raise TypeError("logits holds bools. Pass the model's real-valued scores, before any sigmoid or threshold.")
    logits = _column("logits", _checks.floats("logits", logits), None)
    rows = len(logits)
    present, valid = np.ones(rows, bool), jnp.isfinite(logits)
    if mask is not None:
        mask, mask_is_valid = _categories("mask", mask, 2, rows, present)
        present, valid = mask != 0, valid & mask_is_valid
    positive = np.zeros(rows, bool)
    if labels is not _UNLABELLED:
        labels, labels_are_valid = _categories("labels", labels, 2, rows, present)
        positive, valid = labels == 1, valid & labels_are_valid
    members = present
    if groups is not None:
        _checks.require(operator.index(num_groups) >= 2, "num_groups", num_groups, "at least 2")
        groups, groups_are_valid = _categories("groups", groups, num_groups, rows, present)
        members = present[None] & (groups[None] == np.arange(num_groups, dtype=groups.dtype)[:, None])
        valid &= groups_are_valid
    logits = jnp.where(present, logits, 0)
    taint = jnp.where((valid | ~present).all(), 1.0, jnp.nan)

    def count(scores: Any, among: Any) -> Array:
        return jnp.where(members, jnp.array(jnp.where(among, scores, 0), ndmin=members.ndim), 0).sum(-1)

    def confusion(predicted: Array) -> _Confusion:
        one = jnp.ones_like(predicted)
        hits = count(predicted, positive) * taint, count(predicted, ~positive) * taint
        return _Confusion(*hits, count(one, positive), count(one, ~positive))

    return confusion((logits > 0).astype(logits.dtype)), confusion(jax.nn.sigmoid(logits))


def _column(name: str, array: Any, rows: int | None) -> Any:
    if array.ndim == 0 or array.shape[1:] not in ((), (1,)) or rows not in (None, len(array)):
        hint = "For two classes pass logits[:, 1] - logits[:, 0]." if rows is None else "Give one entry per logit."
        raise ValueError(
            f"{name} must have shape ({rows or 'n'},) or ({rows or 'n'}, 1), but has {array.shape}. {hint}"
        )
    return array.reshape(len(array))


def _categories(name: str, given: Any, count: int, rows: int, present: Any) -> tuple[Any, Any]:
    """Whole numbers below `count`, as floats, and which of them are."""
    array = _column(name, _checks.numbers(name, given), rows).astype(_checks.default_float())
    valid = (array >= 0) & (array < count) & (array == array.round())
    expected = f"whole numbers from 0 to {count - 1}" + (" (for more, set num_groups)" if name == "groups" else "")
    return array, _checks.require(valid | ~present, name, array, expected)


def _required(groups: Any) -> Any:
    if groups is None:
        raise ValueError("groups is None, but a gap needs each row's group.")
    return groups
