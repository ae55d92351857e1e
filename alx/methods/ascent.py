"""The plain Lagrangian, with an Optax optimizer ascending on λ."""

import optax
from flax import struct
from jax import Array

from alx._wrappers import inner_optimizer
from alx.methods.protocol import Feedback, Method, common_settings

_PLAIN_ASCENT = optax.sgd(0.01)


class Lagrangian(Method):
    optimizer: optax.GradientTransformation = struct.field(pytree_node=False)

    def init(self, multiplier: Array, equality: bool) -> optax.OptState:
        return self.optimizer.init(multiplier)

    def update(self, multiplier: Array, memory: optax.OptState, feedback: Feedback) -> tuple[Array, optax.OptState]:
        step, memory = self.optimizer.update(-feedback.violation, memory, multiplier)
        return multiplier + step, memory


def lagrangian(
    optimizer: optax.GradientTransformation = _PLAIN_ASCENT,
    *,
    update_examples: int = 1,
    max_multiplier: float | None = None,
) -> Method:
    """The penalty λ·v, with λ trained by an Optax optimizer on the gradient −v.

    Each multiplier has an optimizer state of its own, so a row that is not seen keeps its momentum and its
    step count. Plain ascent oscillates where the loss has no curvature; `optax.optimistic_gradient_descent`
    damps that. With weight decay w the constraint gives way, and settles at v = w·λ.

    Args:
        optimizer: An optimizer as you would use it to minimise; by default `optax.sgd(0.01)`. Build it
            once: to jit, two optimizers that only look alike are different programs.
        update_examples: Examples per window.
        max_multiplier: A cap on |λ|.

    Example:
        >>> dual = alx.equal_to(3.0, method=alx.methods.lagrangian(optax.sgd(0.5)))
        >>> float(alx.observe(dual, -1.0)[0].multiplier)
        -0.5
    """
    inner_optimizer(optimizer)
    return Lagrangian(optimizer, **common_settings(update_examples, max_multiplier))
