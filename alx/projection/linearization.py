"""The constraints' Jacobian at a point, dense or matrix-free, and least-squares solves with it."""

import copy
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from alx import _replicas
from alx._arrays import all_finite, ratio
from alx.projection import linear_algebra
from alx.projection.linear_algebra import MAX_ITERATIONS, Iterate, Scalar, Vector, each, noise, where
from alx.projection.problem import Problem

FAR = 1e15  # A distance that stands for any greater one, and whose square is finite.
PROBES = 16  # The random products from which the lengths of a matrix-free Jacobian's rows are estimated.
DRIFT = 1e-4  # The share of its length by which a step may end further out than it began.
ARITHMETIC = 64  # The units of rounding that evaluating a constraint may lose.


class Solution(NamedTuple):
    """The δ that minimises damping·‖δ‖² + ‖J(target + δ) + offset‖² over the rows that bind.

    With no damping it is the shortest δ among those that leave the least residual.
    """

    change: Vector
    multipliers: Vector  # A negative one marks a row that pulls the wrong way for an inequality.
    residual: Vector  # On the rows that bind.
    converged: Array


class Linearization:
    """The Jacobian J at a point, with its rows scaled to about unit length.

    This class is matrix-free: it solves with JJᵀ by iteration, in a few copies of the parameters. `Dense` factors J.
    """

    polishes = False  # Whether `nearest` ends with a direct solve, which loses less between nearly parallel rows.

    def __init__(self, problem: Problem, max_iterations: int) -> None:
        self.problem, self.max_iterations = problem, max_iterations
        self.precision = 4 * problem.point.eps**0.7  # The relative error of a solve: 6e-5 in float32.
        self.residuals, self.unscaled_jvp, self.unscaled_vjp = problem.products()
        self.inverse_norms = self._scale_rows()  # One for each row; 0 for a row with no normal.
        self.finite = all_finite((self.residuals, self.inverse_norms))

    def _scale_rows(self) -> Vector:
        """1/‖row‖. It is exact and cheap when rows are orthogonal or repeat each other, and otherwise estimated.

        For such rows, scaling by the row sums of JJᵀ makes it a projector, and a solve takes one iteration.
        """
        guess = each(lax.rsqrt, self.unscaled_jvp(self.unscaled_vjp(each(jnp.ones_like, self.residuals))))
        sums = self.unscaled_jvp(self.unscaled_vjp(guess)) * guess
        return lax.cond((~(abs(sums - 1) < 0.05)).any(), self._probe, lambda: guess)

    def _probe(self) -> Vector:
        """1/‖row‖ from E(row·z)² = ‖row‖², for z of random signs."""

        def add(seed: Array, norms: Vector) -> Vector:
            z = noise(self.problem.point, seed)  # With exactly ±1, a row such as (1, −1) could cancel in every probe.
            return each(jnp.hypot, norms, self.unscaled_jvp(each(jnp.sign, z) * 0.95 + z * 0.1))

        norms = lax.fori_loop(0, PROBES, add, self.residuals.zeros())
        return each(lambda norm: jnp.where(jnp.isfinite(norm), ratio(PROBES**0.5, norm), jnp.nan), norms)

    def jvp(self, step: Vector) -> Vector:
        return self.unscaled_jvp(step) * self.inverse_norms

    def vjp(self, rows: Vector) -> Vector:
        return self.unscaled_vjp(rows * self.inverse_norms)

    def solve(self, target: Vector | None, offset: Vector, damping: Scalar = 0.0) -> Solution:
        """Take every row that has a normal as an equality. None means zero for `target`."""
        excess = self._excess(target, offset)
        size = abs(excess).max()
        b = excess * ratio(1, size)
        gram = lambda y: self.gram(y) + y * damping  # noqa: E731
        found = linear_algebra.conjugate_residuals(gram, b, self.precision / 4, b.eps, self.max_iterations)
        y = found.solution * size
        return Solution(-self.vjp(y), y, y * damping + found.residual * size, found.converged | found.singular)

    def gram(self, rows: Vector) -> Vector:
        """The product with JJᵀ."""
        return self.jvp(self.vjp(rows))

    def restricted(self, binding: Vector) -> Self:
        """For solves with the `binding` rows alone: the others count as having no normal."""
        other = copy.copy(self)
        other.inverse_norms = where(binding, self.inverse_norms, 0)
        return other

    def nearest(
        self,
        target: Vector | None,
        offset: Vector,
        damping: Scalar = 0.0,
        held: Vector | bool = False,
        guess: Vector | None = None,
        floor: Scalar = 0.0,
    ) -> tuple[Solution, Vector]:
        """Move `target` the least way to J·step + offset = 0, or ≤ 0 on inequalities not `held`; also which rows bind.

        This is non-negative least squares in the multipliers. The search starts from `guess`, and may leave a violation
        as long as `floor`. If the rows contradict each other it leaves about the least violation.
        """
        bounded = where(held, offset.zeros() > 0, self.problem.is_inequality)
        if not self.problem.has_inequalities:
            return self.solve(target, offset, damping), ~bounded
        excess = self._excess(target, offset)
        guess = offset.zeros() if guess is None else where(~bounded | (guess > 0), guess, 0)
        change, found = self._dual(excess, bounded, guess, damping, floor)
        binding = ~bounded | (found.solution > 0)
        if self.polishes:
            polished = self.restricted(binding).solve(target, offset, damping)
            return polished._replace(multipliers=found.solution, converged=found.converged), binding
        residual = where(binding & (found.singular | (damping > 0)), excess + self.jvp(change), 0)
        return Solution(change, found.solution, residual, found.converged), binding

    def _excess(self, target: Vector | None, offset: Vector) -> Vector:
        """J·target + offset, with 0 for a row that has no normal, since no step can help it."""
        return where(self.inverse_norms > 0, offset if target is None else self.jvp(target) + offset, 0)

    def _dual(self, b: Vector, bounded: Vector, guess: Vector, shift: Scalar, floor: Scalar) -> tuple[Vector, Iterate]:
        """The change, and the search for the multipliers."""
        found = linear_algebra.bounded_conjugate_gradients(
            self.gram, b, bounded, guess, shift, floor, self.max_iterations
        )
        return -self.vjp(found.solution), found

    def violated(self, rows: Vector, held: Vector | bool = False) -> Vector:
        """The rows' values, with 0 for an inequality that holds, unless it is `held` as an equality."""
        return where((rows < 0) & where(held, False, self.problem.is_inequality), 0, rows)

    def distances(self, residuals: Vector) -> Vector:
        """Each residual over the length of its normal: about how far that boundary is."""
        return each(jnp.clip, residuals * self.inverse_norms, -FAR, FAR)

    def slack(self) -> Vector:
        """How far inside each inequality the point is; 0 for a broken one and for an equality."""
        distance = self.distances(self.residuals)
        return where((distance < 0) & self.problem.is_inequality, -distance, 0)

    def unmet(self, residuals: Vector, rounding: Array, point: Vector, step: Vector | float = 0.0) -> Array:
        """For each array that the constraints return, whether its worst row is further out than errors explain.

        The errors are `rounding`, the constraints' own arithmetic at `point`, and the drift of `step`. The last two are
        taken along the row's normal, so only the parameters that a row reads excuse it. With no normal, nothing does.
        """
        rows = self.violated(self.distances(residuals))

        def exceeds_errors(distance: Array) -> Array:
            normal = self.vjp(where(each(jnp.equal, abs(rows), distance), each(jnp.sign, rows), 0))
            errors = ARITHMETIC * point.eps * abs(normal * point).sum() + DRIFT * abs(normal * step).sum()
            return distance > rounding + ratio(errors, normal.norm())

        def is_out(distance: Array) -> Array:
            return lax.cond(distance > rounding, exceeds_errors, lambda distance: distance > rounding, distance)

        stranded = (abs(self.violated(residuals)) > 0) & ~(self.inverse_norms > 0)
        return lax.map(is_out, self.problem.maxima(abs(rows))) | self.problem.maxima(stranded)


