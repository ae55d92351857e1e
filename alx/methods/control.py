"""The multiplier as the output of a PID controller."""

from typing import Literal, NamedTuple, get_args

import jax.numpy as jnp
from flax import struct
from jax import Array

from alx import _checks
from alx.methods.protocol import Feedback, Method, common_settings


class Memory(NamedTuple):
    integral: Array
    error: Array


class PID(Method):
    kp: Array
    ki: Array
    kd: Array
    smoothing: Array

    def init(self, multiplier: Array, equality: bool) -> Memory:
        return Memory(multiplier, jnp.zeros_like(multiplier))

    def update(self, multiplier: Array, memory: Memory, feedback: Feedback) -> tuple[Array, Memory]:
        integral = feedback.clip(memory.integral + self.ki * feedback.violation)
        error = self.smoothing * memory.error + (1 - self.smoothing) * feedback.violation
        change = jnp.where(feedback.updates > 0, error - memory.error, 0)
        rise = change if feedback.equality else jnp.maximum(change, 0)
        return self.kp * error + integral + self.kd * rise, Memory(integral, error)


def pid(
    kp: float = 1.0,
    ki: float = 0.01,
    kd: float = 0.0,
    *,
    smoothing: float = 0.0,
    update_examples: int = 1,
    max_multiplier: float | None = None,
) -> Method:
    """The penalty λ·v, with λ = [kp·e + I + kd·[Δe]₊]₊, where I ← [I + ki·v]₊ and e is v, smoothed.

    With no smoothing this is the PID Lagrangian of safe reinforcement learning, whose derivative term resists
    a rising cost but not a falling one. For an equality the brackets drop out. It is not Cooper's nuPI, which
    is `nu_pi`.

    Args:
        kp: The proportional gain, which damps oscillation.
        ki: The integral gain, which is the step of plain dual ascent.
        kd: The derivative gain. It acts from the second update on.
        smoothing: ν in e ← ν·e + (1 − ν)·v, where e starts at 0.
        update_examples: Examples per window.
        max_multiplier: A cap on |λ|, and on the integral.

    References:
        Stooke, Achiam and Abbeel, 2020. Responsive safety in reinforcement learning by PID Lagrangian methods.

    Example:
        >>> dual = alx.at_most(0.0, method=alx.methods.pid(kp=1.0, ki=0.25))
        >>> float(alx.observe(dual, 1.0)[0].multiplier)
        1.25
    """
    return PID(
        _checks.setting("kp", kp, at_least=0),
        _checks.setting("ki", ki, at_least=0),
        _checks.setting("kd", kd, at_least=0),
        _checks.setting("smoothing", smoothing, at_least=0, below=1),
        **common_settings(update_examples, max_multiplier),
    )


Start = Literal["sgd", "sparse_sgd", "zeros"]


class NuPI(Method):
    kp: Array
    ki: Array
    smoothing: Array
    weight_decay: Array
    start: Start = struct.field(pytree_node=False)

    def init(self, multiplier: Array, equality: bool) -> Array:
        return jnp.zeros_like(multiplier)

    def update(self, multiplier: Array, error: Array, feedback: Feedback) -> tuple[Array, Array]:
        change = (1 - self.smoothing) * (feedback.violation - error)
        later = jnp.where(feedback.updates > 0, change, 0)
        step = self.ki * feedback.violation + self.kp * (change if self.start == "zeros" else later)
        return (1 - self.weight_decay) * multiplier + step, error + (later if self.start == "sgd" else change)


def nu_pi(
    kp: float = 1.0,
    ki: float = 0.01,
    *,
    smoothing: float = 0.0,
    weight_decay: float = 0.0,
    start: Start = "sgd",
    update_examples: int = 1,
    max_multiplier: float | None = None,
) -> Method:
    """nuPI as Cooper 1.0.1 computes it: the penalty λ·v, with λ ← [λ + ki·v + kp·Δe]₊, where e is v, smoothed.

    This is PI control by increments. `pid` keeps the integral apart from λ, and this keeps none, so the two
    differ once λ is clipped at 0: here a slack that shrinks raises λ, even while the bound holds.

    Args:
        kp: The proportional gain; Cooper's `lr * Kp`.
        ki: The integral gain; Cooper's `lr * Ki`.
        smoothing: ν in e ← ν·e + (1 − ν)·v, where e starts at 0; Cooper's `ema_nu`.
        weight_decay: The share of λ that each update takes off; Cooper's `lr * weight_decay`.
        start: The first update. "zeros" follows the formula, as `nuPIInitType.ZEROS` does. The others take a
            step of plain ascent, as Cooper's default `nuPIInitType.SGD` does: "sgd" leaves e at 0, as it does
            for a `DenseMultiplier`, and "sparse_sgd" updates e, as it does for an `IndexedMultiplier`.
        update_examples: Examples per window.
        max_multiplier: A cap on |λ|.

    References:
        Sohrabi et al., 2024. On PI controllers for updating Lagrange multipliers in constrained optimization.

    Example:
        >>> dual = alx.at_most(0.0, method=alx.methods.nu_pi(kp=1.0, ki=0.25))
        >>> for violation in (1.0, 1.0):
        ...     dual, _ = alx.observe(dual, violation)
        ...     print(dual.multiplier)
        0.25
        1.5
    """
    if start not in get_args(Start):
        raise ValueError(f"start must be one of {get_args(Start)}, but got {start!r}.")
    return NuPI(
        _checks.setting("kp", kp, at_least=0),
        _checks.setting("ki", ki, at_least=0),
        _checks.setting("smoothing", smoothing, above=-1, below=1),
        _checks.setting("weight_decay", weight_decay, at_least=0),
        start,
        **common_settings(update_examples, max_multiplier),
    )
