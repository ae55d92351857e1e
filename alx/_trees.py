"""Pytree helpers that Optax does not have."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

NO_OVERFLOW = 2.0**-40  # Scaled by this, a trillion finite numbers have a finite sum.
T = TypeVar("T")
PyTree = Any


def is_inexact(leaf: Any) -> bool:
    return jnp.issubdtype(jnp.result_type(leaf), jnp.inexact)


def all_finite(tree: PyTree) -> Array:
    """Whether every number is finite. It checks their sum, as a CPU adds floats much faster than it reduces bools."""
    leaves = [jnp.asarray(leaf) for leaf in jax.tree.leaves(tree) if is_inexact(leaf)]
    reals = [part for leaf in leaves for part in ((leaf.real, leaf.imag) if jnp.iscomplexobj(leaf) else (leaf,))]
    wide = jnp.result_type(float)
    total = sum((jnp.sum(part.astype(wide) * NO_OVERFLOW) for part in reals), jnp.zeros((), wide))
    return jnp.isfinite(total)


def select(condition: Array, new: T, old: T) -> T:
    """`new` where `condition` holds, else `old`, always in the dtypes of `old`."""
    return jax.tree.map(lambda n, o: jnp.where(condition, jnp.asarray(n, jnp.result_type(o)), o), new, old)


def copy(tree: T) -> T:
    """Strongly typed leaves in buffers of their own: safe to donate, and traced once."""
    return jax.tree.map(lambda leaf: jnp.array(leaf, jnp.result_type(leaf)), tree)


def mapped(function: Callable[..., T], over: Array) -> Callable[..., T]:
    """Map a function of scalars over every axis of `over`."""
    for _ in over.shape:
        function = jax.vmap(function)
    return function


def map_alike(function: Callable[..., T], calls: Sequence[tuple[PyTree, ...]]) -> list[T]:
    """`[function(*call) for call in calls]`, with one vmapped call for all that share structure and shapes."""
    groups: dict[Any, list[int]] = {}
    for position, call in enumerate(calls):
        leaves, structure = jax.tree.flatten(call)
        groups.setdefault((structure, *map(jnp.shape, leaves)), []).append(position)
    results: dict[int, T] = {}
    for first, *rest in groups.values():
        if not rest:
            results[first] = function(*calls[first])
            continue
        stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *(calls[i] for i in (first, *rest)))
        leaves, structure = jax.tree.flatten(jax.vmap(function)(*stacked))
        members = zip(*map(jnp.unstack, leaves), strict=True)
        results |= zip((first, *rest), (jax.tree.unflatten(structure, m) for m in members), strict=True)
    return [results[position] for position in range(len(calls))]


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