def is_dense(problem: Problem) -> bool:
    """Whether the Jacobian is cheap to factor at every point."""
    rows, columns = sum(problem.sizes), problem.point.size
    rank = min(rows, columns)
    return rows == 1 or (rows <= 8 and rows * columns <= 2**28) or (rank <= 64 and rows * columns * rank <= 2**26)


def linearize(problem: Problem, max_iterations: int = MAX_ITERATIONS, affine: bool = False) -> Linearization:
    """The Jacobian in the form that suits its size. A problem that `is_dense` or is `affine` must be `joined`."""
    rows, columns = sum(problem.sizes), problem.point.size
    if affine and rows > 8 and rows * columns * min(rows, columns) <= 2**26:
        return Affine(problem, max_iterations)
    if is_dense(problem):
        return Dense(problem, max_iterations)
    if rows > max(2**26, 4 * columns):
        gibibytes = 16 * rows * problem.point.dtype.itemsize / 2**30
        raise ValueError(
            f"{rows:,} constraints on {columns:,} parameters are too many to project onto: the solve would "
            f"take about {gibibytes:,.0f} GiB. Return fewer residuals, or hold them with multipliers."
        )
    return Linearization(problem, max_iterations)


class Dense(Linearization):
    """J = matrix · basis, where the basis has orthonormal rows, so that a solve is one SVD of the small matrix.

    The basis has a row for each constraint or for each parameter, whichever are fewer. Its rows lie along the first
    axis of each part, and keep the parameters' sharding.
    """

    polishes = True

    def _scale_rows(self) -> Vector:
        """1/‖row‖. It also factors J."""
        self.precision = 32 * self.residuals.eps  # Unit rows closer than this are one row.
        if self.residuals.size < self.problem.point.size:
            normals, inverse_norms = jax.vmap(_unit)(jax.vmap(self.unscaled_vjp)(_identity(self.residuals)))
            matrix, self.basis = _gram_schmidt(normals, self.precision)
        else:
            self.basis = _identity(self.problem.point)
            normals, inverse_norms = jax.vmap(_unit)(jax.vmap(self.unscaled_jvp, out_axes=1)(self.basis))
            (matrix,) = normals.parts
        self.matrix = jnp.where(all_finite(matrix), matrix, 0)
        self.svd = jnp.linalg.svd(self.matrix, full_matrices=False)
        return Vector([inverse_norms])

    def jvp(self, step: Vector) -> Vector:
        return Vector([_products(self.basis, step) @ self.matrix.T])

    def vjp(self, rows: Vector) -> Vector:
        return _combination(self.basis, rows.parts[0] @ self.matrix)

    def gram(self, rows: Vector) -> Vector:
        return Vector([rows.parts[0] @ self.matrix @ self.matrix.T])

    def solve(self, target: Vector | None, offset: Vector, damping: Scalar = 0.0) -> Solution:
        u, s, vt = self.svd
        kept = s > self.precision * s[0]
        u, s = jnp.where(kept[None], u, 0), jnp.where(kept, s, 0)
        shift = self._excess(None, offset).parts[0]
        # Going through J·target would lose the small angle between two nearly parallel rows.
        excess = shift @ u if target is None else shift @ u + s * (vt @ _products(self.basis, target))
        weights = ratio(excess, jnp.where(kept, s**2 + damping, 0))
        change, multipliers = _combination(self.basis, -(s * weights) @ vt), u @ weights
        residual = damping * multipliers + (shift - u @ (shift @ u))  # The second term is what no step can remove.
        return Solution(change, Vector([multipliers]), Vector([residual]), jnp.array(True))

    def restricted(self, binding: Vector) -> Self:
        other = super().restricted(binding)
        if self.problem.has_inequalities:
            other.svd = jnp.linalg.svd(jnp.where(binding.parts[0][:, None], self.matrix, 0), full_matrices=False)
        return other


