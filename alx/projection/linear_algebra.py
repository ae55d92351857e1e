"""Vectors whose parts keep their shapes and shardings, and the Krylov solvers that work on them."""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array, lax

from alx import _checks, _replicas
from alx._arrays import PyTree, ratio, select

MAX_ITERATIONS = 5000  # Of one Krylov solve.


def _elementwise(operation: Callable[..., Array]) -> Callable[..., "Vector"]:
    return lambda *operands: each(operation, *operands)


class Vector(struct.PyTreeNode):
    """One vector, kept as a list of arrays. A part may also be a Python value that stands for a whole array."""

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
    __invert__ = _elementwise(jnp.logical_not)

    @property
    def size(self) -> int:
        return sum(part.size for part in self.parts)

    @property
    def dtype(self) -> np.dtype:
        return self.parts[0].dtype

    @property
    def eps(self) -> float:
        return float(jnp.finfo(self.dtype).eps)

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


Scalar = Array | float
Operand = Vector | Scalar
Operator = Callable[[Vector], Vector]


def each(function: Callable[..., Array], *operands: Operand) -> Vector:
    """Apply `function` part by part. An operand that is not a Vector goes to every part."""
    count = next(len(x.parts) for x in operands if isinstance(x, Vector))
    columns = [x.parts if isinstance(x, Vector) else [x] * count for x in operands]
    return Vector([function(*row) for row in zip(*columns, strict=True)])


def where(condition: Operand, if_true: Operand, if_false: Operand) -> Vector:
    return each(jnp.where, condition, if_true, if_false)


def noise(like: Vector, seed: Array | int = 0) -> Vector:
    """Random numbers between −1 and 1, with the shapes and shardings of `like`."""

    def uniform(key: Array, part: Array) -> Array:
        return jax.random.uniform(key, part.shape, part.dtype, -1, 1, out_sharding=_replicas.sharding_of(part))

    return each(uniform, Vector(list(jax.random.split(jax.random.key(seed), len(like.parts)))), like)


@contextlib.contextmanager
def solving(inputs: PyTree) -> Iterator[None]:
    """The context for a solve: full matrix precision, and loops that are not compiled outside jit."""
    with jax.default_matmul_precision("highest"), _checks.loops_in_python_unless_traced(inputs):
        yield


class Iterate(NamedTuple):
    """The state of a Krylov solver for Ay = b, and its result."""

    solution: Vector
    residual: Vector
    direction: Vector
    auxiliary: Vector  # What the solver needs of its last iteration to make the next direction.
    energy: Array  # The denominator of the next direction's momentum.
    singular: Array  # Whether it met a direction along which A is not positive.
    converged: Array
    iteration: Array


def _first(solution: Vector, residual: Vector, goal: Array) -> Iterate:
    zero, solved = residual.zeros(), residual.norm() <= goal
    return Iterate(solution, residual, zero, zero, 0 * goal, goal < 0, solved, jnp.zeros((), jnp.int32))


def conjugate_residuals(
    matrix: Operator, b: Vector, tolerance: float, flat: float, limit: int, project: Operator = lambda vector: vector
) -> Iterate:
    """A least-squares solution of Ay = b within the range of `project`, for a symmetric A, to a relative `tolerance`.

    It stops and sets `singular` at a `residual` along which the curvature of A is at most `flat`. Conjugate gradients
    would diverge when A is singular and b is not in its range, which repeated rows and rounding bring about.

    References:
        Saad, Iterative Methods for Sparse Linear Systems, 2nd edition, 2003, section 6.8.
    """
    goal = tolerance * b.norm()

    def iterate(last: Iterate) -> Iterate:
        product = project(matrix(last.residual))
        energy = last.residual.dot(product)
        singular = ~(energy > flat * last.residual.dot(last.residual))
        momentum = ratio(energy, last.energy)
        direction, image = last.residual + last.direction * momentum, product + last.auxiliary * momentum
        length = jnp.where(singular, 0, ratio(energy, image.dot(image)))
        solution, residual = last.solution + direction * length, project(last.residual - image * length)
        converged = ~singular & (residual.norm() <= goal)
        return Iterate(solution, residual, direction, image, energy, singular, converged, last.iteration + 1)

    start = _first(b.zeros(), project(b), goal)
    return lax.while_loop(lambda s: ~s.converged & ~s.singular & (s.iteration < limit), iterate, start)


def bounded_conjugate_gradients(
    matrix: Operator, b: Vector, bounded: Vector, guess: Vector, damping: Scalar, floor: Scalar, limit: int
) -> Iterate:
    """Minimise ½y·(A + damping)y − b·y with y ≥ 0 where `bounded`, for A positive semi-definite with norm near 1.

    Each iteration lowers the objective, so it cannot cycle, and may fix or free any number of elements. If there is no
    minimum, it starts again with a little damping and sets `singular`. It ends when the residual is negligible beside
    b or under `floor`, or after `limit` iterations.

    References:
        Dostál and Schöberl, Minimizing quadratic functions subject to bound constraints with the rate of convergence
        and finite termination, Computational Optimization and Applications 30, 2005. The directions here follow
        Polak and Ribière, and do not restart when the set of free elements changes.
    """
    underflow = (float(jnp.finfo(b.dtype).tiny) / b.eps) ** 0.5  # Below this, products round to 0 and it would stall.
    goal = jnp.maximum(4 * b.eps * where(bounded & (b < 0), 0, b).norm(), floor) + underflow
    flat = b.eps**1.5  # Less curvature than this counts as none.

    def iterate(last: Iterate) -> Iterate:
        y, shift = last.solution, jnp.where(last.singular, 3 * b.eps**0.5, 0) + damping
        fixed = bounded & ~(y > 0)
        free, rising = where(fixed, 0, last.residual), where(fixed & (last.residual > 0), last.residual, 0)
        # Elements leave their bound only when that promises more than moving the free ones does.
        descent = where(rising.norm() > free.norm(), free + rising, free)
        momentum = jnp.maximum(ratio(descent.dot(descent - last.auxiliary), last.energy), 0)
        direction = descent + where(fixed, 0, last.direction) * momentum
        direction = where(direction.dot(descent) > 0, direction, descent)
        image = matrix(direction) + direction * shift
        length = ratio(direction.dot(descent), jnp.maximum(direction.dot(image), flat * direction.dot(direction)))

        # Either stop at the first bound, or go the whole length and clip, whichever lowers the objective more.
        crossing = bounded & (y + direction * length < 0)
        limits = where(crossing, each(ratio, y, -direction), length)
        short = -(-limits).max()
        stopped = where(crossing & ~(limits > short), -y, direction * short), image * short
        clipped = where(crossing, -y, direction * length)
        steps = (clipped, matrix(clipped) + clipped * shift), stopped
        gains = [step.dot(last.residual - change * 0.5) for step, change in steps]
        step, change = select(gains[0] > gains[1], *steps)
        y, residual = y + step, last.residual - change

        converged = where(bounded & ~(y > 0) & (residual < 0), 0, residual).norm() <= goal
        new = Iterate(y, residual, direction, descent, descent.dot(descent), last.singular, converged, last.iteration)
        unbounded = ~converged & ~last.singular & (y.dot(b - residual) < flat * y.dot(y))
        again = _first(b.zeros(), b, goal)._replace(singular=unbounded)
        return select(unbounded, again, new)._replace(iteration=last.iteration + 1)

    start = _first(guess, b - matrix(guess) - guess * damping, goal)
    return lax.while_loop(lambda s: ~s.converged & (s.iteration < limit), iterate, start)
