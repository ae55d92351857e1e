"""Helpers that JAX and Optax do not have: for pytrees, and for arithmetic that stays finite."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

T = TypeVar("T")
PyTree = Any


def is_inexact(leaf: Any) -> bool:
    return jnp.issubdtype(jnp.result_type(leaf), jnp.inexact)


def all_finite(tree: PyTree) -> Array:
    """Whether every number x is finite, so that x − x is 0. On a CPU a norm is much faster than `all` of flags."""
    return optax.tree.norm([jnp.abs(x - x).astype(float) for x in jax.tree.leaves(tree) if is_inexact(x)]) == 0


def select(condition: Array, new: T, old: T) -> T:
    """`new` where `condition` holds, else `old`, always in the dtypes of `old`."""
    return jax.tree.map(lambda n, o: jnp.where(condition, jnp.asarray(n, jnp.result_type(o)), o), new, old)


def copy(tree: T) -> T:
    """A copy whose leaves share no buffer, so it can be donated, and have no weak type, so jit traces it only once."""
    return jax.tree.map(lambda leaf: jnp.array(leaf, jnp.result_type(leaf)), tree)


def mapped(function: Callable[..., T], over: Array) -> Callable[..., T]:
    """Map a function of scalars over every axis of `over`."""
    for _ in over.shape:
        function = jax.vmap(function)
    return function


def map_alike(function: Callable[..., T], calls: list[Any]) -> list[T]:
    """`function(*call)` for each call. Calls of one structure and shape run in one loop, which is compiled once."""
    groups: dict[Any, list[int]] = {}
    for i, call in enumerate(calls):
        groups.setdefault((jax.tree.structure(call), *map(jnp.shape, jax.tree.leaves(call))), []).append(i)
    results: dict[int, T] = {}
    for members in groups.values():
        alike = [calls[i] for i in members]
        results |= zip(members, _map_stacked(function, alike) if alike[1:] else [function(*alike[0])], strict=True)
    return [results[i] for i in range(len(calls))]


@functools.partial(jax.jit, static_argnums=0)
def _map_stacked(function: Callable[..., T], calls: list[Any]) -> list[T]:
    stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *calls)
    leaves, structure = jax.tree.flatten(lax.map(lambda call: function(*call), stacked))
    return [jax.tree.unflatten(structure, member) for member in zip(*map(jnp.unstack, leaves), strict=True)]


def nodes(tree: PyTree, kind: type[T] | tuple[type[T], ...]) -> list[tuple[tuple[Any, ...], T]]:
    """The outermost nodes of type `kind` in `tree`, with their paths."""
    found = jax.tree.leaves_with_path(tree, is_leaf=lambda node: isinstance(node, kind))
    return [(path, node) for path, node in found if isinstance(node, kind)]


def edit_nodes(tree: PyTree, kind: Any, edit: Callable[[Any], Any]) -> PyTree:
    """`tree`, with `edit` applied to its outermost nodes of type `kind`."""
    return jax.tree.map(lambda x: edit(x) if isinstance(x, kind) else x, tree, is_leaf=lambda x: isinstance(x, kind))


def name_of(path: Sequence[Any]) -> str:
    return jax.tree_util.keystr(tuple(path), simple=True, separator="/")


def paths(tree: PyTree) -> list[tuple[str, tuple[int, ...]]]:
    """The name and shape of each leaf. Unlike a tree's structure, these do not depend on its static fields."""
    return [(name_of(path), jnp.shape(leaf)) for path, leaf in jax.tree.leaves_with_path(tree)]


def plus(count: Array, more: Array | int) -> Array:
    """count + more, which stops at the integer type's greatest value and does not wrap around."""
    return count + jnp.minimum(jnp.asarray(more, count.dtype), jnp.iinfo(count.dtype).max - count)


def greatest(x: Array, among: Array) -> Array:
    """A mask that marks the greatest element of `x` among those that `among` marks.

    `x == x.max()` could mark none, because XLA may compute `x` twice and round the two differently.
    """
    return among & (jnp.arange(x.size).reshape(x.shape) == jnp.argmax(jnp.where(among, x, -jnp.inf)))


def ratio(numerator: Array | float, denominator: Array) -> Array:
    """The quotient, or 0 where the denominator is 0."""
    return jnp.where(denominator == 0, 0, numerator / jnp.where(denominator == 0, 1, denominator))


def norm(tree: PyTree) -> Array:
    """The Euclidean norm. The leaves are scaled first, since their squares could overflow or underflow."""
    leaves = [jnp.abs(leaf).astype(float) for leaf in jax.tree.leaves(tree)]
    scale = jnp.stack([leaf.max(initial=0) for leaf in leaves]).max()
    return scale * optax.tree.norm([ratio(leaf, scale) for leaf in leaves])


def toward(mean: Array | float, sample: Array | float, rate: Array | float) -> Array:
    """One step of an exponential moving average. In this form the average of a constant is exactly that constant."""
    return jnp.asarray(mean + rate * (sample - mean))


def running_rms(rms: Array, sample: Array, rate: Array) -> Array:
    """One step of an exponential moving root mean square, computed without the squares, which could overflow."""
    return jnp.hypot(jnp.sqrt(1 - rate) * rms, jnp.sqrt(rate) * sample)
