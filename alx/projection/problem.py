"""The user's parameters and constraint functions, as one function from a vector to a vector."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from alx import _replicas
from alx._replicas import AxisName
from alx._trees import PyTree, is_inexact
from alx._wrappers import call
from alx.projection.vectors import Vector, each

ConstraintFn = Callable[..., PyTree]


@dataclass(frozen=True)
class Problem:
    """The constraints, as a function of just those leaves that they read and that may move.

    Attributes:
        point: Those leaves, in float32 or wider.
        evaluate: The residuals at a point, equalities first, averaged over replicas.
        residual_types: The shape of each part of the residuals.
        is_inequality: For each part of the residuals.
        positions: Where the parts of `point` are among the leaves of the parameters.
        storage: The dtypes in which the parts of `point` are kept between steps.
    """

    point: Vector
    evaluate: Callable[[Vector], Vector]
    residual_types: Vector
    is_inequality: list[bool]
    positions: list[int]
    storage: list[Any]
    axis_name: AxisName

    def take(self, tree: PyTree) -> Vector:
        leaves = jax.tree.leaves(tree)
        return Vector([jnp.asarray(leaves[i], self.point.dtype) for i in self.positions])

    def put(self, tree: PyTree, vector: Vector) -> PyTree:
        leaves, structure = jax.tree.flatten(tree)
        for i, part in zip(self.positions, vector.parts, strict=True):
            leaves[i] = part.astype(_float_type(leaves[i]))
        return jax.tree.unflatten(structure, leaves)

    def products(self) -> tuple[Vector, Callable[[Vector], Vector], Callable[[Vector], Vector]]:
        """The residuals, x ↦ Jx and y ↦ Jᵀy. Both come from reverse mode, which is all that `custom_vjp` has."""
        residuals, vjp = jax.vjp(self.evaluate, self.point)

        def pull(rows: Vector) -> Vector:
            return _replicas.mean(vjp(rows)[0], self.axis_name)

        _, transpose = jax.vjp(pull, residuals.zeros())
        return residuals, lambda step: transpose(step)[0], pull

    def landing(self, step: Vector) -> Vector:
        """Where `step` leads, once the parameters are stored in their own dtypes."""
        return each(_rounded, self.point + step, Vector(self.storage))

    def resolution(self, step: Vector | float = 0.0) -> Vector:
        """How far each parameter may be from where `step` should take it, through arithmetic and storage."""
        stored = Vector([0.6 * float(jnp.finfo(dtype).eps) for dtype in self.storage])
        return abs(self.point) * (1.5 * float(jnp.finfo(self.point.dtype).eps)) + abs(self.point + step) * stored


def _float_type(leaf: Any) -> Any:
    dtype = jnp.result_type(leaf)
    return dtype if jnp.issubdtype(dtype, jnp.floating) else jnp.result_type(float)


def _rounded(part: Array, dtype: Any) -> Array:
    info = jnp.finfo(dtype)  # XLA may drop a cast down and up again; it keeps this.
    return part if dtype == part.dtype else jax.lax.reduce_precision(part, info.nexp, info.nmant)


def movable_leaves(mask: Any, params: PyTree, grads: PyTree = None) -> list[bool]:
    """For each leaf, whether `mask` lets it move and it has a gradient, or could have one if `grads` is None."""
    structure: Any = jax.tree.structure(params)
    shapes = [jax.tree.map(jnp.shape, tree) for tree in (grads, params)]
    if grads is not None and (structure != jax.tree.structure(grads) or shapes[0] != shapes[1]):
        raise ValueError(f"The gradient must match params, whose shapes are {shapes[1]}, but has {shapes[0]}.")
    mask = True if mask is None else mask(params) if callable(mask) and not _is_tree_of_bools(mask) else mask
    if not _is_tree_of_bools(mask):
        raise TypeError(f"mask must hold one Python bool per leaf or subtree, as in optax.masked, but got {mask!r}.")
    try:
        flags = jax.tree.leaves(jax.tree.broadcast(mask, params))
    except ValueError as error:
        raise ValueError(f"mask must be a prefix of params, {structure}, but is {jax.tree.structure(mask)}.") from error
    if grads is None:
        differentiable = [is_inexact(leaf) for leaf in jax.tree.leaves(params)]
    else:
        differentiable = [getattr(g, "dtype", None) != jax.dtypes.float0 for g in jax.tree.leaves(grads)]
    return [bool(flag) and free for flag, free in zip(flags, differentiable, strict=True)]


def _is_tree_of_bools(tree: Any) -> bool:
    return all(isinstance(leaf, bool | np.bool_) for leaf in jax.tree.leaves(tree))


def freeze(tree: PyTree, movable: list[bool]) -> PyTree:
    """Zero the leaves that may not move."""
    leaves, structure = jax.tree.flatten(tree)
    return jax.tree.unflatten(
        structure,
        [
            jnp.asarray(leaf, _float_type(leaf)) if free else _zeros_like(leaf)
            for leaf, free in zip(leaves, movable, strict=True)
        ],
    )


def _zeros_like(leaf: Any) -> Array:
    no_gradient = getattr(leaf, "dtype", None) == jax.dtypes.float0
    return jnp.zeros(leaf.shape) if no_gradient else jnp.zeros_like(leaf, _float_type(leaf))


def problem_at(
    params: PyTree,
    movable: list[bool],
    equality: ConstraintFn | None,
    inequality: ConstraintFn | None,
    args: tuple[Any, ...],
    axis_name: AxisName,
) -> Problem:
    leaves, structure = jax.tree.flatten(params)
    free = [i for i, flag in enumerate(movable) if flag and jnp.size(leaves[i])]
    if any(jnp.iscomplexobj(leaves[i]) for i in free):
        raise TypeError("params holds a complex array. Store its real and imaginary parts, or mask it out.")
    dtype = jnp.float64 if any(_float_type(leaves[i]) == jnp.float64 for i in free) else jnp.float32
    wide = [jnp.asarray(leaf, dtype) if i in free or _is_narrow(leaf) else leaf for i, leaf in enumerate(leaves)]

    def residuals(positions: list[int], point: Vector) -> list[list[Array]]:
        given = dict(zip(positions, point.parts, strict=True))
        tree = jax.tree.unflatten(structure, [given.get(i, leaf) for i, leaf in enumerate(wide)])
        functions = {"equality": equality, "inequality": inequality}
        return [_parts(name, call(f, tree, args), dtype) if f else [] for name, f in functions.items()]

    program, (equalities, inequalities) = jax.make_jaxpr(functools.partial(residuals, free), return_shape=True)(
        Vector([wide[i] for i in free])
    )
    # The rest of a large model then costs nothing.
    read = {id(v) for equation in program.eqns for v in equation.invars} | set(map(id, program.outvars))
    positions = [i for i, variable in zip(free, program.invars, strict=True) if id(variable) in read]
    if not positions or not equalities + inequalities:
        raise ValueError(
            "The constraint must return at least one number that depends on a parameter that may move. "
            "Check that it reads its first argument, and that mask leaves those parameters free."
        )
    return Problem(
        point=Vector([wide[i] for i in positions]),
        evaluate=lambda point: _replicas.mean(Vector(sum(residuals(positions, point), [])), axis_name),
        residual_types=Vector(equalities + inequalities),
        is_inequality=[False] * len(equalities) + [True] * len(inequalities),
        positions=positions,
        storage=[_float_type(leaves[i]) for i in positions],
        axis_name=axis_name,
    )


def _is_narrow(leaf: Any) -> bool:
    return jnp.issubdtype(jnp.result_type(leaf), jnp.floating) and jnp.result_type(leaf).itemsize < 4


def _parts(name: str, residuals: PyTree, dtype: Any) -> list[Array]:
    parts = [jnp.asarray(leaf) for leaf in jax.tree.leaves(residuals)]
    for part in parts:
        if not jnp.issubdtype(part.dtype, jnp.floating):
            raise TypeError(
                f"{name} must return real floating-point residuals, but returned {part.dtype}. "
                "Return a difference such as x - 1, not a comparison."
            )
    return [part.astype(dtype) for part in parts if part.size]
