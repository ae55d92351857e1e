"""The constraints' Jacobian at a point, dense or matrix-free, and least-squares solves with it."""

import itertools
from collections.abc import Callable
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from alx import _replicas
from alx._numerics import ratio
from alx._trees import all_finite
from alx.projection.linear_algebra import Vector, conjugate_residuals, each, solve_tolerance, where
from alx.projection.problem import Problem

FAR = 1e15  # A distance that stands for any greater one, and whose square is finite.


class Solution(NamedTuple):
    """The δ that minimises damping·‖δ‖² + ‖J(target + δ) + offset‖² over some working rows.

    With no damping it is the shortest δ among those that leave the least residual.
    """

    change: Vector
    multipliers: Vector  # A negative one marks a row that pulls the wrong way for an inequality.
    residual: Vector  # On the working rows.
    converged: Array


class Linearization(Protocol):
    """The Jacobian J at a point, with its rows scaled to about unit length.

    Steps are given in coordinates: those of any orthonormal basis of a space that holds the rows.
    """

    residuals: Vector  # At the point, as the user's functions returned them.
    inverse_norms: Vector  # One for each row; 0 for a row with no normal.
    is_inequality: Vector
    origin: Vector  # The coordinates of no step.
    finite: Array
    precision: float  # The relative error of a solve.
    exact: bool  # Whether solves are cheap and exact enough to free one inequality at a time.

    def rows(self, residuals: Vector) -> Vector:
        """Residuals in the layout of the rows."""

    def split(self, rows: Vector) -> Vector:
        """Rows in the layout of the residuals."""

    def coordinates(self, step: Vector) -> Vector: ...

    def step(self, coordinates: Vector) -> Vector: ...

    def apply(self, coordinates: Vector) -> Vector: ...

    def transpose(self, rows: Vector) -> Vector: ...

    def bound(self, seminorm: Callable[[Vector], Array], coordinates: Vector) -> Array:
        """At least the seminorm of the step with these coordinates, and not much more."""

    def solve(
        self,
        working: Vector | None,
        target: Vector | None,
        offset: Vector,
        damping: Array | float,
        guess: Vector | None = None,
    ) -> Solution:
        """None means all rows for `working`, and zero for `target`. `guess` is at the multipliers."""


def linearize(problem: Problem, max_iterations: int, to_rounding: bool = False) -> Linearization:
    """Dense while factoring the Jacobian is cheap, and matrix-free after that.

    With `to_rounding`, a move is solved for no more finely than the point as a whole is stored. That is too coarse for
    a step that must keep a tiny coordinate above 0.
    """
    rows, columns = problem.residual_types.size, problem.point.size
    rank = min(rows, columns)
    if (rows <= 8 and rows * columns <= 2**28) or rows == 1 or (rank <= 64 and rows * columns * rank <= 2**26):
        return Dense(problem)
    if rows > max(2**26, 4 * columns):
        gibibytes = 16 * rows * problem.point.dtype.itemsize / 2**30
        raise ValueError(
            f"{rows:,} constraints on {columns:,} parameters are too many to project onto: the solve would "
            f"take about {gibibytes:,.0f} GiB. Return fewer residuals, or hold them with multipliers."
        )
    return MatrixFree(problem, max_iterations, to_rounding)


def distances(linear: Linearization, residuals: Vector) -> Vector:
    """Each residual over the length of its normal: about how far that boundary is."""
    return each(jnp.clip, linear.rows(residuals) * linear.inverse_norms, -FAR, FAR)


def slack(linear: Linearization) -> Vector:
    """How far inside each inequality the point is; 0 for a broken one and for an equality."""
    distance = distances(linear, linear.residuals)
    return where((distance < 0) & linear.is_inequality, -distance, 0)


