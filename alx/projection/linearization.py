"""The constraints' Jacobian at a point, dense or matrix-free, and least-squares solves with it."""

import abc
import copy
import itertools
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from alx import _replicas
from alx._numerics import ratio
from alx._trees import all_finite
from alx.projection.linear_algebra import (
    MAX_ITERATIONS,
    Iterate,
    Scalar,
    Vector,
    bounded_conjugate_gradients,
    conjugate_residuals,
    each,
    where,
)
from alx.projection.problem import Problem

FAR = 1e15  # A distance that stands for any greater one, and whose square is finite.
PROBES = 16  # The random products from which the lengths of a matrix-free Jacobian's rows are estimated.


class Solution(NamedTuple):
    """The δ that minimises damping·‖δ‖² + ‖J(target + δ) + offset‖² over the rows that bind.

    With no damping it is the shortest δ among those that leave the least residual.
    """

    change: Vector
    multipliers: Vector  # A negative one marks a row that pulls the wrong way for an inequality.
    residual: Vector  # On the working rows.
    converged: Array


class Linearization(abc.ABC):
    """The Jacobian J at a point, with its rows scaled to about unit length.

    Steps are given in coordinates: those of any orthonormal basis of a space that holds the rows. Unless a subclass
    says otherwise, coordinates have the layout of the point, and rows have that of the residuals.
    """

    residuals: Vector  # At the point, as the user's functions returned them.
    inverse_norms: Vector  # One for each row; 0 for a row with no normal.
    is_inequality: Vector
    origin: Vector  # The coordinates of no step.
    finite: Array
    precision: float  # The relative error of a solve.
    max_iterations: int
    polishes = False  # Whether `nearest` ends with a direct solve, which loses less between nearly parallel rows.

    def rows(self, residuals: Vector) -> Vector:
        """Residuals in the layout of the rows."""
        return residuals

    def split(self, rows: Vector) -> Vector:
        """Rows in the layout of the residuals."""
        return rows

    def coordinates(self, step: Vector) -> Vector:
        return step

    def step(self, coordinates: Vector) -> Vector:
        return coordinates

    @abc.abstractmethod
    def apply(self, coordinates: Vector) -> Vector: ...

    @abc.abstractmethod
    def transpose(self, rows: Vector) -> Vector: ...

    @abc.abstractmethod
    def solve(self, target: Vector | None, offset: Vector, damping: Scalar) -> Solution:
        """Take every row that has a normal as an equality. None means zero for `target`."""

    def restricted(self, working: Vector | None) -> Self:
        """For solves with the `working` rows alone: the others count as having no normal. None means all rows."""
        other = copy.copy(self)
        other.inverse_norms = where(True if working is None else working, self.inverse_norms, 0)
        return other

    def nearest(
        self,
        target: Vector | None,
        offset: Vector,
        damping: Scalar = 0.0,
        held: Vector | None = None,
        guess: Vector | None = None,
        floor: Scalar = 0.0,
    ) -> tuple[Solution, Vector | None]:
        """Move `target` the least way to J·step + offset = 0, or ≤ 0 on inequalities not `held`; also which rows bind.

        This is non-negative least squares in the multipliers. The search starts from `guess`, and may leave a violation
        as long as `floor`. If the rows contradict each other it leaves about the least violation.
        """
        if not self.has_inequalities:
            return self.solve(target, offset, damping), None
        bounded = each(lambda flag, row: jnp.zeros_like(row, bool) | flag, self.is_inequality, offset)
        bounded = bounded if held is None else bounded & ~held
        # No step can help a row with no normal.
        excess = where(self.inverse_norms > 0, offset if target is None else self.apply(target) + offset, 0)
        guess = offset.zeros() if guess is None else where(~bounded | (guess > 0), guess, 0)
        change, found = self._dual(excess, bounded, guess, damping, floor)
        working = ~bounded | (found.solution > 0)
        if self.polishes:
            polished = self.restricted(working).solve(target, offset, damping)
            return polished._replace(multipliers=found.solution, converged=found.converged), working
        residual = where(working & (found.singular | (damping > 0)), excess + self.apply(change), 0)
        return Solution(change, found.solution, residual, found.converged), working

    def _dual(
        self, excess: Vector, bounded: Vector, guess: Vector, damping: Scalar, floor: Scalar
    ) -> tuple[Vector, Iterate]:
        """The change, and the search for the multipliers."""
        gram = lambda y: self.apply(self.transpose(y))  # noqa: E731
        found = bounded_conjugate_gradients(gram, excess, bounded, guess, damping, floor, self.max_iterations)
        return -self.transpose(found.solution), found

    @property
    def has_inequalities(self) -> bool:
        return any(np.any(part) for part in self.is_inequality.parts)

    def violated(self, rows: Vector, held: Vector | None = None) -> Vector:
        """The rows' values, with 0 for an inequality that holds, unless it is `held` as an equality."""
        inside = (rows < 0) & self.is_inequality
        return where(inside if held is None else inside & ~held, 0, rows)

    def distances(self, residuals: Vector) -> Vector:
        """Each residual over the length of its normal: about how far that boundary is."""
        return each(jnp.clip, self.rows(residuals) * self.inverse_norms, -FAR, FAR)

    def slack(self) -> Vector:
        """How far inside each inequality the point is; 0 for a broken one and for an equality."""
        distance = self.distances(self.residuals)
        return where((distance < 0) & self.is_inequality, -distance, 0)


