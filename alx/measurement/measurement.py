"""`Measurement`, and the checks that bring any value a user passes into that one form."""

import dataclasses
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array, lax

from alx import _checks
from alx._replicas import unsharded
from alx.measurement.statistics import Statistics, agrees, evaluate


class Measurement(struct.PyTreeNode):
    """A constrained value with an optional surrogate, weight or row index. It is accepted wherever a value is.

    Given one, `penalty` returns the violation as one too, ready for `observe`.

    One from `alx.rates` or `alx.mean` also carries its sufficient statistics. Its fields can be changed with
    `replace`, but it can then no longer be pooled over replicas or batches, and a new value has no uncertainty: both
    are refused. To scale it or pick elements, and keep all that, use `jax.tree.map`. It does not reorder `names`.

    Attributes:
        value: What is held to the bound, and what drives λ.
        surrogate: A smooth stand-in of the same shape, which supplies the gradient.
        weight: How much data is behind the value: a number, or one per element or per indexed row. The
            pooled mean is then held, across replicas and over time. 0 means absent: the value is not
            looked at, and that element's state stays as it is.
        index: The rows, on the state's first axis, that this batch measured. A row that comes more than
            once gets one step, on its mean. The penalty is the sum over the rows measured. An index
            outside 0 ≤ i < rows is refused, or if traced is skipped and counted.
        pooled_over: The replica axes that alx has already pooled this over, so that it is not done twice.
        standard_error: How uncertain the value is, for `confidence=`: a number, or one per element. The error
            is taken to be normal. Give 0 for a value that is exact.
        names: A label for each element, as nested tuples of strings. Pass it on as `names=` to `at_most`.
        tally: The sufficient statistics of a rate, a mean or a gap.
        predicted: For a rate, how many rows were predicted as each class.
        edited: Whether `replace` has changed what was computed from `tally`.
        features: Marks the value's first axis as fresh samples, each of which must hold. It is what
            `methods.network` reads: any pytree of arrays with that first axis. Other methods hold the worst sample
            to the bound, and for them `()` will do.
        logit_count: For a rate, how many logits were strictly between 0 and 1, or ∞ if any was beyond them. Every
            element repeats it, so that it is kept when elements are picked.

    Example:
        >>> dual = alx.at_most(0.0, shape=4, method=alx.methods.lagrangian(optax.sgd(1.0)))
        >>> _, violation = alx.penalty(dual, alx.Measurement([1.0, 2.0, 4.0], index=[0, 2, 2]))
        >>> alx.observe(dual, violation)[0].multiplier.tolist()
        [1.0, 0.0, 3.0, 0.0]
    """

    value: Any
    surrogate: Any = None
    weight: Any = None
    index: Any = None
    pooled_over: frozenset[Hashable] = struct.field(pytree_node=False, default=frozenset())
    standard_error: Any = None
    names: Any = struct.field(pytree_node=False, default=None)
    tally: Statistics | None = None
    predicted: Any = None
    edited: bool = struct.field(pytree_node=False, default=False)
    features: Any = None
    logit_count: Any = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "names", _labels(self.names))

    def __repr__(self) -> str:
        shown = ("value", "surrogate", "weight", "index", "features", "standard_error", "names")
        fields = (f"{name}={getattr(self, name)!r}" for name in shown if getattr(self, name) is not None)
        return f"Measurement({', '.join(fields)})"


def _labels(names: Any) -> Any:
    """Hashable, as a static field must be."""
    if names is None or isinstance(names, str):
        return names
    return tuple(map(_labels, names)) if np.iterable(names) else str(names)


def _replace(self: Measurement, **updates: Any) -> Measurement:
    """A copy with these fields changed, and without what was known only of the old value."""
    implied: dict[str, Any] = {}
    if self.tally is not None and "tally" not in updates and updates.keys() & {"value", "surrogate", "weight", "index"}:
        implied |= {"edited": True}
    if "value" in updates:
        implied |= {"tally": None, "standard_error": None}
    return dataclasses.replace(self, **implied | updates)


Measurement.replace = _replace  # type: ignore[method-assign, assignment]  # Flax overwrites one in the class's body.


def weights_of(measured: Measurement) -> Array:
    return jnp.ones_like(measured.value) if measured.weight is None else lax.stop_gradient(measured.weight)


