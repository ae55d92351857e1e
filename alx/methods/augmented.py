"""Augmented Lagrangians with a given coefficient: the smooth textbook penalty, and the rectified one of `alx.init`."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import struct
from jax import Array

from alx import _checks
from alx.methods.protocol import Feedback, Method, common_settings


class Memory(NamedTuple):
    coefficient: Array
    last_excess: Array


class Growth(NamedTuple):
    factor: Array
    shrinkage: Array | None
    tolerance: Array
    limit: Array

    def is_due(self, excess: Array, last_excess: Array, updates: Array) -> Array:
        stalled = True if self.shrinkage is None else (updates > 0) & (excess > self.shrinkage * last_excess)
        return stalled & (excess > self.tolerance)


class PHR(Method):
    initial_coefficient: Array
    dual_step: Array | None
    growth: Growth | None
    schedule: optax.Schedule | None = struct.field(pytree_node=False)
    grow: Callable[[Array], Array] | None = struct.field(pytree_node=False, default=None)
    reset_growth: bool = struct.field(pytree_node=False, default=False)

    def init(self, multiplier: Array, equality: bool) -> Memory:
        return Memory(self.initial_coefficient, jnp.zeros_like(multiplier))

    def penalty(self, multiplier: Array, memory: Memory, violation: Array, equality: bool) -> Array:
        rho = memory.coefficient
        # ([λ + ρv]₊² − λ²) / 2ρ, in a form that neither cancels at large λ nor divides by ρ = 0.
        active = violation * (multiplier + rho / 2 * violation)
        inactive = -multiplier * (multiplier / jnp.where(rho > 0, 2 * rho, 1))
        return jnp.where(equality | (multiplier + rho * violation > 0), active, inactive)

    def update(self, multiplier: Array, memory: Memory, feedback: Feedback) -> tuple[Array, Memory]:
        rho, violation = memory.coefficient, feedback.violation
        multiplier += (rho if self.dual_step is None else self.dual_step) * violation
        excess = abs(violation) if feedback.equality else jnp.maximum(violation, 0)
        if self.schedule is not None:
            with jax.numpy_dtype_promotion("standard"):  # Optax's schedules mix the integer count with floats.
                rho = jnp.maximum(self.schedule(feedback.updates + 1), 0)
        if self.growth is not None:
            grown = self.growth.factor * rho if self.grow is None else self.grow(rho)
            grown = jnp.maximum(jnp.minimum(grown, self.growth.limit), rho)
            rho = jnp.where(self.growth.is_due(excess, memory.last_excess, feedback.updates), grown, rho)
            if self.reset_growth and not feedback.equality:
                rho = jnp.where(violation <= 0, self.initial_coefficient, rho)
        return multiplier, Memory(rho, excess)

    def coefficient(self, memory: Memory) -> Array:
        return memory.coefficient


def phr(
    penalty_coefficient: float | optax.Schedule = 0.5,
    dual_step: float | None = 0.01,
    *,
    growth: float | Callable[[Array], Array] | None = None,
    shrinkage: float | None = 0.25,
    growth_tolerance: float = 1e-4,
    reset_growth: bool = False,
    max_penalty_coefficient: float = 1e4,
    update_examples: int = 1,
    max_multiplier: float | None = None,
) -> Method:
    """The smooth textbook penalty ([λ + ρv]₊² − λ²) / 2ρ, with the update λ ← [λ + dual_step·v]₊.

    Unlike `rectified` it has no kink, so λ converges to the KKT multiplier. Its slope depends on this
    batch's v, which biases the gradient when v is noisy. For an equality the brackets drop out.

    Args:
        penalty_coefficient: ρ, or an Optax schedule of the number of updates (not of observations).
        dual_step: The step on λ. None uses ρ, as the method of multipliers does; that needs windows long
            enough for the parameters to settle, and oscillates otherwise.
        growth: If given, ρ is multiplied by this at each update where the violation has failed to shrink.
            It may also be a function from ρ to the next ρ.
        shrinkage: The share of the last window's violation that counts as having shrunk. With None, ρ grows
            whenever the bound is broken, as in Cooper.
        growth_tolerance: A violation this small never grows ρ.
        reset_growth: Whether ρ goes back to its first value when an inequality holds, as in Cooper.
        max_penalty_coefficient: Where growth stops.
        update_examples: Examples per window.
        max_multiplier: A cap on |λ|.

    References:
        Rockafellar, 1973. The multiplier method of Hestenes and Powell applied to convex programming.

    Example:
        >>> dual = alx.at_most(0.0, method=alx.methods.phr(0.5), multiplier_init=1.0)
        >>> float(alx.penalty(dual, -4.0)[0])
        -1.0
    """
    if callable(penalty_coefficient):
        if growth is not None:
            raise ValueError(f"growth={growth} and a schedule would both set penalty_coefficient. Give one.")
        schedule = penalty_coefficient
        initial = _checks.setting("penalty_coefficient(0)", schedule(0), at_least=0)
    else:
        schedule, initial = None, _checks.setting("penalty_coefficient", penalty_coefficient, above=0)
    step = None if dual_step is None else _checks.setting("dual_step", dual_step, at_least=0)
    rule = Growth(
        _checks.setting("growth", 1 if growth is None or callable(growth) else growth, at_least=1),
        None if shrinkage is None else _checks.setting("shrinkage", shrinkage, at_least=0),
        _checks.setting("growth_tolerance", growth_tolerance, at_least=0),
        _checks.setting("max_penalty_coefficient", max_penalty_coefficient, above=0),
    )
    common = common_settings(update_examples, max_multiplier)
    grow, reset = growth if callable(growth) else None, _checks.flag("reset_growth", reset_growth)
    return PHR(initial, step, None if growth is None else rule, schedule, grow, reset, **common)


class Rectified(Method):
    penalty_coefficient: Array
    relax: bool = struct.field(pytree_node=False)

    def init(self, multiplier: Array, equality: bool) -> None:
        if equality:
            raise ValueError(
                "method=rectified() cannot hold an equality, as it ignores negative violations. "
                "Leave method out, or use phr, lagrangian or pid."
            )

    def penalty(self, multiplier: Array, memory: None, violation: Array, equality: bool) -> Array:
        excess = jax.nn.relu(violation)  # Its slope at 0 is 0, where that of jnp.maximum is 1/2.
        return excess * (multiplier + self.penalty_coefficient / 2 * excess)

    def admit(self, violation: Array) -> Array:
        return violation if self.relax else jax.nn.relu(violation)

    def update(self, multiplier: Array, memory: None, feedback: Feedback) -> tuple[Array, None]:
        return multiplier + self.penalty_coefficient * feedback.violation, memory

    def coefficient(self, memory: None) -> Array:
        return self.penalty_coefficient


def rectified(
    penalty_coefficient: float = 0.5,
    relax: bool = True,
    *,
    update_examples: int = 0,
    max_multiplier: float | None = None,
) -> Method:
    """The rule of `alx.init`: penalty λ·[v]₊ + ρ/2·[v]₊², update λ ← [λ + ρ·mean(v)]₊.

    This often goes by the name Powell-Hestenes-Rockafellar, but the smooth textbook penalty is `phr`.
    The kink at v = 0 makes λ settle above the KKT multiplier. It cannot hold an equality.

    Args:
        penalty_coefficient: ρ, which is also the dual step.
        relax: If false, [v]₊ is observed in place of v, so λ can only rise. Under noise it then rises
            without bound.
        update_examples: Examples per window. The default, 0, leaves the cadence to `observe`.
        max_multiplier: A cap on λ.

    Example:
        >>> dual = alx.at_least(1.0, method=alx.methods.rectified(2.0))
        >>> float(alx.penalty(dual, 0.5)[0])
        0.25
    """
    return Rectified(
        _checks.setting("penalty_coefficient", penalty_coefficient, above=0),
        _checks.flag("relax", relax),
        **common_settings(update_examples, max_multiplier),
    )
