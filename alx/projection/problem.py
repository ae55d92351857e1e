"""The user's parameters and constraint functions, as one function from a vector to a vector."""

import dataclasses
import itertools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from alx import _replicas
from alx._arrays import PyTree, name_of
from alx._replicas import AxisName
from alx._wrappers import check_functions
from alx.projection.linear_algebra import Operator, Vector, each, noise, where

ConstraintFn = Callable[..., PyTree]
Constraints = dict[str, ConstraintFn]  # Under the keys "equality" and "inequality". One may be missing.
Mask = PyTree | Callable[[PyTree], PyTree] | None  # As in `optax.masked`.


@dataclasses.dataclass(frozen=True)
class Problem:
    """The constraints, as a function of just those leaves that they read and that may move.

    Attributes:
        point: Those leaves, in float32 or wider.
        evaluate: The residuals at a point, equalities first, averaged over replicas.
        is_inequality: For each residual. One bool may stand for a whole array.
        names: For each array that the constraints return, the keys that lead to it.
        bounds: For each of those arrays, "== 0" or "<= 0".
        sizes: For each of those arrays, its number of residuals.
        positions: Where the parts of `point` are among the leaves of the parameters.
        storage: The dtypes in which the parts of `point` are kept between steps.
    """

    point: Vector
    evaluate: Operator
    is_inequality: Vector
    names: list[str]
    bounds: list[str]
    sizes: list[int]
    positions: list[int]
    storage: list[np.dtype]
    axis_name: AxisName

    @property
    def has_inequalities(self) -> bool:
        return "<= 0" in self.bounds

    def take(self, tree: PyTree) -> Vector:
        leaves = jax.tree.leaves(tree)
        return Vector([jnp.asarray(leaves[i], self.point.dtype) for i in self.positions])

    def put(self, tree: PyTree, vector: Vector) -> PyTree:
        leaves, structure = jax.tree.flatten(tree)
        for i, part in zip(self.positions, vector.parts, strict=True):
            leaves[i] = part.astype(_float_type(leaves[i]))
        return jax.tree.unflatten(structure, leaves)

    def joined(self) -> "Problem":
        """The same problem with its residuals in one flat array, as a dense Jacobian needs them."""

        def evaluate(point: Vector) -> Vector:
            return Vector([jnp.concatenate([_replicas.unsharded(part).ravel() for part in self.evaluate(point).parts])])

        flags = Vector([np.repeat(self.is_inequality.parts, self.sizes)])
        return dataclasses.replace(self, evaluate=evaluate, is_inequality=flags)

    def maxima(self, rows: Vector) -> Array:
        """The greatest of `rows` in each array that the constraints return."""
        is_joined = len(rows.parts) < len(self.sizes)
        arrays = jnp.split(rows.parts[0], np.cumsum(self.sizes[:-1])) if is_joined else rows.parts
        return jnp.stack([array.max() for array in arrays])

    def products(self) -> tuple[Vector, Operator, Operator]:
        """The residuals, the JVP and the VJP. Both come from reverse mode, which is all that `custom_vjp` has."""
        residuals, own_vjp = jax.vjp(self.evaluate, self.point)

        def vjp(rows: Vector) -> Vector:
            return _replicas.mean(own_vjp(rows)[0], self.axis_name)

        _, transpose = jax.vjp(vjp, residuals.zeros())
        return residuals, lambda step: transpose(step)[0], vjp

    def differentiable(self) -> "Problem":
        """The same problem, moved by a few roundings wherever the gradient is not finite, as for a norm at 0.

        In reverse mode 0·∞ is NaN, so one slack inequality with no gradient would spoil every row.
        """
        if not self.has_inequalities:
            return self
        residuals, _, vjp = self.products()
        finite = each(jnp.isfinite, vjp(residuals.zeros()))
        size = abs(self.point).max()
        inwards = where(self.point > 0, -1.0, 1.0) * (2 * self.point.eps * jnp.where(size > 0, size, 1))
        nudge = (noise(self.point) + 2) * inwards
        return dataclasses.replace(self, point=where(finite, self.point, self.point + nudge))

    def is_affine(self) -> bool:
        """Whether the Jacobian is computed without the point, which is when `vmap` over points leaves it unbatched."""

        def gradient(point: Vector) -> Vector:
            residuals, vjp = jax.vjp(self.evaluate, point)
            return vjp(residuals.zeros())[0]

        try:
            jax.eval_shape(jax.vmap(gradient, out_axes=None), each(lambda part: part[None], self.point))
        except ValueError:
            return False
        return True

    def moved(self, step: Vector) -> Vector:
        """Where `step` leads, once the parameters are stored in their own dtypes. XLA may drop a plain cast."""
        pairs = zip((self.point + step).parts, map(jnp.finfo, self.storage), strict=True)
        return Vector([jax.lax.reduce_precision(part, info.nexp, info.nmant) for part, info in pairs])

    def rounding(self, point: Vector, direction: Vector) -> Array:
        """How far along `direction` arithmetic and storage may move `point`, times the direction's length."""
        errors = [1.5 * point.eps + 0.6 * float(jnp.finfo(dtype).eps) for dtype in self.storage]
        return (each(jnp.sum, abs(direction * point)) * Vector(errors)).sum()

    def resolution(self) -> Array:
        """How far from a boundary a point that was put on it may seem, through arithmetic and storage."""
        coarsest = max(float(jnp.finfo(dtype).eps) for dtype in self.storage)
        return 4 * self.point.eps * self.point.norm() + coarsest * abs(self.point).max()