class Dense:
    """A `Linearization` whose solves are one small SVD."""

    exact = True
    basis: "Single | Stacked"

    def __init__(self, problem: Problem) -> None:
        types = problem.residual_types
        self.cutoff = 30 * float(jnp.finfo(problem.point.dtype).eps)  # Unit rows closer than this are one row.
        self.precision = self.cutoff / 4
        factor = _one_row if types.size == 1 else _by_rows if types.size <= problem.point.size else _by_columns
        self.residuals, inverse_norms, matrix, self.basis = factor(problem, self.cutoff)
        self.inverse_norms = Vector([inverse_norms])
        self.is_inequality = Vector([np.repeat(problem.is_inequality, [part.size for part in types.parts])])
        self.finite = all_finite((self.residuals, inverse_norms, matrix))
        self.matrix = jnp.where(self.finite, matrix, 0)
        self.origin = Vector([jnp.zeros_like(matrix[0])])
        self.whole = _svd(self.matrix)

    def rows(self, residuals: Vector) -> Vector:
        return Vector([_flat(residuals)])

    def split(self, rows: Vector) -> Vector:
        ends = list(itertools.accumulate(part.size for part in self.residuals.parts))
        return each(
            lambda flat, like: flat.reshape(like.shape), Vector(jnp.split(rows.parts[0], ends[:-1])), self.residuals
        )

    def coordinates(self, step: Vector) -> Vector:
        return Vector([self.basis.of_each(step.dot)])

    def step(self, coordinates: Vector) -> Vector:
        return self.basis.combine(coordinates.parts[0])

    def apply(self, coordinates: Vector) -> Vector:
        return Vector([self.matrix @ coordinates.parts[0]])

    def transpose(self, rows: Vector) -> Vector:
        return Vector([rows.parts[0] @ self.matrix])

    def bound(self, seminorm: Callable[[Vector], Array], coordinates: Vector) -> Array:
        return abs(coordinates.parts[0]) @ self.basis.of_each(seminorm)  # Spares a copy of the parameters.

    def solve(
        self,
        working: Vector | None,
        target: Vector | None,
        offset: Vector,
        damping: Array | float,
        guess: Vector | None = None,
    ) -> Solution:
        rows = True if working is None else working.parts[0]
        u, s, vt = self.whole if working is None else _svd(jnp.where(rows[:, None], self.matrix, 0))  # type: ignore[index]
        kept = s > self.cutoff * s[0]
        u, s = jnp.where(kept[None], u, 0), jnp.where(kept, s, 0)
        shift = jnp.where(rows, offset.parts[0], 0)
        # Going through Jz would lose the small angle between two nearly parallel rows.
        excess = shift @ u if target is None else shift @ u + s * (vt @ target.parts[0])
        weights = ratio(excess, jnp.where(kept, s**2 + damping, 0))
        conflict = shift - u @ (shift @ u)  # What no step can remove.
        conflict = jnp.where(abs(conflict) > self.cutoff * jnp.linalg.norm(shift), conflict, 0)
        multipliers = u @ weights + conflict / jnp.maximum(damping, self.cutoff**2)
        residual = damping * (u @ weights) + conflict
        return Solution(Vector([-(s * weights) @ vt]), Vector([multipliers]), Vector([residual]), jnp.array(True))


def _svd(matrix: Array) -> tuple[Array, Array, Array]:
    if matrix.shape == (1, 1):  # The commonest case, which is not worth a call to LAPACK.
        return jnp.sign(matrix), abs(matrix[0]), jnp.ones_like(matrix)
    u, s, vt = jnp.linalg.svd(matrix, full_matrices=False)
    return u, s, vt


def _flat(vector: Vector) -> Array:
    return jnp.concatenate([_replicas.unsharded(part).ravel() for part in vector.parts])


class Stacked(NamedTuple):
    """An orthonormal basis, with its rows along the first axis of each part."""

    rows: Vector

    def of_each(self, total: Callable[[Vector], Array]) -> Array:
        # On a CPU, XLA adds up a whole array to full precision, but errs by up to 1e-4 on a long row of a batch.
        # Short rows stay batched: outside jit the map is a Python loop, and Gram-Schmidt runs it twice for every row.
        is_long = self.rows.size > 512 * len(self.rows.parts[0])
        return lax.map(total, self.rows) if is_long else jax.vmap(total)(self.rows)

    def combine(self, weights: Array) -> Vector:
        return each(lambda part: part.sum(0), jax.vmap(Vector.__mul__)(self.rows, weights))


