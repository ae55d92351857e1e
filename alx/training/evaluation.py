"""The loss, the constrained values and their gradients on all the data, as functions of one NumPy vector.

`terms` is compiled into two programs for one batch: its measurements, and a vector-Jacobian product. The host loops
over the batches and does the rest.
"""

import functools
import statistics
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from alx._trees import PyTree, is_inexact
from alx.diagnostics import rule
from alx.measurement.measurement import Measurement, checked, part_of
from alx.measurement.pooling import pool, weights_of
from alx.measurement.statistics import JUDGING, STEERING
from alx.measurement.uncertainty import interval
from alx.multipliers.state import DualState, pair_up
from alx.projection.problem import movable_of_kind

RESULT = "The result of terms"
_pool, _values_of = jax.jit(pool), jax.jit(rule.values_of, static_argnums=0)


class Point(NamedTuple):
    """What one pass over the data measured. The elements of all the constraints lie along one flat axis."""

    x: np.ndarray  # The parameters that may move, rounded as they are stored.
    loss: float | None
    values: list[Measurement]
    excess: np.ndarray  # Of shape (2, elements): how far below its floor, and above its ceiling. −∞ if not measured.
    smooth: np.ndarray  # The smooth stand-in for each value.
    slopes: list[tuple[np.ndarray, np.ndarray]]  # For each constraint, its derivatives by the `_smooth_sums`.