def _float_type(leaf: ArrayLike) -> np.dtype:
    dtype = jnp.result_type(leaf)
    return dtype if jnp.issubdtype(dtype, jnp.floating) else jnp.result_type(float)


def movable_of_kind(mask: Mask, params: PyTree, kind: type) -> list[bool]:
    """For each leaf, whether `mask` lets it move and its dtype is of this kind."""
    if callable(mask) and not _is_tree_of_bools(mask):  # A tree may be callable too, as an Equinox module is.
        mask = mask(params)
    if not _is_tree_of_bools(mask):
        raise TypeError(f"mask must hold one Python bool per leaf or subtree, as in optax.masked, but got {mask!r}.")
    try:
        flags = jax.tree.leaves(jax.tree.broadcast(True if mask is None else mask, params))
    except ValueError as error:
        raise ValueError(f"mask must be a prefix of params, {jax.tree.structure(params)}, but is {mask!r}.") from error
    dtypes = map(jnp.result_type, jax.tree.leaves(params))
    return [bool(flag) and jnp.issubdtype(dtype, kind) for flag, dtype in zip(flags, dtypes, strict=True)]


def _is_tree_of_bools(tree: PyTree) -> bool:
    return all(isinstance(leaf, bool | np.bool_) for leaf in jax.tree.leaves(tree))


def freeze(tree: PyTree, movable: list[bool]) -> PyTree:
    """The leaves as floats, with zeros for those that may not move."""
    pairs = zip(jax.tree.leaves(tree), movable, strict=True)
    leaves = [(jnp.asarray if is_free else jnp.zeros_like)(leaf, _float_type(leaf)) for leaf, is_free in pairs]
    return jax.tree.unflatten(jax.tree.structure(tree), leaves)


def given_constraints(**functions: ConstraintFn | None) -> Constraints:
    given = {kind: function for kind, function in functions.items() if function is not None}
    if not given:
        raise ValueError("equality and inequality are both None. Give at least one of them.")
    check_functions(**given)
    return given


def problem_at(
    params: PyTree, movable: list[bool], constraints: Constraints, args: tuple[PyTree, ...], axis_name: AxisName
) -> Problem:
    leaves, structure = jax.tree.flatten(params)
    free = [i for i, flag in enumerate(movable) if flag and jnp.size(leaves[i])]
    if any(jnp.iscomplexobj(leaves[i]) for i in free):
        raise TypeError("params holds a complex array. Store its real and imaginary parts, or mask it out.")
    dtype = jnp.float64 if any(_float_type(leaves[i]) == jnp.float64 for i in free) else jnp.float32
    wide = [jnp.asarray(x, dtype) if i in free or _float_type(x).itemsize < 4 else x for i, x in enumerate(leaves)]

    def residuals(positions: list[int], point: Vector) -> dict[str, PyTree]:
        given = dict(zip(positions, point.parts, strict=True))
        tree = jax.tree.unflatten(structure, [given.get(i, leaf) for i, leaf in enumerate(wide)])
        return {kind: _checked(kind, function(tree, *args), dtype) for kind, function in constraints.items()}

    # Leaving out the leaves that the constraints do not read makes the rest of a large model cost nothing.
    traced, types = jax.make_jaxpr(lambda x: residuals(free, x), return_shape=True)(Vector([wide[i] for i in free]))
    read = {id(v) for equation in traced.eqns for v in equation.invars} | set(map(id, traced.jaxpr.outvars))
    positions = [i for i, variable in zip(free, traced.jaxpr.invars, strict=True) if id(variable) in read]
    arrays = [(path, array) for path, array in jax.tree.leaves_with_path(types) if array.size]
    if not positions or not arrays:
        raise ValueError(
            "The constraint must return at least one number that depends on a parameter that may move. "
            "Check that it reads its first argument, and that mask leaves those parameters free."
        )
    is_inequality = [path[0].key == "inequality" for path, _ in arrays]

    def evaluate(point: Vector) -> Vector:
        parts = [array for array in jax.tree.leaves(residuals(positions, point)) if array.size]
        return _replicas.mean(Vector(parts), axis_name)

    return Problem(
        point=Vector([wide[i] for i in positions]),
        evaluate=evaluate,
        is_inequality=Vector(is_inequality),
        names=[_name(path[1:]) for path, _ in arrays],
        bounds=["<= 0" if flag else "== 0" for flag in is_inequality],
        sizes=[array.size for _, array in arrays],
        positions=positions,
        storage=[_float_type(leaves[i]) for i in positions],
        axis_name=axis_name,
    )


def _checked(name: str, residuals: PyTree, dtype: DTypeLike) -> PyTree:
    for part in jax.tree.leaves(residuals):
        if not jnp.issubdtype(jnp.result_type(part), jnp.floating):
            raise TypeError(
                f"{name} must return real floating-point residuals, but returned {jnp.result_type(part)}. "
                "Return a difference such as x - 1, not a comparison."
            )
    return jax.tree.map(lambda part: jnp.asarray(part, dtype), residuals)


def _name(path: jax.tree_util.KeyPath) -> str:
    """The path from its first key on. Places in a tuple or a list alone make no name."""
    return name_of(list(itertools.dropwhile(lambda key: isinstance(key, jax.tree_util.SequenceKey), path)))
