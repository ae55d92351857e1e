"""`value_and_grad`: a constrained step in one call."""

from collections.abc import Callable
from typing import Any, Unpack

import jax
from jax import Array, lax

from alx import _checks, _replicas
from alx._replicas import AxisName
from alx._trees import PyTree
from alx.multipliers.measurement import Measurement
from alx.multipliers.observation import CadenceOptions, Duals, observe
from alx.multipliers.penalties import penalty


def value_and_grad(
    terms: Callable[..., Any], has_aux: bool = False, axis_name: AxisName = None
) -> Callable[..., tuple[Any, PyTree, Any]]:
    """`penalty`, `jax.grad` and `observe` in one call."""

    def step(params: PyTree, duals: Duals, *args: Any, **cadence: Unpack[CadenceOptions]) -> tuple[Any, PyTree, Duals]:
        def objective(params: PyTree) -> tuple[Array, Any]:
            loss, values, *aux = terms(params, *args)
            if isinstance(loss, Measurement):
                loss = lax.stop_gradient(loss.value) + (loss.surrogate - lax.stop_gradient(loss.surrogate))
            loss = _replicas.mean(_checks.single_float("loss", loss), axis_name)
            term, violations = penalty(duals, values, axis_name=axis_name)
            return loss + term, (loss, violations, aux)

        grads, (loss, violations, aux) = jax.grad(objective, has_aux=True)(params)
        duals, _ = observe(duals, violations, loss=loss, axis_name=axis_name, **cadence)
        return (loss, *aux) if has_aux else loss, _replicas.mean(grads, axis_name), duals

    return step