def linearize(problem: Problem, max_iterations: int = MAX_ITERATIONS, affine: bool = False) -> Linearization:
    """Dense while factoring the Jacobian is cheap, and matrix-free after that."""
    rows, columns = problem.residual_types.size, problem.point.size
    rank = min(rows, columns)
    small = rows * columns * rank <= 2**26
    if affine and small and rows > 8:
        return Affine(problem, max_iterations)
    if rows == 1:
        return OneRow(problem, max_iterations)
    if (rows <= 8 and rows * columns <= 2**28) or (rank <= 64 and small):
        return (Wide if rows <= columns else Dense)(problem, max_iterations)
    if rows > max(2**26, 4 * columns):
        gibibytes = 16 * rows * problem.point.dtype.itemsize / 2**30
        raise ValueError(
            f"{rows:,} constraints on {columns:,} parameters are too many to project onto: the solve would "
            f"take about {gibibytes:,.0f} GiB. Return fewer residuals, or hold them with multipliers."
        )
    return MatrixFree(problem, max_iterations)


class Dense(Linearization):
    """J as a matrix, whose solves are one small SVD each. Rows and coordinates are flat arrays."""

    polishes = True

    def __init__(self, problem: Problem, max_iterations: int) -> None:
        self.point, self.max_iterations = problem.point, max_iterations
        self.precision = 32 * problem.point.eps  # Unit rows closer than this are one row.
        self.residuals, inverse_norms, matrix = self._factor(problem)
        self.inverse_norms = Vector([inverse_norms])
        self.is_inequality = Vector([np.repeat(problem.is_inequality, [part.size for part in self.residuals.parts])])
        self.finite = all_finite((self.residuals, inverse_norms, matrix))
        self.matrix = jnp.where(all_finite(matrix), matrix, 0)
        self.origin = Vector([jnp.zeros_like(matrix[0])])
        self.svd = _svd(self.matrix)

    def _factor(self, problem: Problem) -> tuple[Vector, Array, Array]:
        """The residuals, the inverse lengths of J's rows, and the unit rows in coordinates."""
        residuals, push, pull = problem.products()
        if residuals.size <= self.point.size:
            jacobian = jax.vmap(lambda row: _flat(pull(_unflat(row, residuals))))(_identity(residuals))
        else:
            jacobian = jax.vmap(lambda axis: _flat(push(_unflat(axis, self.point))), out_axes=1)(_identity(self.point))
        normals, inverse_norms = jax.vmap(_unit)(Vector([jacobian]))
        return residuals, inverse_norms, normals.parts[0]

    def rows(self, residuals: Vector) -> Vector:
        return Vector([_flat(residuals)])

    def split(self, rows: Vector) -> Vector:
        return _unflat(rows.parts[0], self.residuals)

    def coordinates(self, step: Vector) -> Vector:
        return Vector([_flat(step)])

    def step(self, coordinates: Vector) -> Vector:
        return _unflat(coordinates.parts[0], self.point)

    def apply(self, coordinates: Vector) -> Vector:
        return Vector([coordinates.parts[0] @ self.matrix.T])

    def transpose(self, rows: Vector) -> Vector:
        return Vector([rows.parts[0] @ self.matrix])

    def solve(self, target: Vector | None, offset: Vector, damping: Scalar) -> Solution:
        u, s, vt = self.svd
        kept = s > self.precision * s[0]
        u, s = jnp.where(kept[None], u, 0), jnp.where(kept, s, 0)
        shift = where(self.inverse_norms > 0, offset, 0).parts[0]
        # Going through Jz would lose the small angle between two nearly parallel rows.
        excess = shift @ u if target is None else shift @ u + s * (vt @ target.parts[0])
        weights = ratio(excess, jnp.where(kept, s**2 + damping, 0))
        multipliers = u @ weights
        residual = damping * multipliers + (shift - u @ (shift @ u))  # The second term is what no step can remove.
        return Solution(Vector([-(s * weights) @ vt]), Vector([multipliers]), Vector([residual]), jnp.array(True))

    def restricted(self, working: Vector | None) -> Self:
        other = super().restricted(working)
        other.svd = self.svd if working is None else _svd(jnp.where(working.parts[0][:, None], self.matrix, 0))
        return other


