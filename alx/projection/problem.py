"""The user's parameters and constraint functions, as one function from a vector to a vector."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from alx import _checks, _replicas
from alx._replicas import AxisName
from alx._trees import PyTree, name_of
from alx._wrappers import call, check_function
from alx.projection.linear_algebra import Vector, each

ConstraintFn = Callable[..., PyTree]


@dataclass(frozen=True)
class Problem:
    """The constraints, as a function of just those leaves that they read and that may move.

    Attributes:
        point: Those leaves, in float32 or wider.
        evaluate: The residuals at a point, equalities first, averaged over replicas.
        residual_types: The shape of each part of the residuals.
        is_inequality: For each part of the residuals.
        names: Likewise: the keys that lead to it in what the constraint returned.
        positions: Where the parts of `point` are among the leaves of the parameters.
        storage: The dtypes in which the parts of `point` are kept between steps.
        ready: 1 for a step that is to be taken, as a value to wait for.
            XLA would else make a copy of the parameters long before it is needed.
    """

    point: Vector
    evaluate: Callable[[Vector], Vector]
    residual_types: Vector
    is_inequality: list[bool]
    names: list[str]
    positions: list[int]
    storage: list[Any]
    axis_name: AxisName
    ready: Array | float = 1.0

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

    def moved(self, step: Vector) -> Vector:
        """Where `step` leads, once the parameters are stored in their own dtypes."""
        return each(_rounded, self.point + step, Vector(self.storage))

    def rounding(self, point: Vector, direction: Vector) -> Array:
        """How far along `direction` arithmetic and storage may move `point`, times the direction's length."""
        errors = [1.5 * float(jnp.finfo(point.dtype).eps) + 0.6 * float(jnp.finfo(dtype).eps) for dtype in self.storage]
        return (each(jnp.sum, abs(direction * point)) * Vector(errors)).sum()

    def resolution(self) -> Array:
        """How far from a boundary a point that was put on it may seem, through arithmetic and storage."""
        coarsest = max(float(jnp.finfo(dtype).eps) for dtype in self.storage)
        return 4 * float(jnp.finfo(self.point.dtype).eps) * self.point.norm() + coarsest * abs(self.point).max()


def _float_type(leaf: Any) -> Any:
    dtype = jnp.result_type(leaf)
    return dtype if jnp.issubdtype(dtype, jnp.floating) else jnp.result_type(float)


def _rounded(part: Array, dtype: Any) -> Array:
    info = jnp.finfo(dtype)  # XLA may drop a cast down and up again; it keeps this.
    return part if dtype == part.dtype else jax.lax.reduce_precision(part, info.nexp, info.nmant)


def movable_leaves(mask: Any, params: PyTree, grads: PyTree) -> list[bool]:
    """For each leaf, whether `mask` lets it move and it has a gradient."""
    shapes = [jax.tree.map(jnp.shape, tree) for tree in (grads, params)]
    if jax.tree.structure(params) != jax.tree.structure(grads) or shapes[0] != shapes[1]:  # type: ignore[operator]
        raise ValueError(f"The gradient must match params, whose shapes are {shapes[1]}, but has {shapes[0]}.")
    flags = zip(unmasked(mask, params), jax.tree.leaves(grads), strict=True)
    return [flag and getattr(gradient, "dtype", None) != jax.dtypes.float0 for flag, gradient in flags]


def movable_of_kind(mask: Any, params: PyTree, kind: type) -> list[bool]:
    """For each leaf, whether `mask` lets it move and its dtype is of this kind."""
    flags = zip(unmasked(mask, params), jax.tree.leaves(params), strict=True)
    return [flag and jnp.issubdtype(jnp.result_type(leaf), kind) for flag, leaf in flags]


def unmasked(mask: Any, params: PyTree) -> list[bool]:
    mask = True if mask is None else mask(params) if callable(mask) and not _is_tree_of_bools(mask) else mask
    if not _is_tree_of_bools(mask):
        raise TypeError(f"mask must hold one Python bool per leaf or subtree, as in optax.masked, but got {mask!r}.")
    try:
        return [bool(flag) for flag in jax.tree.leaves(jax.tree.broadcast(mask, params))]
    except ValueError as error:
        structure, given = jax.tree.structure(params), jax.tree.structure(mask)
        raise ValueError(f"mask must be a prefix of params, {structure}, but is {given}.") from error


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