class Problem:
    """A model, its `terms` and its data. Only the leaves in `free` move."""

    def __init__(
        self,
        params: PyTree,
        terms: Callable[..., PyTree],
        duals: PyTree,
        confidence: float | None = None,
        mask: Any = None,
        batches: Iterable[PyTree] | None = None,
    ) -> None:
        self.leaves, self.tree = jax.tree.flatten(jax.device_put(params))
        self.free = [i for i, may_move in enumerate(movable_of_kind(mask, params, jnp.floating)) if may_move]
        if not sum(self.leaves[i].size for i in self.free):
            raise ValueError("No floating-point array in params may move. Check that mask leaves some of them free.")
        self.terms, self.duals, self.passes = terms, duals, 0
        self.entries, self.structure = pair_up(duals, None, RESULT)
        self.alpha = None if confidence is None else rule.alpha_of(duals, confidence)
        self.batches = [()] if batches is None else _stored(batches)
        self.rows = np.array([_rows(batch) for batch in self.batches])
        ranges = [_range(state) for _, state, _ in self.entries]
        self.floor, self.ceiling = np.concatenate(ranges, 1)
        self.room = self.ceiling - self.floor
        self.constraint = np.concatenate([np.full(ends.shape[1], i) for i, ends in enumerate(ranges)])
        self.dtype = np.float64 if any(self.leaves[i].dtype == np.float64 for i in self.free) else np.float32
        self.start = self._flat(self.leaves[i] for i in self.free)
        self._measure, self._vjp = jax.jit(self._measure_batch), jax.jit(self._vjp_batch)

    def params(self, x: np.ndarray) -> PyTree:
        return jax.tree.unflatten(self.tree, self._leaves(x))

    def at(self, x: np.ndarray) -> Point:
        """One pass over the data. With a confidence, the excess is that of the ends of the intervals."""
        self.passes += 1
        leaves = self._leaves(x)
        losses, sums, each, _ = zip(*(jax.device_get(self._measure(leaves, b)) for b in self.batches), strict=True)
        values = [_pooled(parts) for parts in zip(*each, strict=True)]
        ends = np.concatenate([self._ends(*pair) for pair in zip(self.entries, values, strict=True)], 1)
        loss = None if losses[0] is None else float(np.average(losses, weights=self.rows))
        low, high, measured = ends
        excess = np.where(np.isfinite(low + high), [self.floor - low, high - self.ceiling], np.inf)
        excess = np.where((measured > 0) & np.isfinite([self.floor, self.ceiling]), excess, -np.inf)
        smooth, slopes = [], []
        for parts in zip(*sums, strict=True):
            total, weight, _ = np.sum(parts, 0, float)
            weight = np.where(weight == 0, np.inf, weight)
            slope = parts[0][2] / weight
            smooth.append((slope * total).sum(1))
            slopes.append((slope, -slope * total / weight))
        return Point(self._flat(leaves[i] for i in self.free), loss, values, excess, np.concatenate(smooth), slopes)

    def gradient(self, x: np.ndarray, at: Point, of_loss: float, of_values: ArrayLike) -> np.ndarray:
        """The gradient at `x` of a weighted sum of the loss and the smooth values, as they were pooled `at` a point."""
        self.passes += 1
        weights = np.broadcast_to(of_values, self.constraint.shape)[:, None]
        of_sums = [[weights[self.constraint == i] * slope for slope in pair] for i, pair in enumerate(at.slopes)]
        leaves, pairs = self._leaves(x), zip(self.batches, of_loss * self.rows / self.rows.sum(), strict=True)
        return functools.reduce(np.add, (self._flat(self._vjp(leaves, b, share, of_sums)) for b, share in pairs))

    def greatest_in_constraint(self, array: np.ndarray) -> np.ndarray:
        """For each element, the greatest finite entry among those of its constraint, or 0."""
        greatest = np.zeros(len(self.entries))
        np.maximum.at(greatest, self.constraint, np.where(np.isfinite(array), array, 0))
        return greatest[self.constraint]

    def check_means(self) -> None:
        """Refuse a plain value that is not a mean over rows, since its batches would be averaged.

        Exchanging rows between two batches does not change the sum of their means. Here the second batch is the first
        in reverse, and they exchange their first halves.
        """
        batch, rows = self.batches[self.rows.argmax()], self.rows.max()
        forward = np.arange(rows)
        orders = forward, forward[::-1], np.minimum(forward, forward[::-1]), np.maximum(forward, forward[::-1])
        mixed = (jax.tree.map(lambda x, o=order: x[o] if _length(x) == rows else x, batch) for order in orders)
        _, sums, values, eps = zip(*(jax.device_get(self._measure(self.leaves, b)) for b in mixed), strict=True)
        for (name, _, _), m, *parts in zip(self.entries, values[0], *sums, strict=True):
            a, b, c, d = totals = np.array([total for total, _, _ in parts], float)
            rounding = max(1e-4, 4 * float(eps[0])) * abs(totals).max()
            if m.tally is None and m.index is None and np.any(abs(a + b - c - d) > rounding):
                raise ValueError(
                    f"{name} is not a mean over the rows of a batch, so its batches cannot be pooled. For a maximum, "
                    "return alx.Measurement(per_row_values, index=row_numbers); for a mean over some of the rows, "
                    "alx.mean(per_row_values, mask=...). Or give all the data as one batch."
                )

    def _leaves(self, x: np.ndarray) -> list[Array]:
        """In the dtypes and on the devices of the model, so that what is measured is what is returned."""
        leaves, offset = list(self.leaves), 0
        for i in self.free:
            old = leaves[i]
            new = x[offset : offset + old.size].reshape(old.shape).astype(old.dtype)
            leaves[i], offset = jax.device_put(new, old.sharding if old.committed else None), offset + old.size
        return leaves

    def _flat(self, leaves: Iterable[Array]) -> np.ndarray:
        return np.concatenate([np.asarray(leaf, self.dtype).ravel() for leaf in leaves])

    def _ends(self, entry: tuple[str, DualState, Any], m: Measurement) -> np.ndarray:
        """For each element, the least and the greatest that its value may be, and whether it was measured."""
        name, state, _ = entry
        value, measured = _values_of(name, state, m)
        if self.alpha is not None and m.standard_error is not None and np.any(m.standard_error):
            raise ValueError(
                f"{name} has a standard_error, which no longer holds once the model is moved to suit the same "
                "sample. Use alx.mean(per_example_values), whose rows finish can split."
            )
        ends = (value, value) if self.alpha is None else interval(m, self.alpha, name)
        return np.array([*(ends if m.index is None else (value, value)), measured], float).reshape(3, -1)

    def _measure_batch(self, leaves: list[Array], batch: tuple[PyTree, ...]) -> tuple[Any, ...]:
        """The loss, the smooth sums, the measurements, and the precision in which `terms` gave the values."""
        result = self.terms(jax.tree.unflatten(self.tree, leaves), *batch)
        loss, values = _loss_and_values(result, self.duals)
        if len(self.batches) > 1:  # A plain value is taken to be a mean over the rows of its batch.
            rows = _rows(batch)
            values = [
                m.replace(weight=jnp.full_like(m.value, rows)) if m.weight is m.index is None else m for m in values
            ]
        if self.alpha is None:
            steering = values = [_without_intervals(m) for m in values]
        else:
            steering, values = ([_part(m, which) for m in values] for which in (STEERING, JUDGING))
        sums = [_smooth_sums(m, state) for m, (_, state, _) in zip(steering, self.entries, strict=True)]
        floats = [x.dtype for x in jax.tree.leaves(result) if isinstance(x, Array) and is_inexact(x)]
        return loss, sums, values, max((float(jnp.finfo(dtype).eps) for dtype in floats), default=0.0)

    def _vjp_batch(self, leaves: list[Array], batch: tuple[PyTree, ...], of_loss: Array, of_sums: Any) -> list[Array]:
        def weighted_sum(free: dict[int, Array]) -> Array | float:
            loss, sums, *_ = self._measure([free.get(i, leaf) for i, leaf in enumerate(leaves)], batch)
            pairs = zip(jax.tree.leaves(of_sums), jax.tree.leaves([parts[:2] for parts in sums]), strict=True)
            total = sum(jnp.vdot(weight, part.astype(weight.dtype)) for weight, part in pairs)
            return total if loss is None else total + of_loss * loss.astype(of_loss.dtype)

        return list(jax.grad(weighted_sum)({i: leaves[i] for i in self.free}).values())


