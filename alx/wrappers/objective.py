"""The penalised objective, in every form in which an Optax optimizer asks for it."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from alx import _replicas, _trees
from alx._replicas import AxisName
from alx._trees import PyTree
from alx.measurement.measurement import Measurement
from alx.measurement.pooling import weights_of
from alx.multipliers.penalty import penalty
from alx.multipliers.state import DualState

OWN_ARGUMENTS = ("constraint_args", "num_examples", "loss")


class Penalty(NamedTuple):
    """The penalty as a function of the parameters, with λ held still."""

    duals: PyTree
    values_at: Callable[[PyTree], PyTree]
    axis_name: AxisName = None

    def at(self, params: PyTree) -> tuple[Array, PyTree]:
        """The penalty and the violations."""
        return penalty(self.duals, self.values_at(params), axis_name=self.axis_name)

    def with_gradient(self, params: PyTree) -> tuple[Array, PyTree, PyTree]:
        """The penalty, the violations and the gradient."""
        (term, violations), push = jax.value_and_grad(self.at, has_aux=True, allow_int=True)(params)
        return term, violations, _replicas.mean_gradient(push, self.axis_name)


def pushed(gradient: PyTree, push: PyTree, share: Array | float = 1.0) -> PyTree:
    """share·gradient + push. Optax descends along the conjugate of what JAX calls a complex parameter's gradient."""

    def add(gradient: Any, push: Any) -> Array:
        push = push.conj() if _trees.is_inexact(push) else jnp.zeros(push.shape)
        if jnp.result_type(gradient) == jax.dtypes.float0:
            return push
        gradient = jnp.asarray(gradient, None if _trees.is_inexact(gradient) else float)
        return jnp.asarray(share, gradient.dtype) * gradient + push.astype(gradient.dtype)

    return jax.tree.map(add, gradient, push)


def penalised(extra_args: dict[str, Any], held: Penalty, term: Array, grads: PyTree) -> dict[str, Any]:
    """The extra arguments of `update`, with the penalty in each that stands for the objective.

    `term` is the penalty at the present parameters, and `grads` the gradient with the penalty's in it.
    """

    def of_value(function: Callable[..., Array]) -> Callable[..., Array]:
        @functools.wraps(function)  # A line search reads the signature.
        def objective(params: PyTree, *args: Any, **kwargs: Any) -> Array:
            return _sum(function(params, *args, **kwargs), held.at(params)[0])

        return objective

    def of_gradient(function: Callable[..., PyTree]) -> Callable[..., PyTree]:
        return lambda params, *args: pushed(function(params, *args), held.with_gradient(params)[2])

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


def arguments_of(function: Callable[..., Any], extra_args: dict[str, Any]) -> dict[str, Any]:
    """The extra arguments that `function` names, which a line search passes to it."""
    return {name: extra_args[name] for name in inspect.signature(function).parameters if name in extra_args}


def without_own(extra_args: dict[str, Any]) -> dict[str, Any]:
    """For an optimizer that refuses arguments which it does not know."""
    return {name: given for name, given in extra_args.items() if name not in OWN_ARGUMENTS}


def absent_unless(counts: Array, duals: PyTree, violations: PyTree, axis_name: AxisName = None) -> PyTree:
    """The violations, for `observe` to take in only if `counts`. A weight of 0 spares a pass over a large state."""

    def weighted(_: DualState, violation: Any) -> Measurement:
        if not isinstance(violation, Measurement):
            violation = Measurement(violation, pooled_over=_replicas.axes(axis_name))
        if violation.index is not None and violation.weight is None:
            return violation.replace(value=jnp.where(counts, violation.value, jnp.nan))
        return violation.replace(weight=jnp.where(counts, weights_of(violation), 0))

    return jax.tree.map(weighted, duals, violations, is_leaf=lambda node: isinstance(node, DualState))


def _sum(loss: Any, term: Array) -> Array:
    return jnp.asarray(loss, term.dtype) + term
