"""The multiplier as the output of a PID controller."""

from typing import NamedTuple

import jax.numpy as jnp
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

    With `kd=0` and some smoothing this is PI control of the multiplier. With no smoothing it is the PID
    Lagrangian of safe reinforcement learning, whose derivative term resists a rising cost but not a falling
    one. For an equality the brackets drop out.

    Args:
        kp: The proportional gain, which damps oscillation.
        ki: The integral gain, which is the step of plain dual ascent.
        kd: The derivative gain. It acts from the second update on.
        smoothing: ν in e ← ν·e + (1 − ν)·v, where e starts at 0.
        update_examples: Examples per window.
        max_multiplier: A cap on |λ|, and on the integral.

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
