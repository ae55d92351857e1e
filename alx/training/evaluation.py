"""The loss, the constrained values and their gradients on all the data, as functions of one NumPy vector.

`terms` is compiled into two programs for one batch: its measurements, and a vector-Jacobian product. JAX keeps them for
later calls whose `terms` has the same `fingerprint`. The host loops over the batches and does the rest.
"""

import copy
import functools
import statistics
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend import core

from alx import _models
from alx._arrays import PyTree, is_inexact
from alx.diagnostics.rule import alpha_of, named_states
from alx.diagnostics.verdicts import of_values
from alx.measurement.measurement import Measurement, checked, part_of, weights_of
from alx.measurement.pooling import pool
from alx.measurement.statistics import JUDGING, STEERING, Moments
from alx.multipliers.gradients import pooled_loss
from alx.multipliers.state import DualState, pair_up
from alx.projection.problem import movable_of_kind

RESULT = "The result of terms"
SUM_ROUNDING = 1e-4  # The relative error that a long sum in float32 may have.


class Point(NamedTuple):
    """What one pass over the data measured. The elements of all the constraints lie along one flat axis.

    An element's surrogate is Σ factor·mean over two weighted means, of which only a gap uses the second.
    """

    x: np.ndarray  # The parameters that may move.
    loss: float | None
    values: list[Measurement]
    excess: np.ndarray  # Of shape (2, elements): how far below its floor, and above its ceiling. −∞ if not measured.
    means: np.ndarray  # This and the rest have the shape (elements, 2).
    weight: np.ndarray
    factor: np.ndarray
    resolution: np.ndarray  # 1/n for a rate over n rows, and 0 for other values.
    extremes: list[np.intp]  # For each constraint, the batch on which its total is greatest in size.


