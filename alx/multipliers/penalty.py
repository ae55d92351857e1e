"""`penalty`: from constrained values to a term of the loss."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from alx._numerics import exponent, greatest, is_finite, ratio
from alx._replicas import AxisName
from alx._trees import PyTree, map_alike
from alx.measurement import pooling
from alx.measurement.measurement import Measurement
from alx.multipliers import indexed, samples
from alx.multipliers.scales import scales_of
from alx.multipliers.sides import Kind, net_multiplier, side_multipliers, to_sides, violation_of
from alx.multipliers.state import DualState, pair_up, parts_of


class Terms(NamedTuple):
    """What one state makes of its value."""

    penalty: Array
    pressure: Array
    violation: Any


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
    terms, structure = terms_of(state, constraint_value, axis_name)
    return total(terms), structure.unflatten([term.violation for term in terms])


def pressure(state: PyTree, constraint_value: PyTree, *, axis_name: AxisName = None) -> Any:
    """For each state, the number whose gradient `read_gradients` takes. The arguments are those of `penalty`.

    For one constraint it is the violation. For an array it is Σ d·v, where d is λ scaled to an RMS of 1; until
    there is a λ, d marks the elements that are broken, or else the one nearest its bound. Elements in far smaller
    units than the rest are first brought to their size.

    Example:
        >>> float(jax.grad(lambda g: alx.pressure(alx.at_least(1.0), g))(3.0))
        -1.0
    """
    terms, structure = terms_of(state, constraint_value, axis_name)
    return structure.unflatten([term.pressure for term in terms])


def terms_of(state: PyTree, constraint_value: PyTree, axis_name: AxisName) -> tuple[list[Terms], Any]:
    """Each state's terms, and the structure of the states."""
    entries, structure = pair_up(state, constraint_value, "constraint_value")
    for name, _, given in entries:
        if isinstance(given, bool) or getattr(given, "dtype", None) == jnp.bool_:
            raise TypeError(f"{name} is a bool, which has no gradient. Pass the value itself, not a comparison.")
    measured = [samples.checked_for(dual, name, given, dual.shape) for name, dual, given in entries]
    measured, _ = pooling.over_replicas(measured, None, axis_name)
    results = map_alike(_terms, [(dual, m) for (_, dual, _), m in zip(entries, measured, strict=True)])
    return [_as_given(terms, given) for terms, (_, _, given) in zip(results, entries, strict=True)], structure


def total(terms: list[Terms]) -> Array:
    return jnp.array([term.penalty for term in terms]).sum()


def _as_given(terms: Terms, given: Any) -> Terms:
    return terms if isinstance(given, Measurement) else terms._replace(violation=terms.violation.value)


def measured_violation(state: DualState, measured: Measurement) -> Measurement:
    """The violation of each entry of a checked measurement."""
    return measured.replace(
        value=_violation(state.kind, indexed.take_rows(state, measured.index).bound, measured.value),
        surrogate=None,
        weight=None if measured.weight is None else to_sides(state.kind, measured.weight),
    )


def _violation(kind: Kind, bound: Array, value: Array) -> Array:
    """`violation_of`, for values that may have an axis of samples first."""
    return violation_of(kind, lax.broadcast_to_rank(bound, value.ndim + (kind == "between")), value)


@jax.jit
def _terms(state: DualState, measured: Measurement) -> Terms:
    state = lax.stop_gradient(state)
    observed = measured_violation(state, measured)
    if measured.index is not None:
        measured = indexed.over_repeats(measured, indexed.in_range(measured, state.shape[0]), state.shape[0])
        state = indexed.take_rows(state, measured.index)
        observed = observed.replace(index=indexed.after_reading(state, observed.index))
    rows, shared = parts_of(state)
    violation = _violation(state.kind, rows.bound, differentiable(measured.value, measured.surrogate))
    weight = to_sides(state.kind, pooling.weights_of(measured))
    if measured.features is not None:
        measured, _ = samples.weighed(state, observed, violation)
        violation, weight = measured.value, pooling.weights_of(measured)
    present = weight > 0
    share = 1.0 if measured.weight is None else weight / rows.window.typical_with(jnp.where(present, weight, 1))

    def summed(terms: Array) -> Array:
        return jnp.where(present, share * terms, 0).sum()

    seen, equality = lax.stop_gradient(violation), state.kind == "equal_to"
    magnitude = jnp.maximum(rows.window.magnitude, exponent(jnp.where(present & is_finite(seen), seen, 0)))
    scale = scales_of(state.kind, rows.bound, magnitude)
    term = shared.method.penalty_all(rows.multiplier, rows.memory, shared.memory, violation, scale, equality)
    # A rectifier would hide a bad value behind a zero slope.
    held = term + violation * jnp.where(is_finite(violation), 0, jnp.nan)
    direction = _direction(state.kind, rows.multiplier * scale, seen / scale, present) / scale
    return Terms(summed(held), summed(direction * violation), observed)


def differentiable(value: Array, surrogate: Array | None) -> Array:
    """The value, with the surrogate's gradient."""
    return value if surrogate is None else lax.stop_gradient(value) + (surrogate - lax.stop_gradient(surrogate))


def _direction(kind: Kind, multiplier: Array, violation: Array, present: Array) -> Array:
    """How the penalty weighs the elements, or is about to, at an RMS of 1 over those that it weighs at all."""
    present &= is_finite(violation)
    pushed = jnp.where(present, side_multipliers(kind, net_multiplier(kind, multiplier)), 0)
    broken = jnp.where(present & ((violation > 0) | (kind == "equal_to")), violation, 0)
    nearest = greatest(violation, present)
    direction = jnp.where(pushed.any(), pushed, jnp.where(broken.any(), broken, nearest.astype(violation.dtype)))
    direction *= ratio(1, abs(direction).max())
    return direction * jnp.sqrt(ratio(jnp.count_nonzero(direction).astype(direction.dtype), jnp.sum(direction**2)))