class Affine(Dense):
    """A Jacobian that is the same at every point, so that `vmap` factors it once for a whole batch.

    The equalities are eliminated exactly. What remains is a small, better conditioned problem in the multipliers of
    the inequalities, whose iterations are matrix products that the batch shares.
    """

    polishes = False

    def _dual(
        self, excess: Vector, bounded: Vector, guess: Vector, damping: Scalar, floor: Scalar
    ) -> tuple[Vector, Iterate]:
        count = int(np.sum(~self.is_inequality.parts[0]))
        inverse = jnp.linalg.pinv(self.matrix[:count], rtol=self.precision)
        overlap = self.matrix[count:] @ inverse
        reduced = self.matrix[count:] - overlap @ self.matrix[:count]  # The inequalities, along the equalities.
        root = jnp.linalg.qr(reduced.T, mode="r")
        gram = lambda y: Vector([y.parts[0] @ root.T @ root])  # noqa: E731
        b, bounded, guess = (Vector([rows.parts[0][count:]]) for rows in (excess, bounded, guess))
        onto_equalities, b = inverse @ excess.parts[0][:count], b - overlap @ excess.parts[0][:count]
        b = where(jnp.linalg.norm(reduced, axis=1) > self.precision, b, 0)  # The equalities decide the other rows.
        found = bounded_conjugate_gradients(gram, b, bounded, guess, damping, floor, self.max_iterations)
        y = found.solution.parts[0]
        multipliers = Vector([jnp.concatenate([onto_equalities @ inverse - y @ overlap, y])])
        return Vector([-onto_equalities - y @ reduced]), found._replace(solution=multipliers)


class Wide(Dense):
    """For fewer constraints than parameters: J = RQ with orthonormal rows in Q, so that solves need only the small R.

    The rows of Q lie along the first axis of each part of `basis`.
    """

    def _factor(self, problem: Problem) -> tuple[Vector, Array, Array]:
        """Gram-Schmidt, applied twice to each row."""
        residuals, _, pull = problem.products()
        normals, inverse_norms = jax.vmap(lambda row: _unit(pull(_unflat(row, residuals))))(_identity(residuals))
        count = len(inverse_norms)

        def orthonormalize(i: Array, factors: tuple[Array, Vector]) -> tuple[Array, Vector]:
            matrix, basis = factors
            rest, entries = each(lambda part: part[i], basis), matrix[i]
            for _ in range(2):
                overlaps = jnp.where(jnp.arange(count) < i, _products(basis, rest), 0)
                rest, entries = rest - _combination(basis, overlaps), entries + overlaps
            length = jnp.where(rest.norm() < self.precision, 0, rest.norm())
            basis = each(
                lambda part, row: lax.dynamic_update_index_in_dim(part, row, i, 0), basis, rest * ratio(1, length)
            )
            return matrix.at[i].set(entries.at[i].set(length)), basis

        matrix = jnp.zeros((count, count), inverse_norms.dtype).at[0, 0].set(jnp.sign(inverse_norms[0]))
        matrix, self.basis = lax.fori_loop(1, count, orthonormalize, (matrix, normals))
        return residuals, inverse_norms, matrix

    def coordinates(self, step: Vector) -> Vector:
        return Vector([_products(self.basis, step)])

    def step(self, coordinates: Vector) -> Vector:
        return _combination(self.basis, coordinates.parts[0])