class Problem:
    """A model, its `terms` and its data."""

    def __init__(self, params: PyTree, terms: Any, duals: PyTree, confidence: Any, mask: Any, batches: Any) -> None:
        trainable, model_state, merge = _models.split(params)
        self.merge, self.arrays, self.passes = merge, jax.device_put((trainable, model_state)), 0
        self.shift = np.zeros(())  # It is added to every excess.
        movable = zip(jax.tree.leaves(self.arrays[0]), movable_of_kind(mask, trainable, jnp.floating), strict=True)
        self.free = {i: leaf for i, (leaf, may_move) in enumerate(movable) if may_move}
        if not sum(leaf.size for leaf in self.free.values()):
            raise ValueError("No floating-point array in params may move. Check that mask leaves some of them free.")
        self.states = cast(dict[str, DualState], named_states(duals := jax.device_get(duals)))
        self.structure = pair_up(duals, None, RESULT)[1]
        self.alpha = None if confidence is None else alpha_of(duals, confidence)
        try:
            hash(terms)
        except TypeError:  # Such an object cannot be the key of a program, so it is compiled again at each call.
            terms = functools.partial(terms)
        self.batches = [()] if batches is None else _stored(batches)
        traced = fingerprint(functools.partial(_result, terms, merge), self.arrays, {}, self.batches[0])
        # The first arguments of both programs. The first three are their key.
        self.given = (terms, traced), merge, confidence is not None, duals, self.arrays
        self.rows = np.array([_rows(batch) for batch in self.batches])
        ranges = {name: _range(state) for name, state in self.states.items()}
        self.floor, self.ceiling = np.hstack(list(ranges.values()))
        self.room = self.ceiling - self.floor
        owner = np.repeat(range(len(ranges)), [ends.shape[1] for ends in ranges.values()])
        self.elements = {name: owner == i for i, name in enumerate(ranges)}  # Each constraint's, as a mask.
        self.dtype = np.float64 if any(leaf.dtype == np.float64 for leaf in self.free.values()) else np.float32

    def params(self, x: np.ndarray) -> PyTree:
        return _model(self.merge, self.arrays, self._leaves(x))

    def part(self, count: int, x: np.ndarray, excess: np.ndarray) -> "Problem":
        """The problem on the first `count` batches, shifted so that it has this `excess` at `x`."""
        part = copy.copy(self)
        part.batches, part.rows = self.batches[:count], self.rows[:count]
        part.shift = np.nan_to_num(excess - part.at(x).excess, posinf=0, neginf=0)
        return part

    def at(self, x: np.ndarray) -> Point:
        """One pass over the data. With a confidence, the excess is that of the ends of the intervals."""
        self.passes, free = self.passes + 1, self._leaves(x)
        results = (jax.device_get(_measure(*self.given, free, batch)) for batch in self.batches)
        losses, sums, each, _ = zip(*results, strict=True)
        loss = None if losses[0] is None else float(np.average(losses, weights=self.rows))
        values = [_pooled(parts) for parts in zip(*each, strict=True)]
        if self.alpha is not None and any(m.standard_error is not None and np.any(m.standard_error) for m in values):
            raise ValueError(
                "A value has a standard_error, which no longer holds once the model is moved to suit the same "
                "sample. Use alx.mean(per_example_values), whose rows finish can split."
            )
        estimates = (of_values(*pair, m, self.alpha) for pair, m in zip(self.states.items(), values, strict=True))
        value, _, low, high = np.hstack([np.reshape(estimate, (4, -1)) for estimate in estimates])
        excess = np.where(np.isfinite(low + high + (loss or 0)), [self.floor - low, high - self.ceiling], np.inf)
        is_absent = np.isnan(value) & (low < high)
        excess = np.where(np.isfinite([self.floor, self.ceiling]) & ~is_absent, excess + self.shift, -np.inf)
        total, weight, rows, _ = np.sum(sums, 0, float)
        weight, resolution = np.where(weight == 0, np.inf, weight), np.where(rows > 0, 1 / rows, 0)
        extremes = [np.argmax([abs(one[0, own]).max() for one in sums]) for own in self.elements.values()]
        return Point(x, loss, values, excess, total / weight, weight, sums[0][3], resolution, extremes)

    def gradient(self, point: Point, of_loss: float, of_means: np.ndarray | float) -> np.ndarray:
        """The gradient of a weighted sum of the loss and the means."""
        self.passes, free = self.passes + 1, self._leaves(point.x)
        of_sums = np.array([of_means / point.weight, -of_means * point.means / point.weight])
        pairs = zip(self.batches, of_loss * self.rows / self.rows.sum(), strict=True)
        return functools.reduce(np.add, (self.flat(_vjp(*self.given, free, *pair, of_sums)) for pair in pairs))

    def check_means(self, point: Point) -> None:
        """Refuse a plain value that is not a mean over rows, such as a sum or a maximum, since it would be averaged.

        Each is tried on the batch where it is greatest, because a hinge such as relu(x) may be 0 on all the others.
        """
        for name, m, extreme in zip(self.states, point.values, point.extremes, strict=True):
            is_pooled = m.tally is m.index is None and len(self.batches) > 1 and self.rows[extreme] > 1
            if is_pooled and not self._is_mean(name, self._leaves(point.x), self.batches[extreme]):
                raise ValueError(
                    f"The value of {name} is not a mean over the rows of a batch, so its batches cannot be pooled. "
                    "For a sum, return the mean times the number of rows in all the data. For a maximum, return "
                    "alx.Measurement(per_row_values, index=row_numbers); for a mean over some of the rows, "
                    "alx.mean(per_row_values, mask=...). Or give all the data as one batch."
                )

    def _is_mean(self, name: str, free: dict[int, Array], batch: tuple) -> bool:
        """If some of a batch's rows are replaced, a mean changes by their share of the change in their own mean.

        Here the first half is replaced by the last rows, and then by zeros. Noise that `terms` adds to a row cancels.
        """
        rows, half = _rows(batch), _rows(batch) // 2

        def totals_with(first: Callable[[Any], Any], end: int) -> np.ndarray:
            """Each value times the number of rows, on the `first` half and the batch's other rows up to `end`."""
            new = jax.tree.map(lambda x: jnp.concatenate([first(x), x[half:end]]) if _length(x) == rows else x, batch)
            return np.asarray(_measure(*self.given, free, new)[1])[0, self.elements[name], 0]

        firsts = (lambda x: x[:half]), (lambda x: x[-half:]), (lambda x: np.zeros_like(x[:half]))
        totals = np.array([[totals_with(first, end) for first in firsts] for end in (half, rows)], float)
        error = abs(np.subtract(*np.diff(totals, axis=1)))
        rounding = max(SUM_ROUNDING, 4 * float(_measure(*self.given, free, batch)[3]))
        return not np.any(error > rounding * np.nanmax(abs(totals), initial=0))

    def flat(self, leaves: dict[int, Array]) -> np.ndarray:
        return np.concatenate([np.asarray(leaf, self.dtype).ravel() for leaf in leaves.values()])

    def _leaves(self, x: np.ndarray) -> dict[int, Array]:
        """In the dtypes and on the devices of the model, so that what is measured is what is returned."""
        leaves, offset = {}, 0
        for i, old in self.free.items():
            new = x[offset : offset + old.size].reshape(old.shape).astype(old.dtype, copy=False)
            leaves[i], offset = jax.device_put(new, old.sharding if old.committed else None), offset + old.size
        return leaves