def check_constraints(equality: Any, inequality: Any) -> None:
    if equality is None and inequality is None:
        raise ValueError("equality and inequality are both None. Give at least one of them.")
    for name, function in {"equality": equality, "inequality": inequality}.items():
        if function is not None:
            check_function(name, function)


@contextlib.contextmanager
def solving(inputs: PyTree) -> Iterator[None]:
    """Full matrix precision. Outside jit the solver's loops run in Python; they would be compiled at every call."""
    eager = contextlib.nullcontext() if _checks.is_traced(inputs) else jax.disable_jit()
    with jax.default_matmul_precision("highest"), eager:
        yield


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

    def residuals(positions: list[int], point: Vector) -> list[PyTree]:
        given = dict(zip(positions, point.parts, strict=True))
        tree = jax.tree.unflatten(structure, [given.get(i, leaf) for i, leaf in enumerate(wide)])
        functions = {"equality": equality, "inequality": inequality}
        return [f and _checked(name, call(f, tree, args), dtype) for name, f in functions.items()]

    program = trace(functools.partial(residuals, free), Vector([wide[i] for i in free]))
    equalities, inequalities = map(_parts, program.types)
    # The rest of a large model then costs nothing.
    positions = list(itertools.compress(free, program.reads[0].parts))
    if not positions or not equalities + inequalities:
        raise ValueError(
            "The constraint must return at least one number that depends on a parameter that may move. "
            "Check that it reads its first argument, and that mask leaves those parameters free."
        )
    return Problem(
        point=Vector([wide[i] for i in positions]),
        evaluate=lambda point: _replicas.mean(Vector(_parts(residuals(positions, point))), axis_name),
        residual_types=Vector(equalities + inequalities),
        is_inequality=[False] * len(equalities) + [True] * len(inequalities),
        names=[_name(path) for path, part in jax.tree.leaves_with_path(program.types) if part.size],
        positions=positions,
        storage=[_float_type(leaves[i]) for i in positions],
        axis_name=axis_name,
    )


def _is_narrow(leaf: Any) -> bool:
    return jnp.issubdtype(jnp.result_type(leaf), jnp.floating) and jnp.result_type(leaf).itemsize < 4


def _checked(name: str, residuals: PyTree, dtype: Any) -> PyTree:
    for part in jax.tree.leaves(residuals):
        if not jnp.issubdtype(jnp.result_type(part), jnp.floating):
            raise TypeError(
                f"{name} must return real floating-point residuals, but returned {jnp.result_type(part)}. "
                "Return a difference such as x - 1, not a comparison."
            )
    return jax.tree.map(lambda part: jnp.asarray(part, dtype), residuals)


def _parts(residuals: PyTree) -> list[Any]:
    return [part for part in jax.tree.leaves(residuals) if part.size]


def _name(path: tuple[Any, ...]) -> str:
    """The path from its first key on. Places in a tuple or a list alone make no name."""
    return name_of(list(itertools.dropwhile(lambda key: isinstance(key, jax.tree_util.SequenceKey), path)))


class Program(NamedTuple):
    run: Callable[..., PyTree]  # Of `constants`, then the function's own arguments.
    constants: list[Any]  # Unlike those of `jax.closure_convert`, they include traced integers.
    reads: tuple[PyTree, ...]  # For each leaf of each argument, whether anything reads it.
    types: PyTree  # The shapes and dtypes of the result.


def trace(function: Callable[..., PyTree], *args: PyTree) -> Program:
    jaxpr: Any
    jaxpr, types = jax.make_jaxpr(function, return_shape=True)(*args)
    read = {id(v) for equation in jaxpr.eqns for v in equation.invars} | set(map(id, jaxpr.outvars))
    reads = jax.tree.unflatten(jax.tree.structure(args), [id(variable) in read for variable in jaxpr.invars])

    def run(constants: list[Any], *args: PyTree) -> PyTree:
        results = jax.core.eval_jaxpr(jaxpr, constants, *jax.tree.leaves(args))
        return jax.tree.unflatten(jax.tree.structure(types), results)

    return Program(run, list(jaxpr.consts), reads, types)
