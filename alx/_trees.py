"""Pytree helpers that Optax does not have."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import optax
from jax import Array

T = TypeVar("T")
PyTree = Any


def is_inexact(leaf: Any) -> bool:
    return jnp.issubdtype(jnp.result_type(leaf), jnp.inexact)


def float_leaves(tree: PyTree) -> list[Array]:
    """The real and complex leaves, as arrays."""
    return [jnp.asarray(leaf) for leaf in jax.tree.leaves(tree) if is_inexact(leaf)]


def all_finite(tree: PyTree) -> Array:
    """Whether every number x is finite, so that x − x is 0. On a CPU a norm is much faster than `all` of flags."""
    return optax.tree.norm([jnp.abs(x - x).astype(float) for x in float_leaves(tree)]) == 0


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