def fingerprint(function: Callable[..., PyTree], *args: PyTree) -> int:
    """A hash of what `function` computes on arguments like these, and of the arrays that it reads.

    jit knows a function only by its identity, so it does not notice when a global variable has changed.
    """

    def arrays(*args: PyTree) -> list[Any]:
        return [leaf for leaf in jax.tree.leaves(function(*args)) if isinstance(leaf, Array | np.ndarray | float)]

    return _hash_of(jax.make_jaxpr(arrays)(*args))


def _hash_of(program: Any) -> int:
    """The hash of a jaxpr's wiring, operations and constants, and of the jaxprs inside it."""
    jaxpr, numbers = getattr(program, "jaxpr", program), dict[core.Var, int]()
    atoms = [*jaxpr.constvars, *jaxpr.invars, *(v for e in jaxpr.eqns for v in (*e.invars, *e.outvars)), *jaxpr.outvars]
    wiring = [(numbers.setdefault(v, len(numbers)), v.aval) if isinstance(v, core.Var) else repr(v.val) for v in atoms]
    # The `out_trees` of a `custom_vjp` is a new function at every trace, and does not affect the result.
    settings, structure = jax.tree.flatten([(e.primitive, e.params | {"out_trees": None}) for e in jaxpr.eqns])
    operations = [_hash_of_inner(x) if isinstance(x, core.Jaxpr | core.ClosedJaxpr) else repr(x) for x in settings]
    constants = [id(x) if isinstance(x, Array) else np.asarray(x).tobytes() for x in getattr(program, "consts", ())]
    return hash((*wiring, structure, *operations, *constants))


_hash_of_inner = functools.lru_cache(1024)(_hash_of)  # A jitted function gives the same jaxpr at every call.


def _pooled(parts: tuple[Measurement, ...]) -> Measurement:
    """`pool`, compiled for two batches at a time, which is much faster. Indexed rows are joined all at once."""
    return pool(parts) if parts[1:] and parts[0].index is not None else functools.reduce(_pool_two, parts)


@jax.jit
def _pool_two(first: Measurement, second: Measurement) -> Measurement:
    return pool([first, second])


def _model(merge: _models.Merge, arrays: PyTree, free: dict[int, Array]) -> PyTree:
    leaves, structure = jax.tree.flatten(arrays)
    return merge(*jax.tree.unflatten(structure, [free.get(i, leaf) for i, leaf in enumerate(leaves)]))