class OneRow(Dense):
    """The basis is the one vector `scale`·`row`. Stacking or scaling it would each cost a copy of the parameters."""

    def _factor(self, problem: Problem) -> tuple[Vector, Array, Array]:
        residuals, _, pull = problem.products()
        self.row, self.scale, inverse_norm = _scaled(pull(each(jnp.ones_like, residuals)))
        return residuals, inverse_norm[None], jnp.sign(inverse_norm)[None, None]

    def coordinates(self, step: Vector) -> Vector:
        return Vector([(step.dot(self.row) * self.scale)[None]])

    def step(self, coordinates: Vector) -> Vector:
        return self.row * (coordinates.parts[0][0] * self.scale)


def _svd(matrix: Array) -> tuple[Array, ...]:
    if matrix.shape == (1, 1):  # The commonest case, which is not worth a call to LAPACK.
        return jnp.sign(matrix), abs(matrix[0]), jnp.ones_like(matrix)
    return tuple(jnp.linalg.svd(matrix, full_matrices=False))


def _flat(vector: Vector) -> Array:
    return jnp.concatenate([_replicas.unsharded(part).ravel() for part in vector.parts])


def _unflat(flat: Array, like: Vector) -> Vector:
    """Adding zeros gives each part the sharding that it has in `like`."""
    pieces = Vector(jnp.split(flat, list(itertools.accumulate(part.size for part in like.parts))[:-1]))
    return each(lambda piece, part: piece.reshape(part.shape) + jnp.zeros_like(part, piece.dtype), pieces, like)


def _identity(like: Vector) -> Array:
    return jnp.eye(like.size, dtype=like.dtype)


def _products(rows: Vector, vector: Vector) -> Array:
    # On a CPU, XLA adds up a whole array to full precision, but errs by up to 1e-4 on a long row of a batch.
    # Short rows stay batched: outside jit the map is a Python loop, and Gram-Schmidt runs it twice for every row.
    return lax.map(vector.dot, rows) if rows.size > 512 * len(rows.parts[0]) else jax.vmap(vector.dot)(rows)


def _combination(rows: Vector, weights: Array) -> Vector:
    return each(lambda part: part.sum(0), jax.vmap(Vector.__mul__)(rows, weights))


def _scaled(row: Vector) -> tuple[Vector, Array, Array]:
    """A row over its largest element, the inverse length of that, and the row's own, without overflow or underflow."""
    inverse_peak = ratio(1, abs(row).max())
    inverse_length = ratio(1, (row * inverse_peak).norm())
    return row * inverse_peak, inverse_length, inverse_peak * inverse_length


def _unit(row: Vector) -> tuple[Vector, Array]:
    scaled, inverse_length, inverse_norm = _scaled(row)
    return scaled * inverse_length, inverse_norm


class MatrixFree(Linearization):
    """J through its products with vectors. It solves with JJᵀ by iteration, in a few copies of the parameters."""

    def __init__(self, problem: Problem, max_iterations: int) -> None:
        self.max_iterations = max_iterations
        self.precision = 4 * problem.point.eps**0.7  # 6e-5 in float32.
        self.residuals, self.push, self.pull = problem.products()
        self.inverse_norms = self._inverse_norms(problem.point)
        self.is_inequality = Vector(list(problem.is_inequality))
        self.origin = problem.point.zeros()
        self.finite = all_finite((self.residuals, self.inverse_norms))

    def apply(self, coordinates: Vector) -> Vector:
        return self.push(coordinates) * self.inverse_norms

    def transpose(self, rows: Vector) -> Vector:
        return self.pull(rows * self.inverse_norms)

    def solve(self, target: Vector | None, offset: Vector, damping: Scalar) -> Solution:
        excess = where(self.inverse_norms > 0, offset if target is None else self.apply(target) + offset, 0)
        size = abs(excess).max()
        b = excess * ratio(1, size)
        gram = lambda y: self.apply(self.transpose(y)) + y * damping  # noqa: E731
        found = conjugate_residuals(gram, b, self.precision / 4 * b.norm(), self.max_iterations)
        y = found.solution * size
        return Solution(-self.transpose(y), y, y * damping + found.residual * size, found.converged)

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
