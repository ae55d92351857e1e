"""A vector kept as a list of arrays, so that each part keeps its shape and its sharding."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from flax import struct
from jax import Array


def _elementwise(operation: Callable[..., Any]) -> Callable[..., "Vector"]:
    return lambda *operands: each(operation, *operands)


class Vector(struct.PyTreeNode):
    parts: list[Any]

    __add__ = _elementwise(operator.add)
    __sub__ = _elementwise(operator.sub)
    __mul__ = _elementwise(operator.mul)
    __truediv__ = _elementwise(operator.truediv)
    __neg__ = _elementwise(operator.neg)
    __abs__ = _elementwise(operator.abs)
    __lt__ = _elementwise(operator.lt)
    __gt__ = _elementwise(operator.gt)
    __and__ = _elementwise(operator.and_)
    __or__ = _elementwise(operator.or_)
    __xor__ = _elementwise(operator.xor)
    __invert__ = _elementwise(jnp.logical_not)

    @property
    def size(self) -> int:
        return sum(part.size for part in self.parts)

    @property
    def dtype(self) -> Any:
        return self.parts[0].dtype

    def sum(self) -> Array:
        return functools.reduce(jnp.add, map(jnp.sum, self.parts))

    def max(self) -> Array:
        return functools.reduce(jnp.maximum, map(jnp.max, self.parts))

    def any(self) -> Array:
        return functools.reduce(jnp.logical_or, map(jnp.any, self.parts))

    def dot(self, other: "Vector") -> Array:
        return (self * other).sum()  # Not a matrix product, which a GPU would round.

    def norm(self) -> Array:
        return jnp.sqrt(self.dot(self))

    def zeros(self) -> "Vector":
        return each(jnp.zeros_like, self)


def each(function: Callable[..., Any], *operands: Any) -> Vector:
    """Apply `function` part by part. An operand that is not a Vector goes to every part."""
    count = next(len(x.parts) for x in operands if isinstance(x, Vector))
    columns = [x.parts if isinstance(x, Vector) else [x] * count for x in operands]
    return Vector([function(*row) for row in zip(*columns, strict=True)])


def where(condition: Any, if_true: Any, if_false: Any) -> Vector:
    return each(jnp.where, condition, if_true, if_false)
