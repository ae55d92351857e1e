"""Reductions across replicas. A sum or a mean does nothing when `axis_name` is None."""

from collections.abc import Hashable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

T = TypeVar("T")
AxisName = Hashable | tuple[Hashable, ...] | None


def axes(axis_name: AxisName) -> frozenset[Hashable]:
    if axis_name is None:
        return frozenset()
    return frozenset(axis_name if isinstance(axis_name, tuple) else [axis_name])


def count(axis_name: AxisName) -> int:
    """The number of replicas."""
    try:
        return lax.axis_size(axis_name)
    except NameError as error:
        raise NameError(
            f"axis_name={axis_name!r} is not an axis of an enclosing pmap, vmap or shard_map. "
            "On one device, or under jit with a sharded batch, leave axis_name out."
        ) from error


def mean(tree: T, axis_name: AxisName) -> T:
    if axis_name is None:
        return tree
    count(axis_name)
    return lax.pmean(tree, axis_name)


def mean_gradient(tree: T, axis_name: AxisName) -> T:
    """The gradient of a mean over the replicas, from the gradient that differentiating it gave each replica.

    Under `shard_map`, JAX gives each replica its share of the gradient, and the shares must be summed. Under `pmap`
    and `vmap`, each replica gets an estimate of the whole, and these must be averaged. Differentiating a plain mean
    shows which applies: it gives 1 / replicas in the first case and 1 in the second.
    """

    def reduce(leaf: Any) -> Any:
        if axis_name is None or not jnp.issubdtype(jnp.result_type(leaf), jnp.inexact):
            return leaf
        share = jax.grad(lambda x: mean(x, axis_name))(leaf.real.sum(dtype=float))
        return mean(leaf / share.astype(leaf.dtype), axis_name)

    return jax.tree.map(reduce, tree)


def total(tree: T, axis_name: AxisName) -> T:
    if axis_name is None:
        return tree
    count(axis_name)
    return lax.psum(tree, axis_name)


def concatenate(tree: T, axis_name: AxisName) -> T:
    """Every replica's rows, joined on the first axis. Each puts its own among zeros, and these are summed.

    Unlike `lax.all_gather`, the sum is typed as replicated and shares a collective with other sums.
    """

    def among_zeros(rows: Array) -> Array:
        slots = jnp.arange(count(axis_name), dtype=jnp.int32).reshape(-1, *[1] * rows.ndim)
        return jnp.where(slots == lax.axis_index(axis_name), rows[None], 0).reshape(-1, *rows.shape[1:])

    return total(jax.tree.map(among_zeros, tree), axis_name)


def sharding_of(array: Array) -> jax.NamedSharding | None:
    """The sharding in the type of `array`, if an explicit mesh axis splits it."""
    sharding = jax.typeof(array).sharding
    return sharding if any(sharding.spec) else None


def unsharded(array: Array) -> Array:
    """A small array, whole on every device, so that it can be sorted or joined under explicit sharding."""
    sharding = sharding_of(array)
    return array if sharding is None else jax.sharding.reshard(array, sharding.update(spec=jax.P()))