class Single(NamedTuple):
    """A basis of the one row `scale`·`row`. Stacking or scaling it would each cost XLA a copy of the parameters."""

    row: Vector
    scale: Array

    def of_each(self, total: Callable[[Vector], Array]) -> Array:
        return (total(self.row) * self.scale)[None]

    def combine(self, weights: Array) -> Vector:
        return self.row * (weights[0] * self.scale)


def _scaled(row: Vector) -> tuple[Single, Array]:
    """A row at unit length, and the inverse of its length, without overflow or underflow."""
    inverse_peak = ratio(1, abs(row).max())
    inverse_length = ratio(1, (row * inverse_peak).norm())
    return Single(row * inverse_peak, inverse_length), inverse_peak * inverse_length


def _unit(row: Vector) -> tuple[Vector, Array]:
    unit, inverse_norm = _scaled(row)
    return unit.row * unit.scale, inverse_norm


def _one_row(problem: Problem, cutoff: float) -> tuple[Vector, Array, Array, Single]:
    residuals, pull = jax.vjp(problem.evaluate, problem.point)
    row = _replicas.mean(pull(each(jnp.ones_like, residuals))[0], problem.axis_name)
    basis, inverse_norm = _scaled(row * problem.ready)
    return residuals, inverse_norm[None], jnp.sign(inverse_norm)[None, None], basis


def _by_rows(problem: Problem, cutoff: float) -> tuple[Vector, Array, Array, Stacked]:
    """For fewer constraints than parameters: reverse mode, then Gram-Schmidt applied twice to each row."""

    def flat_residuals(point: Vector) -> tuple[Array, Vector]:
        residuals = problem.evaluate(point)
        return _flat(residuals), residuals

    jacobian, residuals = jax.jacrev(flat_residuals, has_aux=True)(problem.point)
    normals, inverse_norms = jax.vmap(_unit)(_replicas.mean(jacobian, problem.axis_name))
    count = len(inverse_norms)

    def orthonormalize(i: Array, factors: tuple[Array, Vector]) -> tuple[Array, Vector]:
        matrix, basis = factors
        rest, entries = each(lambda part: part[i], basis), matrix[i]
        for _ in range(2):
            overlaps = jnp.where(jnp.arange(count) < i, Stacked(basis).of_each(rest.dot), 0)
            rest, entries = rest - Stacked(basis).combine(overlaps), entries + overlaps
        length = jnp.where(rest.norm() < cutoff, 0, rest.norm())
        basis = each(lambda part, row: lax.dynamic_update_index_in_dim(part, row, i, 0), basis, rest * ratio(1, length))
        return matrix.at[i].set(entries.at[i].set(length)), basis

    matrix = jnp.zeros((count, count), inverse_norms.dtype).at[0, 0].set(jnp.sign(inverse_norms[0]))
    matrix, basis = lax.fori_loop(1, count, orthonormalize, (matrix, normals))
    return residuals, inverse_norms, matrix, Stacked(basis)


def _by_columns(problem: Problem, cutoff: float) -> tuple[Vector, Array, Array, Stacked]:
    """For more constraints than parameters: one column at a time, with the parameters' own axes as the basis."""
    point = problem.point
    ends = list(itertools.accumulate(part.size for part in point.parts))
    blocks = Vector(jnp.split(jnp.eye(point.size, dtype=point.dtype), ends[:-1], axis=1))
    basis = each(lambda block, part: block.reshape(-1, *part.shape) + jnp.zeros_like(part)[None], blocks, point)
    residuals, push, _ = problem.products()
    jacobian = jax.vmap(lambda axis: _flat(push(axis)), out_axes=1)(basis)
    normals, inverse_norms = jax.vmap(_unit)(Vector([jacobian]))
    return residuals, inverse_norms, normals.parts[0], Stacked(basis)


PROBES = 16


class MatrixFree:
    """A `Linearization` that solves (JJᵀ + damping)y = b by iteration, in a few copies of the parameters."""

    exact = False

    def __init__(self, problem: Problem, max_iterations: int, to_rounding: bool) -> None:
        self.max_iterations, self.point, self.to_rounding = max_iterations, problem.point, to_rounding
        self.precision = 4 * solve_tolerance(problem.point)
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
