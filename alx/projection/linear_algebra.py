"""Vectors whose parts keep their shapes and shardings, and a Krylov solver for them."""

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from flax import struct
from jax import Array, lax

from alx._numerics import ratio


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


MAX_ITERATIONS = 500  # Of one matrix-free solve.


def solve_tolerance(vector: Vector) -> float:
    return float(jnp.finfo(vector.dtype).eps) ** 0.7  # 1e-5 in float32.


class Iterate(NamedTuple):
    solution: Vector
    residual: Vector
    direction: Vector
    image: Vector  # The operator applied to the direction.
    energy: Array  # r·Ar at the last iteration.
    stalled: Array  # Whether the residual lies where the operator cannot reach.
    converged: Array
    iteration: Array


def conjugate_residuals(
    operator: Callable[[Vector], Vector],
    b: Vector,
    guess: Vector | None,
    max_iterations: int,
    enough: Array | float = 0.0,
) -> Iterate:
    """A least-squares solution of Ay = b, for A symmetric and positive semi-definite with norm about 1.

    Conjugate gradients, as in `jax.scipy.sparse.linalg`, diverge when A is singular and b is not in its
    range. Repeated rows make it singular, and rounding alone takes b out of its range. It stops early once the
    residual is the share `enough` of b.
    """
    eps = float(jnp.finfo(b.dtype).eps)
    goal = jnp.maximum(solve_tolerance(b), enough) * b.norm()

    def iterate(last: Iterate) -> Iterate:
        product = operator(last.residual)
        energy = last.residual.dot(product)
        stalled = ~(energy > eps * last.residual.dot(last.residual))
        momentum = ratio(energy, last.energy)
        direction, image = last.residual + last.direction * momentum, product + last.image * momentum
        length = jnp.where(stalled, 0, ratio(energy, image.dot(image)))
        solution, residual = last.solution + direction * length, last.residual - image * length
        converged = stalled | (residual.norm() <= goal)
        return Iterate(solution, residual, direction, image, energy, stalled, converged, last.iteration + 1)

    zero = b.zeros()
    solution, residual = (zero, b) if guess is None else (guess, b - operator(guess))
    solved = ~(residual.norm() > goal)
    start = Iterate(solution, residual, zero, zero, 0 * goal, goal < 0, solved, jnp.zeros((), jnp.int32))
    return lax.while_loop(lambda state: ~state.converged & (state.iteration < max_iterations), iterate, start)
