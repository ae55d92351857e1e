"""A Jacobian known only through its products with vectors."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from alx import _replicas
from alx._numerics import ratio
from alx._trees import all_finite
from alx.projection.linear import Solution
from alx.projection.problem import Problem
from alx.projection.vectors import Vector, each, where

PROBES = 16


class MatrixFree:
    """A `Linearization` that solves (JJᵀ + damping)y = b by iteration, in a few copies of the parameters."""

    exact = False

    def __init__(self, problem: Problem, max_iterations: int, to_rounding: bool) -> None:
        self.max_iterations, self.point, self.to_rounding = max_iterations, problem.point, to_rounding
        self.precision = 4 * _tolerance(problem.point)
        self.residuals, self.push, self.pull = problem.products()
        self.inverse_norms = self._inverse_norms(problem.point)
        self.is_inequality = Vector(list(problem.is_inequality))
        self.origin = problem.point.zeros()
        self.finite = all_finite((self.residuals, self.inverse_norms))

    def rows(self, residuals: Vector) -> Vector:
        return residuals

    def split(self, rows: Vector) -> Vector:
        return rows

    def coordinates(self, step: Vector) -> Vector:
        return step

    def step(self, coordinates: Vector) -> Vector:
        return coordinates

    def apply(self, coordinates: Vector) -> Vector:
        return self.push(coordinates) * self.inverse_norms

    def transpose(self, rows: Vector) -> Vector:
        return self.pull(rows * self.inverse_norms)

    def bound(self, seminorm: Callable[[Vector], Array], coordinates: Vector) -> Array:
        return seminorm(coordinates)

    def solve(
        self,
        working: Vector | None,
        target: Vector | None,
        offset: Vector,
        damping: Array | float,
        guess: Vector | None = None,
    ) -> Solution:
        scale = self.inverse_norms if working is None else where(working, self.inverse_norms, 0)
        excess = where(scale > 0, offset if target is None else self.apply(target) + offset, 0)
        size = abs(excess).max()
        may_stop = self.to_rounding and target is None
        enough = self._lost(self.pull(excess * ratio(1, size) * scale), excess.norm()) if may_stop else 0.0
        found = conjugate_residuals(
            lambda y: self.push(self.pull(y * scale)) * scale + y * damping,
            excess * ratio(1, size),
            # Dependent rows have many sets of multipliers. Staying near the last keeps the search from cycling.
            None if guess is None else where(scale > 0, guess * ratio(1, size), 0),
            self.max_iterations,
            enough,
        )
        y, rest = found.solution * size, found.residual * size
        # Where rows conflict, what is left of the residual says which way each one pulls.
        in_conflict = (abs(rest) > 1e-2 * abs(rest).max()) & found.stalled
        multipliers = where(in_conflict, rest, y)
        return Solution(-self.pull(y * scale), multipliers, y * damping + rest, found.converged)

    def _lost(self, direction: Vector, length: Array) -> Array:
        """The share of a move from the point that is not worth solving for, as storing the result would lose it."""
        rounding = ratio(abs(direction * self.point).sum(), direction.norm()) * float(jnp.finfo(length.dtype).eps) / 4
        return jnp.minimum(ratio(rounding, length), 0.5)

    def _inverse_norms(self, point: Vector) -> Vector:
        """Exact and cheap when rows are orthogonal or repeat each other, and otherwise estimated.

        For such rows, scaling by the row sums of JJᵀ makes it a projector, and a solve takes one iteration.
        """
        guess = each(lax.rsqrt, self.push(self.pull(each(jnp.ones_like, self.residuals))))
        sums = self.push(self.pull(guess)) * guess
        return lax.cond((~(abs(sums - 1) < 0.05)).any(), lambda: self._probe(point), lambda: guess)

    def _probe(self, point: Vector) -> Vector:
        """1/‖row‖ from E(row·z)² = ‖row‖², for z of random signs."""
        keys = Vector(list(jax.random.split(jax.random.key(0), len(point.parts))))
        bits = each(
            lambda k, x: jax.random.bits(k, x.shape, jnp.uint32, out_sharding=_replicas.sharding_of(x)),
            keys,
            point,
        )

        def direction(bits: Array, probe: Array) -> Array:
            # Lengths a little off 1 keep a row such as (1, −1) from cancelling in every probe.
            length = 0.95 + 0.1 * (bits >> PROBES).astype(point.dtype) / 2 ** (32 - PROBES)
            return jnp.where((bits >> jnp.asarray(probe, jnp.uint32)) & 1 == 1, length, -length)

        def add(probe: Array, norms: Vector) -> Vector:
            return each(jnp.hypot, norms, self.push(each(direction, bits, probe)))

        norms = lax.fori_loop(0, PROBES, add, self.residuals.zeros())
        return each(lambda norm: jnp.where(jnp.isfinite(norm), ratio(PROBES**0.5, norm), jnp.nan), norms)


def _tolerance(vector: Vector) -> float:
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
    goal = jnp.maximum(_tolerance(b), enough) * b.norm()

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
