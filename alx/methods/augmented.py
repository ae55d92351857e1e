"""The Powell-Hestenes-Rockafellar augmented Lagrangian."""

from typing import NamedTuple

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
    shrinkage: Array
    tolerance: Array
    limit: Array

    def next_coefficient(self, memory: Memory, excess: Array, updates: Array) -> Array:
        stalled = (updates > 0) & (excess > jnp.maximum(self.shrinkage * memory.last_excess, self.tolerance))
        grown = jnp.minimum(self.factor * memory.coefficient, self.limit)
        return jnp.where(stalled, jnp.maximum(grown, memory.coefficient), memory.coefficient)


class PHR(Method):
    initial_coefficient: Array
    dual_step: Array | None
    growth: Growth | None
    schedule: optax.Schedule | None = struct.field(pytree_node=False)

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
            rho = jnp.maximum(self.schedule(feedback.updates + 1), 0)
        if self.growth is not None:
            rho = self.growth.next_coefficient(memory, excess, feedback.updates)
        return multiplier, Memory(rho, excess)

    def coefficient(self, memory: Memory) -> Array:
        return memory.coefficient


def phr(
    penalty_coefficient: float | optax.Schedule = 0.5,
    dual_step: float | None = 0.01,
    *,
    growth: float | None = None,
    shrinkage: float = 0.25,
    growth_tolerance: float = 1e-4,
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
            enough for the parameters to settle, and circles otherwise.
        growth: If given, ρ is multiplied by this at each update where the violation has failed to shrink.
        shrinkage: The share of the last window's violation that counts as having shrunk.
        growth_tolerance: A violation this small never grows ρ.
        max_penalty_coefficient: Where growth stops.
        update_examples: Examples per window.
        max_multiplier: A cap on |λ|.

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
        _checks.setting("growth", 1 if growth is None else growth, at_least=1),
        _checks.setting("shrinkage", shrinkage, at_least=0),
        _checks.setting("growth_tolerance", growth_tolerance, at_least=0),
        _checks.setting("max_penalty_coefficient", max_penalty_coefficient, above=0),
    )
    common = common_settings(update_examples, max_multiplier)
    return PHR(initial, step, None if growth is None else rule, schedule, **common)
