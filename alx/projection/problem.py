"""The user's parameters and constraint functions, as one function from a vector to a vector."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend import core
from jax.typing import ArrayLike, DTypeLike

from alx import _checks, _replicas
from alx._replicas import AxisName
from alx._trees import PyTree, name_of
from alx._wrappers import call, check_function
from alx.projection.linear_algebra import Operator, Vector, each, irregular, where

ConstraintFn = Callable[..., PyTree]
Mask = PyTree | Callable[[PyTree], PyTree] | None  # As in `optax.masked`.


@dataclasses.dataclass(frozen=True)
class Problem:
    """The constraints, as a function of just those leaves that they read and that may move.

    Attributes:
        point: Those leaves, in float32 or wider.
        evaluate: The residuals at a point, equalities first, averaged over replicas. Under `project` it also
            takes the keyword `sqrt` of `Program.run`.
        residual_types: The shape of each part of the residuals.
        is_inequality: For each part of the residuals.
        names: Likewise: the keys that lead to it in what the constraint returned.
        positions: Where the parts of `point` are among the leaves of the parameters.
        storage: The dtypes in which the parts of `point` are kept between steps.
    """

    point: Vector
    evaluate: Callable[..., Vector]
    residual_types: Vector
    is_inequality: list[bool]
    names: list[str]
    positions: list[int]
    storage: list[np.dtype]
    axis_name: AxisName

    def take(self, tree: PyTree) -> Vector:
        leaves = jax.tree.leaves(tree)
        return Vector([jnp.asarray(leaves[i], self.point.dtype) for i in self.positions])

    def put(self, tree: PyTree, vector: Vector) -> PyTree:
        leaves, structure = jax.tree.flatten(tree)
        for i, part in zip(self.positions, vector.parts, strict=True):
            leaves[i] = part.astype(_float_type(leaves[i]))
        return jax.tree.unflatten(structure, leaves)

    def products(self) -> tuple[Vector, Operator, Operator]:
        """The residuals, x ↦ Jx and y ↦ Jᵀy. Both come from reverse mode, which is all that `custom_vjp` has."""
        residuals, vjp = jax.vjp(self.evaluate, self.point)

        def pull(rows: Vector) -> Vector:
            return _replicas.mean(vjp(rows)[0], self.axis_name)

        _, transpose = jax.vjp(pull, residuals.zeros())
        return residuals, lambda step: transpose(step)[0], pull

    def differentiable(self) -> "Problem":
        """The same problem, moved by a few roundings wherever the gradient is not finite, as for a norm at 0.

        In reverse mode 0·∞ is NaN, so one slack inequality with no gradient would spoil every row.
        """
        if not any(self.is_inequality):
            return self
        residuals, _, pull = self.products()
        finite = each(jnp.isfinite, pull(residuals.zeros()))
        size = abs(self.point).max()
        inwards = where(self.point > 0, -1.0, 1.0) * (2 * self.point.eps * jnp.where(size > 0, size, 1))
        nudge = (irregular(self.point) + 2) * inwards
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
        """Where `step` leads, once the parameters are stored in their own dtypes."""
        return each(_rounded, self.point + step, Vector(self.storage))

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


def _rounded(part: Array, dtype: DTypeLike) -> Array:
    info = jnp.finfo(dtype)  # XLA may drop a cast down and up again; it keeps this.
    return part if dtype == part.dtype else jax.lax.reduce_precision(part, info.nexp, info.nmant)


def movable_leaves(mask: Mask, params: PyTree, grads: PyTree) -> list[bool]:
    """For each leaf, whether `mask` lets it move and it has a gradient."""
    shapes = [jax.tree.map(jnp.shape, tree) for tree in (grads, params)]
    if jax.tree.structure(params) != jax.tree.structure(grads) or shapes[0] != shapes[1]:  # type: ignore[operator]
        raise ValueError(f"The gradient must match params, whose shapes are {shapes[1]}, but has {shapes[0]}.")
    flags = zip(unmasked(mask, params), jax.tree.leaves(grads), strict=True)
    return [flag and getattr(gradient, "dtype", None) != jax.dtypes.float0 for flag, gradient in flags]


def movable_of_kind(mask: Mask, params: PyTree, kind: type) -> list[bool]:
    """For each leaf, whether `mask` lets it move and its dtype is of this kind."""
    flags = zip(unmasked(mask, params), jax.tree.leaves(params), strict=True)
    return [flag and jnp.issubdtype(jnp.result_type(leaf), kind) for flag, leaf in flags]


def unmasked(mask: Mask, params: PyTree) -> list[bool]:
    mask = True if mask is None else mask(params) if callable(mask) and not _is_tree_of_bools(mask) else mask
    if not _is_tree_of_bools(mask):
        raise TypeError(f"mask must hold one Python bool per leaf or subtree, as in optax.masked, but got {mask!r}.")
    try:
        return [bool(flag) for flag in jax.tree.leaves(jax.tree.broadcast(mask, params))]
    except ValueError as error:
        structure, given = jax.tree.structure(params), jax.tree.structure(mask)
        raise ValueError(f"mask must be a prefix of params, {structure}, but is {given}.") from error


def _is_tree_of_bools(tree: PyTree) -> bool:
    return all(isinstance(leaf, bool | np.bool_) for leaf in jax.tree.leaves(tree))


def freeze(tree: PyTree, movable: list[bool]) -> PyTree:
    """Zero the leaves that may not move."""

    def frozen(leaf: ArrayLike, free: bool) -> Array:
        if getattr(leaf, "dtype", None) == jax.dtypes.float0:  # The gradient of an integer.
            return jnp.zeros(np.shape(leaf))
        return (jnp.asarray if free else jnp.zeros_like)(leaf, _float_type(leaf))

    return jax.tree.map(frozen, tree, jax.tree.unflatten(jax.tree.structure(tree), movable))


def check_constraints(equality: ConstraintFn | None, inequality: ConstraintFn | None) -> None:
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
    args: tuple[PyTree, ...],
    axis_name: AxisName,
) -> Problem:
    check_constraints(equality, inequality)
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


def _is_narrow(leaf: ArrayLike) -> bool:
    return jnp.issubdtype(jnp.result_type(leaf), jnp.floating) and jnp.result_type(leaf).itemsize < 4


def _checked(name: str, residuals: PyTree, dtype: DTypeLike) -> PyTree:
    for part in jax.tree.leaves(residuals):
        if not jnp.issubdtype(jnp.result_type(part), jnp.floating):
            raise TypeError(
                f"{name} must return real floating-point residuals, but returned {jnp.result_type(part)}. "
                "Return a difference such as x - 1, not a comparison."
            )
    return jax.tree.map(lambda part: jnp.asarray(part, dtype), residuals)


def _parts(residuals: PyTree) -> list[Array]:
    return [part for part in jax.tree.leaves(residuals) if part.size]


def _name(path: jax.tree_util.KeyPath) -> str:
    """The path from its first key on. Places in a tuple or a list alone make no name."""
    return name_of(list(itertools.dropwhile(lambda key: isinstance(key, jax.tree_util.SequenceKey), path)))


class Program(NamedTuple):
    """A function traced once: which inputs it reads, and the arrays that it closes over."""

    jaxpr: core.ClosedJaxpr
    reads: tuple[PyTree, ...]  # For each leaf of each argument, whether anything reads it.
    types: PyTree  # The shapes and dtypes of the result.

    def run(self, constants: list[Array], *args: PyTree, sqrt: Callable[[Array], Array] | None = None) -> PyTree:
        """Call the function with `constants` in place of `jaxpr.consts`, and with `sqrt` for its square roots."""
        results = _interpret(self.jaxpr, [*constants, *jax.tree.leaves(args)], sqrt)
        return jax.tree.unflatten(jax.tree.structure(self.types), results)


def trace(function: Callable[..., PyTree], *args: PyTree) -> Program:
    """Unlike `jax.closure_convert`, it counts traced integers among the constants."""
    jaxpr, types = jax.make_jaxpr(function, return_shape=True)(*args)
    read = {id(v) for equation in jaxpr.eqns for v in equation.invars} | set(map(id, jaxpr.jaxpr.outvars))
    reads = jax.tree.unflatten(jax.tree.structure(args), [id(v) in read for v in jaxpr.jaxpr.invars])
    return Program(jaxpr, reads, types)


def _interpret(closed: core.ClosedJaxpr, inputs: list[Array], sqrt: Callable[[Array], Array] | None) -> list[Array]:
    values = dict(zip([*closed.jaxpr.constvars, *closed.jaxpr.invars], inputs, strict=True))

    def read(variables: Sequence[core.Var | core.Literal]) -> list[Array]:
        return [v.val if isinstance(v, core.Literal) else values[v] for v in variables]

    for equation in closed.eqns:
        if sqrt and equation.primitive.name == "sqrt":
            results = [sqrt(*read(equation.invars))]
        elif sqrt and equation.primitive.name == "jit":  # As in `jnp.linalg.norm`.
            called = equation.params["jaxpr"]
            results = _interpret(called, [*called.consts, *read(equation.invars)], sqrt)
        else:
            variables = list(dict.fromkeys(v for v in equation.invars if isinstance(v, core.Var)))
            alone = closed.jaxpr.replace(constvars=[], invars=variables, outvars=equation.outvars, eqns=[equation])
            results = jax.core.eval_jaxpr(alone, [], *read(variables))
        values |= zip(equation.outvars, results, strict=True)
    return read(closed.jaxpr.outvars)