class Affine(Dense):
    """A Jacobian that is the same at every point, so that `vmap` factors it once for a whole batch.

    The equalities are eliminated exactly. What remains is a small, better conditioned problem in the multipliers of
    the inequalities, whose iterations are matrix products that the batch shares.
    """

    polishes = False

    def _dual(self, b: Vector, bounded: Vector, guess: Vector, shift: Scalar, floor: Scalar) -> tuple[Vector, Iterate]:
        count = int(np.sum(~self.problem.is_inequality.parts[0]))
        inverse = jnp.linalg.pinv(self.matrix[:count], rtol=self.precision)
        overlap = self.matrix[count:] @ inverse
        reduced = self.matrix[count:] - overlap @ self.matrix[:count]  # The inequalities, along the equalities.
        root = jnp.linalg.qr(reduced.T, mode="r")
        gram = lambda y: Vector([y.parts[0] @ root.T @ root])  # noqa: E731
        of_equalities = b.parts[0][:count]
        b, bounded, guess = (Vector([rows.parts[0][count:]]) for rows in (b, bounded, guess))
        # An inequality that lies in the span of the equalities is decided by them.
        b = where(jnp.linalg.norm(reduced, axis=1) > self.precision, b - overlap @ of_equalities, 0)
        found = linear_algebra.bounded_conjugate_gradients(gram, b, bounded, guess, shift, floor, self.max_iterations)
        y, onto_equalities = found.solution.parts[0], inverse @ of_equalities
        multipliers = Vector([jnp.concatenate([onto_equalities @ inverse - y @ overlap, y])])
        return _combination(self.basis, -onto_equalities - y @ reduced), found._replace(solution=multipliers)