def with_statistics(measured: Measurement, statistics: Statistics) -> Measurement:
    """A copy whose value, surrogate and weight are those of `statistics`."""
    value, surrogate, weight = evaluate(statistics)
    count = jax.tree.map(lambda count: jnp.broadcast_to(count.max(), value.shape), measured.logit_count)
    return measured.replace(value=value, surrogate=surrogate, weight=weight, tally=statistics, logit_count=count)


def fits(statistics: Statistics, shape: tuple[int, ...]) -> bool:
    return jnp.ndim(statistics.factor) == len(shape) + 2 and jnp.shape(statistics.factor)[:-2] == shape


@jax.jit
def statistics_of(measured: Measurement) -> Statistics:
    """The statistics, allowing for `jax.tree.map`: a scaling is undone, and any other change makes the value NaN."""
    statistics = measured.tally
    assert statistics is not None and statistics.moments is not None
    hard, moments = statistics.hard, statistics.moments
    unchanged = agrees(statistics, measured.value, measured.surrogate, measured.weight)[..., None, None]
    return statistics.replace(
        hard=hard._replace(total=hard.total * jnp.where(unchanged, 1, jnp.nan)),
        moments=jax.tree.map(lambda x: x / moments.unit, moments),
    )


def part_of(measured: Measurement, which: int) -> Measurement:
    """A rate, mean or gap on one part of its rows: `statistics.STEERING` or `statistics.JUDGING`."""
    return with_statistics(measured, jax.tree.map(lambda x: x[..., which : which + 1], statistics_of(measured)))


def one_class(given: object) -> Any:
    """Whether a rate saw several rows, and every one was predicted as the same class."""
    counts: Any = getattr(given, "predicted", None)
    return ((counts > 0).sum() == 1) & (counts.max() > 1) if np.size(counts) > 1 else np.False_


def from_probabilities(given: object) -> Any:
    """Whether a rate seems to have been given probabilities: several logits between 0 and 1, and none beyond."""
    count: Any = getattr(given, "logit_count", None)
    return np.False_ if count is None else jnp.any((count > 1) & (count < np.inf))


def checked(name: str, given: Any, shape: tuple[int, ...], samples: bool = False) -> Measurement:
    """`given` as a Measurement of float arrays of one shape, with a flat index and zeros where absent."""
    measured = given if isinstance(given, Measurement) else Measurement(given)
    value = unsharded(_checks.floats(name, measured.value))
    index = None if measured.index is None else _index(name, measured.index, shape)
    batch = () if index is None else index.shape
    expected = shape if index is None else (*batch, *shape[1:])
    if measured.features is not None:
        batch = _samples(name, measured, value.shape, shape, samples)
        expected = (*batch, *shape)
    if value.shape != expected:
        remedy = (
            "Reduce the value, or make the state with that shape=. Of the (penalty, violation) that penalty "
            "returns, observe takes the second; and outside pmap, take one replica's copy of the state."
        )
        if isinstance(given, tuple):
            remedy = f"It is a tuple; if that is (loss, value), give the value alone. {remedy}"
        source = "the state" if index is None else f"an index of shape {batch} into a state of shape {shape}"
        raise ValueError(f"{name} has shape {value.shape}, but {source} takes shape {expected}. {remedy}")
    surrogate = weight = None
    if measured.surrogate is not None:
        surrogate = unsharded(_checks.floats(f"The surrogate of {name}", measured.surrogate))
        if surrogate.shape != expected:
            raise ValueError(f"The surrogate of {name} has shape {surrogate.shape}, but must have {expected}.")
    present = np.True_
    if measured.weight is not None:
        weight, valid = _weight(f"The weight of {name}", measured.weight, batch, expected)
        present = (weight != 0).any(axis=tuple(range(len(batch), len(expected))))
        weight = jnp.where(valid, weight, 1)
        value = jnp.where(weight > 0, jnp.where(valid, value, jnp.nan), 0)
        surrogate = None if surrogate is None else jnp.where(weight > 0, surrogate, 0)
    error = measured.standard_error
    if error is not None:
        error = _checks.poison(*reversed(_weight(f"The standard_error of {name}", error, batch, expected)))
    clean = Measurement(value, surrogate, weight, None, measured.pooled_over, error, edited=measured.edited)
    if index is not None:
        clean = jax.tree.map(lambda array: array.reshape(-1, *shape[1:]), clean)
        return clean.replace(index=_rows(name, index, present, shape[0]))
    if measured.features is not None:
        return clean.replace(features=jax.tree.map(lambda x: _feature(name, x, batch, present), measured.features))
    # `jax.tree.map` may have picked elements, which these fields do not always follow.
    stale = measured.tally is not None and not fits(measured.tally, shape)
    counts = measured.predicted
    return clean.replace(
        tally=None if stale else measured.tally,
        edited=measured.edited or stale,
        names=measured.names if np.shape(measured.names) == shape else None,
        predicted=counts if np.ndim(counts) == 1 and len(counts) > 1 else None,
        logit_count=measured.logit_count,
    )