def _loss_and_values(result: PyTree, duals: PyTree) -> tuple[Array | None, list[Measurement]]:
    """`result` is (loss, values) or the values alone. The structure and shapes of `duals` fit only one reading."""

    def measurements(entries: list[tuple[str, DualState, Any]]) -> list[Measurement]:
        return [checked(name, given, state.shape) for name, state, given in entries]

    try:
        return None, measurements(pair_up(duals, result, RESULT)[0])
    except (TypeError, ValueError):
        if not _is_pair(result) or (_is_pair(duals) and not _is_pair(result[1])):
            raise
    if isinstance(result[0], Measurement | dict) or np.shape(result[0]) != ():
        raise ValueError(f"{RESULT} must be (loss, values) with a scalar loss, or values that match the duals.")
    return jnp.asarray(result[0]), measurements(pair_up(duals, result[1], RESULT)[0])


def _is_pair(node: PyTree) -> bool:
    return isinstance(node, tuple | list) and len(node) == 2


def _smooth_sums(m: Measurement, state: DualState) -> tuple[Array, Array, Array]:
    """Sums that add up over batches. The smooth stand-in for a value is Σ factor·total/weight on their last axis."""
    if m.tally is not None and not m.edited:
        sums = m.tally.sharp or m.tally.soft or m.tally.hard
        parts = sums.total.sum(-1), sums.weight.sum(-1), m.tally.factor[..., 0]
        total, weight, factor = (part.reshape(-1, part.shape[-1]) for part in parts)
        return total, weight, factor
    weight = weights_of(m)
    total = weight * (m.value if m.surrogate is None else m.surrogate)
    if m.index is not None:
        total, weight = (jnp.zeros(state.shape, x.dtype).at[m.index].add(x, mode="drop") for x in (total, weight))
    return total.reshape(-1, 1), weight.reshape(-1, 1), jnp.ones((total.size, 1))


def _part(m: Measurement, which: int) -> Measurement:
    """The measurement of the steering rows alone, or of the judging rows."""
    if m.edited:
        raise ValueError("A rate was changed with replace, so its rows cannot be split. Return it as it comes.")
    return m if m.tally is None else part_of(m, which)


def _without_intervals(m: Measurement) -> Measurement:
    """Keep only the counts among the moments. The others serve intervals, and take most of the time to compile."""
    if m.tally is None or (moments := m.tally.moments) is None:
        return m
    counts = jax.tree.map(jnp.zeros_like, moments)._replace(rows=moments.rows, unit=moments.unit)
    return m.replace(tally=m.tally.replace(moments=counts))


def _pooled(parts: tuple[Measurement, ...]) -> Measurement:
    """Sums are pooled two at a time, so that one small program serves any number of batches."""
    return (
        pool(parts) if parts[1:] and parts[0].index is not None else functools.reduce(lambda *pair: _pool(pair), parts)
    )


def _range(state: DualState) -> np.ndarray:
    """The floor and the ceiling of each element, which may be infinite."""
    bound = np.asarray(state.bound, float).reshape(-1, 2 if state.kind == "between" else 1).T
    return bound + [[-np.inf if state.kind == "at_most" else 0], [np.inf if state.kind == "at_least" else 0]]


def _stored(batches: Iterable[PyTree]) -> list[tuple[PyTree]]:
    """The arguments of each call. What an iterator yields is copied, because a loader may reuse its buffer."""
    if isinstance(batches, dict) or hasattr(batches, "shape") or hasattr(batches, "_fields"):
        raise TypeError(f"batches must be a list of batches, not a {type(batches).__name__}. For one, write [batch].")

    def kept(leaf: Any) -> Any:
        is_key = isinstance(leaf, Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
        if (
            is_key
            or isinstance(leaf, np.memmap)
            or (isinstance(batches, list) and isinstance(leaf, Array | np.ndarray))
        ):
            return leaf
        return np.array(leaf)

    stored = [(jax.tree.map(kept, batch),) for batch in batches]
    if not stored:
        raise ValueError("batches is empty. An iterator can be used only once.")
    return jax.device_put(stored) if len(stored) == 1 else stored


def _length(leaf: Array) -> int | None:
    """The length of an array's first axis. A raw PRNG key, like a typed one, has none."""
    is_raw_key = leaf.shape == (2,) and leaf.dtype == np.uint32
    return len(leaf) if leaf.shape and not is_raw_key else None


def _rows(batch: PyTree) -> int:
    """The number of rows in a batch: the length that most of its arrays have."""
    return statistics.mode([n for n in map(_length, jax.tree.leaves(batch)) if n is not None] or [1])