def _gram_schmidt(normals: Vector, precision: float) -> tuple[Array, Vector]:
    """A triangular matrix and a basis whose product is the unit `normals`. Each row is orthogonalised twice."""
    count = len(normals.parts[0])

    def orthonormalize(i: Array, factors: tuple[Array, Vector]) -> tuple[Array, Vector]:
        matrix, basis = factors
        rest, entries = each(lambda part: part[i], basis), matrix[i]
        for _ in range(2):
            overlaps = jnp.where(jnp.arange(count) < i, _products(basis, rest), 0)
            rest, entries = rest - _combination(basis, overlaps), entries + overlaps
        length = jnp.where(rest.norm() < precision, 0, rest.norm())
        basis = each(lax.dynamic_update_index_in_dim, basis, rest * ratio(1, length), i, 0)
        return matrix.at[i].set(entries.at[i].set(length)), basis

    first = jnp.sign(abs(each(lambda part: part[0], normals)).max())  # The first row's length: 1, or 0 with no normal.
    return lax.fori_loop(
        1, count, orthonormalize, (jnp.zeros((count, count), first.dtype).at[0, 0].set(first), normals)
    )


def _identity(like: Vector) -> Vector:
    """The unit vectors, stacked along a first axis. Adding zeros gives each part the sharding that it has in `like`."""
    columns = jnp.split(jnp.eye(like.size, dtype=like.dtype), np.cumsum([part.size for part in like.parts])[:-1], 1)
    return each(lambda units, part: units.reshape(-1, *part.shape) + jnp.zeros_like(part)[None], Vector(columns), like)


def _products(rows: Vector, vector: Vector) -> Array:
    # On a CPU a matrix product errs by up to 1e-4 over a long row, and under explicit sharding it is refused.
    if vector.size > 4096 or any(map(_replicas.sharding_of, rows.parts + vector.parts)):
        return lax.map(vector.dot, rows)
    return jnp.stack(each(lambda part, x: jnp.tensordot(part, x, x.ndim), rows, vector).parts).sum(0)


def _combination(rows: Vector, weights: Array) -> Vector:
    return each(lambda part: jnp.tensordot(weights, part, 1), rows)


def _unit(row: Vector) -> tuple[Vector, Array]:
    """A row over its length, and the inverse of that length. It is scaled first, so that its squares are finite."""
    inverse_peak = ratio(1, abs(row).max())
    inverse_length = ratio(1, (row * inverse_peak).norm())
    return row * inverse_peak * inverse_length, inverse_peak * inverse_length