def _result(terms: Any, merge: _models.Merge, arrays: PyTree, free: dict[int, Array], batch: tuple) -> PyTree:
    return terms(_models.for_inference(_model(merge, arrays, free)), *batch)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _measure(keyed: Any, merge: Any, is_split: bool, duals: PyTree, arrays: PyTree, free: dict, batch: tuple) -> tuple:
    """The loss, the `_sums`, the measurements, and the machine epsilon of the type in which `terms` gave the values."""
    result = _result(keyed[0], merge, arrays, free, batch)
    loss, values = _loss_and_values(result, duals)
    if batch:  # A plain value is taken to be a mean over the rows of its batch.
        rows = _rows(batch)
        values = [m.replace(weight=jnp.full_like(m.value, rows)) if m.weight is m.index is None else m for m in values]
    if not is_split:
        steering = values = [_without_intervals(m) for m in values]
    elif any(m.edited for m in values):
        raise ValueError("A rate was changed with replace, so its rows cannot be split. Return it as it comes.")
    else:
        steering, values = ([part_of(m, which) if m.tally else m for m in values] for which in (STEERING, JUDGING))
    sums = jnp.concatenate([_sums(*pair) for pair in zip(steering, named_states(duals).values(), strict=True)], 1)
    floats = [x.dtype for x in jax.tree.leaves(result) if isinstance(x, Array) and is_inexact(x)]
    return loss, sums, values, max((float(jnp.finfo(dtype).eps) for dtype in floats), default=0.0)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _vjp(*arguments: Any) -> dict[int, Array]:
    """Given what `_measure` takes and two weights, the gradient of a weighted sum of the loss and the `_sums`."""
    *given, free, batch, of_loss, of_sums = arguments

    def weighted_sum(free: dict[int, Array]) -> Array:
        loss, sums, *_ = _measure(*given, free, batch)
        return jnp.vdot(of_sums, sums[:2]) + (0 if loss is None else of_loss * loss.astype(of_loss.dtype))

    return jax.grad(weighted_sum)(free)


def _loss_and_values(result: PyTree, duals: PyTree) -> tuple[Array | None, list[Measurement]]:
    """`result` is (loss, values) or the values alone. The structure and shapes of `duals` fit only one reading."""

    def measurements(values: PyTree) -> list[Measurement]:
        return [checked(name, given, state.shape) for name, state, given in pair_up(duals, values, RESULT)[0]]

    try:
        return None, measurements(result)
    except (TypeError, ValueError):
        if not _is_pair(result) or (_is_pair(duals) and not _is_pair(result[1])):
            raise
    if isinstance(result[0], dict) or np.shape(getattr(result[0], "value", result[0])) != ():
        raise ValueError(f"{RESULT} must be (loss, values) with a scalar loss, or values that match the duals.")
    return pooled_loss(result[0], None), measurements(result[1])


def _is_pair(node: PyTree) -> bool:
    return isinstance(node, tuple | list) and len(node) == 2


def _sums(m: Measurement, state: Any) -> Array:
    """The total, the weight and the rows of each mean, which add up over batches, and then its factor."""
    if m.tally is not None and not m.edited:
        smooth, moments = m.tally.sharp or m.tally.soft or m.tally.hard, cast(Moments, m.tally.moments)
        rows = (moments.rows / moments.unit).sum(-1) * (m.tally.sharp is not None)
        parts, width = (smooth.total.sum(-1), smooth.weight.sum(-1), rows, m.tally.factor[..., 0]), rows.shape[-1]
    else:
        weight = weights_of(m)
        total = weight * (m.value if m.surrogate is None else m.surrogate)
        if m.index is not None:
            total, weight = (jnp.zeros(state.shape, x.dtype).at[m.index].add(x, mode="drop") for x in (total, weight))
        parts, width = (total, weight, jnp.zeros_like(total), jnp.ones_like(total)), 1
    return jnp.pad(jnp.array(parts, float).reshape(4, -1, width), ((0, 0), (0, 0), (0, 2 - width)))


def _without_intervals(m: Measurement) -> Measurement:
    """Keep only the counts among the moments. The others serve intervals, and take most of the time to compile."""
    if m.tally is None or (moments := m.tally.moments) is None:
        return m
    counts = jax.tree.map(jnp.zeros_like, moments)._replace(rows=moments.rows, unit=moments.unit)
    return m.replace(tally=m.tally.replace(moments=counts))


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
        is_listed = isinstance(batches, list) and isinstance(leaf, Array | np.ndarray)
        return leaf if is_key or is_listed or isinstance(leaf, np.memmap) else np.array(leaf)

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
