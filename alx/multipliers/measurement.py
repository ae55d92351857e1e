"""`Measurement`, and the checks that bring any value a user passes into that one form."""

from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from alx import _checks
from alx._replicas import unsharded


class Measurement(struct.PyTreeNode):
    """A constrained value, with more said about it. It stands wherever a value does.

    Given one, `penalty` returns the violation as one too, ready for `observe`.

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


def checked(name: str, given: Any, shape: tuple[int, ...]) -> Measurement:
    """`given` as a Measurement of float arrays of one shape, with a flat index and zeros where absent."""
    measured = given if isinstance(given, Measurement) else Measurement(given)
    value = unsharded(_checks.floats(name, measured.value))
    index = None if measured.index is None else _index(name, measured.index, shape)
    batch = () if index is None else index.shape
    expected = shape if index is None else (*batch, *shape[1:])
    if value.shape != expected:
        remedy = (
            "Reduce the value, or make the state with that shape=. Of the (penalty, violation) that penalty "
            "returns, observe takes the second; and outside pmap, take one replica's copy of the state."
        )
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
    clean = Measurement(value, surrogate, weight, pooled_over=measured.pooled_over)
    if index is None:
        return clean
    clean = jax.tree.map(lambda array: array.reshape(-1, *shape[1:]), clean)
    return clean.replace(index=_rows(name, index, present, shape[0]))


def _whole(array: Any) -> Any:
    return unsharded(array) if _checks.is_traced(array) else array


def _weight(name: str, given: Any, batch: tuple[int, ...], shape: tuple[int, ...]) -> tuple[Any, Any]:
    weight = _whole(_checks.finite(name, given))
    if weight.shape not in ((), batch, shape):
        raise ValueError(f"{name} has shape {weight.shape}, but must be a number or have shape {shape}.")
    weight = weight.reshape(weight.shape + (1,) * (len(shape) - weight.ndim)) + np.zeros(shape, weight.dtype)
    return weight, _checks.require(weight >= 0, name, weight, "at least 0")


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