def checked_alone(name: str, given: Measurement, samples: bool = False) -> Measurement:
    """`checked`, where there is no state to give the shape. An index may then point to any row."""
    shape = np.shape(given.value)
    if given.index is not None:
        shape = (np.iinfo(np.int32).max, *shape[np.ndim(given.index) :])
    return checked(name, given, shape if given.features is None else shape[1:], samples)


def _whole(array: Any) -> Any:
    return unsharded(array) if _checks.is_traced(array) else array


def _weight(name: str, given: Any, batch: tuple[int, ...], shape: tuple[int, ...]) -> tuple[Any, Any]:
    weight = _whole(_checks.finite(name, given))
    if weight.shape not in ((), batch, shape):
        raise ValueError(f"{name} has shape {weight.shape}, but must be a number or have shape {shape}.")
    weight = weight.reshape(weight.shape + (1,) * (len(shape) - weight.ndim)) + np.zeros(shape, weight.dtype)
    return weight, _checks.require(weight >= 0, name, weight, "at least 0")


def _samples(
    name: str, measured: Measurement, got: tuple[int, ...], shape: tuple[int, ...], welcome: bool
) -> tuple[int, ...]:
    """The shape of the samples' axis."""
    if not welcome:
        raise TypeError(f"{name} has features, which are for training. Pass the worst sample's value, as values.max().")
    if measured.index is not None:
        raise ValueError(
            f"{name} has both an index and features. Give an index for rows that come again, else features."
        )
    if not got or not got[0] or got[1:] != shape:
        raise ValueError(
            f"{name} has shape {got}, but with features it must have an axis of samples and then the state's shape, "
            f"{shape}. The state's shape= is that of one sample's value."
        )
    return got[:1]


def _feature(name: str, given: Any, batch: tuple[int, ...], present: Any) -> Array:
    """Integers stay so, to be looked up. Padding may hold anything."""
    name = f"Each array in the features of {name}"
    is_whole = jnp.issubdtype(getattr(given, "dtype", type(given)), jnp.integer)
    feature = unsharded(jnp.asarray(given) if is_whole else _checks.floats(name, given))
    if feature.shape[:1] != batch:
        raise ValueError(
            f"{name} must have a row for each of the {batch[0]} samples, but one has shape {feature.shape}."
        )
    return jnp.where(jnp.reshape(present, (-1, *[1] * (feature.ndim - 1))), feature, 0)


def _index(name: str, given: Any, shape: tuple[int, ...]) -> Any:
    index = _whole(_checks.numbers(f"The index of {name}", given))
    if not shape:
        raise ValueError(f"{name} has an index, but its state is a scalar. Make the state with shape=rows.")
    if not jnp.issubdtype(index.dtype, jnp.integer):
        raise TypeError(
            f"The index of {name} must hold integer row numbers, but has dtype {index.dtype}. "
            "Pass a mask as the weight."
        )
    return index


def _rows(name: str, index: Any, present: Any, rows: int) -> Array:
    """A flat int32 index in which `rows` stands for every entry out of range."""
    in_range = (index >= 0) & (index <= min(rows - 1, np.iinfo(index.dtype).max))
    # Padding may hold any index, as long as its weight is 0.
    _checks.require(in_range | ~present, f"The index of {name}", index, f"from 0 to {rows - 1}")
    return jnp.where(in_range, index.astype(np.int32), rows).reshape(-1)
