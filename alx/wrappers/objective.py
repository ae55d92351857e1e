"""The penalised objective, in every form in which an Optax optimizer asks for it."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from alx import _replicas, _trees
from alx._replicas import AxisName
from alx._trees import PyTree
from alx.multipliers.penalty import penalty

OWN_ARGUMENTS = ("constraint_args", "num_examples", "loss")


class Penalty(NamedTuple):
    """The penalty as a function of the parameters, with λ fixed."""

    duals: PyTree
    values_at: Callable[[PyTree], PyTree]
    axis_name: AxisName = None

    def at(self, params: PyTree) -> tuple[Array, PyTree]:
        """The penalty and the violations."""
        return penalty(self.duals, self.values_at(params), axis_name=self.axis_name)

    def with_gradient(self, params: PyTree) -> tuple[Array, PyTree, PyTree]:
        """The penalty, the violations and the gradient."""
        (term, violations), gradient = jax.value_and_grad(self.at, has_aux=True, allow_int=True)(params)
        return term, violations, _replicas.mean_gradient(gradient, self.axis_name)


def plus_penalty(gradient: PyTree, penalty_gradient: PyTree, weight: Array | float = 1.0) -> PyTree:
    """weight·gradient + penalty_gradient, in the dtypes of `gradient`.

    `gradient` follows Optax, and `penalty_gradient` JAX. For a complex parameter, each is the other's conjugate.
    """

    def add(gradient: Array, other: Array) -> Array:
        other = other.conj() if _trees.is_inexact(other) else jnp.zeros(other.shape)
        if jnp.result_type(gradient) == jax.dtypes.float0:
            return other
        gradient = jnp.asarray(gradient, None if _trees.is_inexact(gradient) else float)
        return jnp.asarray(weight, gradient.dtype) * gradient + other.astype(gradient.dtype)

    return jax.tree.map(add, gradient, penalty_gradient)


def penalised(extra_args: dict[str, Any], fixed: Penalty, term: Array, grads: PyTree) -> dict[str, Any]:
    """The extra arguments of `update`, with the penalty in each that stands for the objective.

    `term` is the penalty at the present parameters, and `grads` the gradient with the penalty's in it.
    """

    def of_value(function: Callable[..., Array]) -> Callable[..., Array]:
        @functools.wraps(function)  # A line search reads the signature.
        def objective(params: PyTree, *args: Any, **kwargs: Any) -> Array:
            return _sum(function(params, *args, **kwargs), fixed.at(params)[0])

        return objective

    def of_gradient(function: Callable[..., PyTree]) -> Callable[..., PyTree]:
        return lambda params, *args: plus_penalty(function(params, *args), fixed.with_gradient(params)[2])

    forms: dict[str, Callable[[Any], Any]] = {
        "value": lambda value: _sum(value, term),
        "grad": lambda _: grads,
        "value_fn": of_value,
        "obj_fn": of_value,
        "grad_fn": of_gradient,
    }
    return extra_args | {
        name: form(extra_args[name]) for name, form in forms.items() if extra_args.get(name) is not None
    }


def without_own(extra_args: dict[str, Any]) -> dict[str, Any]:
    """The extra arguments without those of `constrained`, for an optimizer that refuses any that it does not know."""
    return {name: given for name, given in extra_args.items() if name not in OWN_ARGUMENTS}


def _sum(loss: Array | float, term: Array) -> Array:
    return jnp.asarray(loss, term.dtype) + term
