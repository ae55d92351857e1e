"""`penalty`: from constrained values to a term of the loss."""

from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from alx._arrays import PyTree, all_finite, greatest, ratio, select
from alx._replicas import AxisName
from alx.measurement.measurement import Measurement, checked, weights_of
from alx.measurement.pooling import over_replicas
from alx.methods.protocol import Samples
from alx.multipliers import indexed
from alx.multipliers.sides import Kind, net_multiplier, side_multipliers, to_sides, violation_of
from alx.multipliers.state import DualState, pair_up


class Parts(NamedTuple):
    """What one state computes from its constrained value.

    Attributes:
        penalty: The term to add to the loss.
        pressure: The weighted sum of the violations that `pressure` returns.
        violation: What to pass to `observe`.
    """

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
    parts, structure = parts_of(state, constraint_value, axis_name)
    return total(parts), structure.unflatten([part.violation for part in parts])


def pressure(state: PyTree, constraint_value: PyTree, *, axis_name: AxisName = None) -> Any:
    """Each state's weighted violation, whose gradient goes to `read_gradients`. The arguments are those of `penalty`.

    It is Σ d·v, where the weights d are λ, scaled to an RMS of 1. So for one inequality it is the violation v. While λ
    is 0, d follows the violations of the broken elements, or else marks the element nearest its bound.

    Example:
        >>> float(jax.grad(lambda g: alx.pressure(alx.at_least(1.0), g))(3.0))
        -1.0
    """
    parts, structure = parts_of(state, constraint_value, axis_name)
    return structure.unflatten([part.pressure for part in parts])


def parts_of(state: PyTree, constraint_value: PyTree, axis_name: AxisName) -> tuple[list[Parts], Any]:
    """Each state's parts, and the structure of the pytree of states."""
    entries, structure = pair_up(state, constraint_value, "constraint_value")
    parts = []
    for name, dual, given in entries:
        if isinstance(given, bool) or getattr(given, "dtype", None) == jnp.bool_:
            raise TypeError(f"{name} is a bool, which has no gradient. Pass the value itself, not a comparison.")
        own = _parts(dual, for_training(dual, name, given, dual.shape, axis_name))
        # A plain value gets a plain violation back, and a Measurement gets a Measurement.
        parts.append(own if isinstance(given, Measurement) else own._replace(violation=own.violation.value))
    return parts, structure


def total(parts: list[Parts]) -> Array:
    return jnp.array([part.penalty for part in parts]).sum()


def for_training(state: DualState, name: str, given: Any, shape: tuple[int, ...], axis_name: AxisName) -> Measurement:
    """A value or a violation as a checked `Measurement`, pooled over the replicas, with only what training needs."""
    if state.method.needs_features and getattr(given, "features", None) is None:
        raise TypeError(f"{name} has no features for its network. Pass alx.Measurement(values, features=...).")
    measured = over_replicas(checked(name, given, shape, samples=True), axis_name)
    # A rate's statistics are dropped here. If it has not been pooled, mark it so that pooling it later is refused.
    edited = not measured.pooled_over and (measured.edited or measured.tally is not None)
    return measured.replace(tally=None, standard_error=None, names=None, logit_count=None, edited=edited)


@jax.jit
def _parts(state: DualState, measured: Measurement) -> Parts:
    state, kind = lax.stop_gradient(state), state.kind
    # `observe` gets the violation of every entry as it was measured, with no surrogate.
    observed = measured.replace(
        value=violation_of(kind, indexed.take_rows(state, measured.index).bound, measured.value),
        surrogate=None,
        weight=None if measured.weight is None else to_sides(kind, measured.weight),
    )
    if measured.index is not None:
        measured = indexed.mean_over_repeats(measured, indexed.in_range(measured, state.shape[0]), state.shape[0])
        state = indexed.take_rows(state, measured.index)
        # `observe` writes these rows in place, so it must wait until they have been read here.
        observed = observed.replace(index=indexed.once_taken(state, observed.index))
    violation = violation_of(kind, state.bound, differentiable(measured.value, measured.surrogate))
    weight = to_sides(kind, weights_of(measured))
    if measured.features is not None:
        measured, _ = over_samples(state, observed, violation)
        violation, weight = measured.value, weights_of(measured)

    # A batch with more data behind it counts for more, by the same factor as it does in `Window.mean`.
    present = weight > 0
    relative = 1.0 if measured.weight is None else weight / state.window.typical_with(jnp.where(present, weight, 1))

    def summed(terms: Array) -> Array:
        return jnp.where(present, relative * terms, 0).sum()

    # A method may pool the rows' violations, so the value of an absent row must not reach it.
    multiplier, violation = state.side_multiplier, jnp.where(present, violation, 0)
    term = state.method.penalty_all(multiplier, state.memory, state.shared_memory, violation, kind == "equal_to")
    # A violation that is not finite must reach the gradient as NaN, even where the method's slope is 0.
    term += violation * jnp.where(jnp.isfinite(violation), 0, jnp.nan)
    direction = _direction(kind, multiplier, lax.stop_gradient(violation), present)
    return Parts(summed(term), summed(direction * violation), observed)


def differentiable(value: Array, surrogate: Array | None) -> Array:
    """The value, with the surrogate's gradient. This is the straight-through estimator."""
    return value if surrogate is None else lax.stop_gradient(value) + (surrogate - lax.stop_gradient(surrogate))


def over_samples(state: DualState, observed: Measurement, violation: Array) -> tuple[Measurement, DualState]:
    """Reduce the violations of fresh samples, each of which must hold, to one violation for each multiplier.

    The method weighs the samples by their `observed` violations, and may learn from them. This returns the weighted
    sum of `violation`, and the state with what the method has learned.
    """
    weight = weights_of(observed)
    present, total_weight = weight > 0, weight.sum(0, keepdims=True)
    samples = lax.stop_gradient((jnp.where(present, observed.value, 0), ratio(weight, total_weight), observed.features))
    weights, memory = state.method.weigh(state.shared_memory, Samples(*samples, state.kind == "equal_to"))
    value = jnp.sum(weights * jnp.where(present, violation, 0), 0)
    memory = select(present.any() & all_finite((value, memory)), memory, state.shared_memory)
    has_samples = None if observed.weight is None else jnp.sign(total_weight[0])
    return Measurement(value, weight=has_samples), replace(state, shared_memory=memory)


def _direction(kind: Kind, multiplier: Array, violation: Array, present: Array) -> Array:
    """The weights d of `pressure`, scaled so that those that are not 0 have an RMS of 1."""
    present &= jnp.isfinite(violation)
    active = jnp.where(present, side_multipliers(kind, net_multiplier(kind, multiplier)), 0)
    broken = jnp.where(present & ((violation > 0) | (kind == "equal_to")), violation, 0)
    nearest = greatest(violation, present)
    direction = jnp.where(active.any(), active, jnp.where(broken.any(), broken, nearest.astype(violation.dtype)))
    direction *= ratio(1, abs(direction).max())  # This keeps the squares below from overflowing.
    return direction * jnp.sqrt(ratio(jnp.count_nonzero(direction).astype(direction.dtype), jnp.sum(direction**2)))
