"""The plain Lagrangian, with an Optax optimizer ascending on λ or on its logarithm."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import struct
from jax import Array

from alx import _checks
from alx._wrappers import inner_optimizer
from alx.methods.protocol import Feedback, Method, common_settings

_PLAIN_ASCENT = optax.sgd(0.01)


def _ascend(
    optimizer: optax.GradientTransformation, slope: Array, opt_state: optax.OptState, position: Array
) -> tuple[Array, optax.OptState]:
    with jax.numpy_dtype_promotion("standard"):  # Adam and the schedules mix an integer count with floats.
        return optimizer.update(-slope, opt_state, position)


class Lagrangian(Method):
    optimizer: optax.GradientTransformation = struct.field(pytree_node=False)
    restarts: bool = struct.field(pytree_node=False, default=False)

    def init(self, multiplier: Array, equality: bool) -> optax.OptState:
        if equality and self.restarts:
            raise ValueError("restarts=True cannot hold an equality, which is never slack. Leave restarts out.")
        return self.optimizer.init(multiplier)

    def update(self, multiplier: Array, memory: optax.OptState, feedback: Feedback) -> tuple[Array, optax.OptState]:
        step, memory = _ascend(self.optimizer, feedback.violation, memory, multiplier)
        return jnp.where(self.restarts & (feedback.violation <= 0), 0, multiplier + step), memory


def lagrangian(
    optimizer: optax.GradientTransformation = _PLAIN_ASCENT,
    *,
    restarts: bool = False,
    update_examples: int = 1,
    max_multiplier: float | None = None,
) -> Method:
    """The penalty λ·v, with λ trained by an Optax optimizer on the gradient −v.

    Each multiplier has an optimizer state of its own, so a row that is not seen keeps its momentum and its
    step count. Plain ascent oscillates where the loss has no curvature; `optax.optimistic_gradient_descent`
    damps that. With weight decay w the bound is not met exactly: v settles at w·λ.

    Args:
        optimizer: An optimizer as you would use it to minimise; by default `optax.sgd(0.01)`. Build it
            once: to jit, two optimizers that only look alike are different programs.
        restarts: Dual restarts: set λ to 0 whenever v ≤ 0. The optimizer's state is kept. They suit exact
            inequalities; noise triggers them while the bound is still broken on average.
        update_examples: Examples per window.
        max_multiplier: A cap on |λ|.

    References:
        Arrow, Hurwicz and Uzawa, 1958. Studies in Linear and Non-linear Programming.
        Gallego-Posada et al., 2022. Controlled sparsity via constrained optimization (dual restarts).

    Example:
        >>> dual = alx.equal_to(3.0, method=alx.methods.lagrangian(optax.sgd(0.5)))
        >>> float(alx.observe(dual, -1.0)[0].multiplier)
        -0.5
    """
    inner_optimizer(optimizer)
    return Lagrangian(optimizer, _checks.flag("restarts", restarts), **common_settings(update_examples, max_multiplier))


class Memory(NamedTuple):
    error: Array
    opt_state: optax.OptState


class Multiplicative(Method):
    optimizer: optax.GradientTransformation = struct.field(pytree_node=False)
    smoothing: Array
    min_multiplier: Array

    def init(self, multiplier: Array, equality: bool) -> Memory:
        if equality:
            raise ValueError(
                "method=multiplicative() cannot hold an equality, as its λ cannot change sign. "
                "Use at_most or at_least for the side that binds."
            )
        return Memory(jnp.zeros_like(multiplier), self.optimizer.init(jnp.zeros_like(multiplier)))

    def update(self, multiplier: Array, memory: Memory, feedback: Feedback) -> tuple[Array, Memory]:
        first = feedback.updates == 0
        # Multiplying cannot move a λ of 0, so λ starts from 1 by default and is kept from underflowing.
        least = jnp.maximum(self.min_multiplier, jnp.finfo(multiplier.dtype).tiny)
        multiplier = jnp.maximum(jnp.where(first & (multiplier == 0), 1, multiplier), least)
        kept = jnp.where(first, 0, self.smoothing)
        error = kept * memory.error + (1 - kept) * feedback.violation
        step, opt_state = _ascend(self.optimizer, error, memory.opt_state, jnp.log(multiplier))
        return feedback.clip(jnp.maximum(multiplier * jnp.exp(step), least)), Memory(error, opt_state)


def multiplicative(
    optimizer: optax.GradientTransformation = _PLAIN_ASCENT,
    *,
    smoothing: float = 0.0,
    min_multiplier: float = 0.0,
    update_examples: int = 1,
    max_multiplier: float | None = None,
) -> Method:
    """The penalty λ·v, with log λ trained by an Optax optimizer on the gradient −e, where e is v, smoothed.

    With SGD and smoothing this is GECO, with Adam it is SAC's temperature, and with a clipped step it is the
    adaptive KL controller. The first update starts from `multiplier_init`, or from 1 if that is 0. It cannot
    hold an equality.

    Args:
        optimizer: As in `lagrangian`. Its update is the logarithm of the factor on λ.
        smoothing: α in e ← α·e + (1 − α)·v, where e starts at the first v.
        min_multiplier: A floor on λ. Without one, λ takes as long to come back as it spent falling.
        update_examples: Examples per window.
        max_multiplier: A cap on λ.

    References:
        Rezende and Viola, 2018. Taming VAEs (GECO).
        Haarnoja et al., 2018. Soft actor-critic algorithms and applications.
        Ziegler et al., 2019. Fine-tuning language models from human preferences (the adaptive KL controller).

    Example:
        >>> dual = alx.at_most(0.0, method=alx.methods.multiplicative(optax.sgd(1.0)), multiplier_init=3.0)
        >>> print(f"{alx.observe(dual, jnp.log(2))[0].multiplier:.3f}")
        6.000
    """
    inner_optimizer(optimizer)
    common = common_settings(update_examples, max_multiplier)
    floor = _checks.setting("min_multiplier", min_multiplier, at_least=0)
    if max_multiplier is not None:
        fits = _checks.require(floor <= common["max_multiplier"], "min_multiplier", floor, "at most max_multiplier")
        floor = _checks.poison(fits, floor)
    return Multiplicative(optimizer, _checks.setting("smoothing", smoothing, at_least=0, below=1), floor, **common)
