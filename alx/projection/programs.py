"""A function traced once: which inputs it reads, and the arrays that it closes over."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from alx._trees import PyTree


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
