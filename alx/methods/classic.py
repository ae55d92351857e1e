"""The classic controller: a rectified penalty, and a dual step of ρ per window."""

import jax
from flax import struct
from jax import Array

from alx import _checks
from alx.methods.protocol import Feedback, Method, common_settings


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
