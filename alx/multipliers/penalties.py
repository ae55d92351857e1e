"""`penalty`: from constrained values to a term of the loss."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from alx._numerics import is_finite
from alx._replicas import AxisName
from alx._trees import PyTree, map_alike
from alx.multipliers import indexed, pooling
from alx.multipliers.measurement import Measurement, checked
from alx.multipliers.sides import mapped, to_sides, violation_of
from alx.multipliers.state import DualState, pair_up, parts_of


def penalty(state: PyTree, constraint_value: PyTree, *, axis_name: AxisName = None) -> tuple[Array, Any]:
    """The term to add to the loss, and the violation to pass to `observe`.

    Gradients reach the value and never the state. A value that is not finite gives a penalty and a
    gradient that are not finite, so that `optax.apply_if_finite` sees it.

    Args:
        state: A `DualState`, or any pytree of them.
        constraint_value: For each state, an array of its shape or a `Measurement`.
        axis_name: The replica axis under `pmap`, `vmap` or `shard_map`. Values are pooled over it before
            anything nonlinear is done. Average the gradient over it as usual.

    Returns:
        The sum of all penalties, and the signed violations (positive means broken) in the structure of
        `state`.

    Example:
        >>> duals = {"size": alx.at_most(1.0, multiplier_init=2.0), "recall": alx.at_least(0.5)}
        >>> total, violations = alx.penalty(duals, {"size": 1.5, "recall": 0.75})
        >>> float(total), float(violations["recall"])
        (1.0, -0.25)
    """
    entries, structure = pair_up(state, constraint_value, "constraint_value")
    for name, _, given in entries:
        if isinstance(given, bool) or getattr(given, "dtype", None) == jnp.bool_:
            raise TypeError(f"{name} is a bool, which has no gradient. Pass the value itself, not a comparison.")
    measured = [checked(name, given, dual.shape) for name, dual, given in entries]
    measured, _ = pooling.over_replicas(measured, None, axis_name)
    results = map_alike(_penalty, [(dual, m) for (_, dual, _), m in zip(entries, measured, strict=True)])
    violations = [_as_given(v, given) for (_, v), (_, _, given) in zip(results, entries, strict=True)]
    return jnp.array([term for term, _ in results]).sum(), structure.unflatten(violations)


def _as_given(violation: Measurement, given: Any) -> Any:
    return violation if isinstance(given, Measurement) else violation.value


def measured_violation(state: DualState, measured: Measurement) -> Measurement:
    """The violation of each entry of a checked measurement."""
    return measured.replace(
        value=violation_of(state.kind, indexed.take_rows(state, measured.index).bound, measured.value),
        surrogate=None,
        weight=None if measured.weight is None else to_sides(state.kind, measured.weight),
    )


@jax.jit
def _penalty(state: DualState, measured: Measurement) -> tuple[Array, Measurement]:
    state = lax.stop_gradient(state)
    violation = measured_violation(state, measured)
    if measured.index is not None:
        measured = indexed.over_repeats(measured, indexed.in_range(measured, state.shape[0]), state.shape[0])
        state = indexed.take_rows(state, measured.index)
        violation = violation.replace(index=indexed.after_reading(state, violation.index))
    return _terms(state, measured).sum(), violation


def _terms(state: DualState, measured: Measurement) -> Array:
    rows, shared = parts_of(state)
    value = measured.value
    if measured.surrogate is not None:
        value = lax.stop_gradient(value) + (measured.surrogate - lax.stop_gradient(measured.surrogate))
    violation = violation_of(state.kind, rows.bound, value)
    term = mapped(lambda lam, memory, v: shared.method.penalty(lam, memory, v, state.kind == "equal_to"), violation)
    # A rectifier would hide a bad value behind a zero slope.
    terms = term(rows.multiplier, rows.memory, violation) + violation * jnp.where(is_finite(violation), 0, jnp.nan)
    if measured.weight is None:
        return terms
    weight = to_sides(state.kind, pooling.weights_of(measured))
    return jnp.where(weight > 0, weight / rows.window.typical_with(jnp.where(weight > 0, weight, 1)) * terms, 0)
